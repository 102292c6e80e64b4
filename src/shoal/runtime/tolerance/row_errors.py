"""Estimates every row's error from what the narrowed products noted about it (see `noise_totals`).

Samples show how far each measure goes among ordinary rows, and what error those rows have. A row
that goes further is expected to err that much more. Its doubt is past 1 if that may be too much.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.execution.noise_totals import MEASURES, weigh
from shoal.ir.regions import Plan
from shoal.plan.narrowed import NarrowedPlan, NarrowedRegion, notes_of

Floats = NDArray[np.floating]

# The share of the samples' rows that count as ordinary, where the others can be redone alone.
_ORDINARY = 0.99
# Beyond what the samples showed, the later layers may treat noise differently too. So the estimate
# grows with the square of the excess, until it has this much to spare.
_MOST_MARGIN = 4.0
# An output with fewer values in a row is often near 0 by chance, which says nothing.
_LEAST_WIDTH = 4
# Calibration's own margin lets the worst of many rows be this much worse than the samples' worst.
_MANY_ROWS, _USUAL_LUCK = 1e6, 1.5


@dataclass(frozen=True)
class Trial:
    """Rows of one feed: their measures (rows × pages × measures), errors and outputs' widths."""

    measures: Floats
    errors: Floats
    widths: list[int]


@dataclass(frozen=True)
class Estimate:
    """`weights` give the doubts. `error` is the worst among the rows that they pass.

    `ordinary` is the error of ordinary rows, and `reach` what is estimated for the last of them.
    """

    weights: tuple[float, ...]
    error: float
    ordinary: float
    reach: float


def estimate(trials: Sequence[Trial], allowed: float, *, rows_apart: bool) -> Estimate:
    """Fit the doubts to these samples, so that 1 stands for an error of `allowed`."""
    measures = np.concatenate([trial.measures for trial in trials])
    errors = np.concatenate([trial.errors for trial in trials])

    def furthest(x: Floats) -> Any:
        share = _ORDINARY if rows_apart else 1
        return np.quantile(np.where(np.isnan(x), 0, x), share, axis=0, method="higher")

    with np.errstate(all="ignore"):
        weights = (1 / furthest(measures)).clip(1e-36, 1e36)
        carried = np.fmax.accumulate(np.fmax.reduce(measures[..., :2] * weights[:, :2], 2), 1)
        weights[:, 3] = (1 / furthest(carried / measures[..., 3])).clip(1e-36, 1e36)
        widths = np.min([trial.widths for trial in trials], 0)
        weights[len(weights) - len(widths) :, 3] *= widths >= _LEAST_WIDTH
        excess = np.sqrt(_weighed(measures, weights)).clip(min=1)
        growth = excess * excess.clip(max=_MOST_MARGIN)
        ordinary = _worst_to_expect((errors / growth)[np.isfinite(growth)])
        slack = allowed / ordinary
        # The last weight applies to noise that has been weighed already.
        weights[:, :3] /= max(math.sqrt(slack), slack / _MOST_MARGIN, 1e-3) ** 2
        error = np.max(errors, initial=0, where=_weighed(measures, weights) <= 1)
    reach = ordinary * furthest(growth)
    return Estimate(tuple(weights.ravel().tolist()), float(error), float(ordinary), float(reach))


def _worst_to_expect(errors: Floats) -> float:
    """The worst of these, and more if they are few and far apart.

    Where few values decide a row, its error is partly luck, about normal in its logarithm.
    """
    worst = float(errors.max(initial=1e-9))
    if len(errors) < 2:
        return worst
    reach = math.sqrt(math.log(_MANY_ROWS) / math.log(len(errors))) - 1
    luck = (worst / max(float(np.median(errors)), 1e-9)) ** reach
    return worst * min(max(1.0, luck / _USUAL_LUCK), _USUAL_LUCK)


def doubts_of(plan: NarrowedPlan, values: Mapping[str, Any], outputs: Sequence[str]) -> Floats:
    """One for each row, or one for all. `values` are all that a run of the plan gave."""
    first = plan.regions[0]
    if isinstance(first, NarrowedRegion) and first.weights:
        doubts: Floats = values[notes_of(first)]
        return doubts
    with np.errstate(all="ignore"):
        measures = measures_of(plan, values, outputs)
        return _weighed(measures, np.reshape(plan.weights, (-1, MEASURES)))


def measures_of(plan: Plan, values: Mapping[str, Any], outputs: Sequence[str]) -> Floats:
    """Rows × pages × measures. Where the regions and outputs differ in rows, all count as one."""
    pages = [values[notes_of(r)] for r in plan.regions if isinstance(r, NarrowedRegion)]
    for rows in float_rows(values, outputs):
        pages.append(page := np.zeros((len(rows), 1, MEASURES)))
        page[:, 0, -1] = np.einsum("ij,ij->i", rows, rows, dtype=float) / max(1, rows.shape[1])
    if len({len(page) for page in pages}) > 1:
        pages = [_as_one_row(page) for page in pages]
    return np.concatenate(pages, axis=1, dtype=float)


def float_rows(values: Mapping[str, Any], outputs: Sequence[str]) -> Iterable[Floats]:
    """The float outputs as matrices, in the order of `noise_totals`."""
    for x in (values[name] for name in sorted(outputs)):
        if isinstance(x, np.ndarray) and x.dtype.kind == "f":
            yield x.reshape(len(x) if x.ndim else 1, math.prod(x.shape[1:]))


def _as_one_row(page: Floats) -> Floats:
    noises = np.fmax.reduce(page[..., :-1], initial=0)
    return np.concatenate([noises, np.fmin.reduce(page[..., -1:], initial=np.inf)], 1)[None]


def _weighed(measures: Floats, weights: Floats) -> Floats:
    carried = doubts = np.zeros(len(measures))
    for page, own in zip(np.moveaxis(measures, 0, -1), weights, strict=True):
        carried, doubts = weigh(np.fmax, carried, doubts, page, own)
    return doubts
