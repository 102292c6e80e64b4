"""Which layers compute in narrower numbers, how far that moves the outputs, and its cache entry."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.execution.program import Machine
from shoal.backends.cpu.loading.objects import cache_key
from shoal.ir.regions import Plan
from shoal.plan.narrowed import NarrowedPlan, NarrowedRegion, with_arithmetics

# A row with fewer values than this may well be all but zero, so it is judged beside the others.
_LEAST_OWN_SCALE = 16
# A few huge rows must not pass for typical ones.
_TYPICAL = 0.98


class Change(NamedTuple):
    """One step in a narrower arithmetic, and the seconds that this saved on the sample.

    `shifts` even out its channels, and are written in hexadecimal.
    """

    region: int
    step: int
    arithmetic: str
    gain: float
    shifts: str = ""


@dataclass(frozen=True)
class Precision:
    """A later change overrides an earlier one of the same step.

    `error` is the worst row's among those that the changes were chosen on, and `confirmed` the
    worst among the rows held out, if any could be. `weights` find the doubtful rows, which those
    figures leave out, and which are redone alone if `rows_apart`.
    """

    changes: tuple[Change, ...] = ()
    error: float = 0.0
    confirmed: float | None = None
    weights: tuple[float, ...] = ()
    rows_apart: bool = False

    def applied_to(self, plan: Plan) -> Plan:
        plan = with_arithmetics(plan, {(c.region, c.step): c.arithmetic for c in self.changes})
        if not any(change.shifts for change in self.changes):
            return plan
        regions = list(plan.regions)
        for i in {change.region for change in self.changes}:
            shifts = {c.step: bytes.fromhex(c.shifts) for c in self.changes if c.region == i}
            # A region that sees all the layers and outputs weighs its own notes.
            weights = self.weights if len(regions) == 1 else ()
            regions[i] = NarrowedRegion(**vars(regions[i]), shifts=shifts, weights=weights)
        plan = replace(plan, regions=tuple(regions))
        return NarrowedPlan(**vars(plan), weights=self.weights, rows_apart=self.rows_apart)


class Precisions:
    """The cache's entry for these very weights, this very tolerance and this kind of CPU."""

    def __init__(self, machine: Machine, digests: Sequence[str], tolerance: float) -> None:
        self._cache = machine.cache
        self._key = cache_key(machine.cpu, list(digests), "precision", tolerance)

    def read(self) -> Precision | None:
        entry = self._cache.get_json("tuning", self._key)
        if entry is None:
            return None
        changes = tuple(Change(*each) for each in entry["changes"])
        return Precision(**entry | {"changes": changes, "weights": tuple(entry["weights"])})

    def write(self, precision: Precision) -> None:
        self._cache.put_json("tuning", self._key, vars(precision))


def worst_error(
    actual: Sequence[Any], exact: Sequence[Any], beside: Sequence[Any] | None = None
) -> float:
    """The largest ‖a−b‖/‖b‖ of any row of any float output, or share of other values that differ.

    Where these are only some rows, `beside` has the outputs for all.
    """
    triples = zip(actual, exact, beside or exact, strict=True)
    return max((float(np.max(_errors(*triple))) for triple in triples), default=0.0)


def row_errors(actual: Sequence[Any], exact: Sequence[Any], rows: int) -> NDArray[np.float64]:
    """Each row's worst. An output that has other rows counts for all."""
    worst = np.zeros(rows)
    for errors in map(_errors, actual, exact, exact):
        worst = np.maximum(worst, errors if np.shape(errors) == (rows,) else np.max(errors))
    return worst


def rows_of(plan: Plan, feed: Mapping[str, Any], rows: Any) -> dict[str, Any]:
    """A feed of some of the rows."""
    return {**feed, **{tensor.name: feed[tensor.name][rows] for tensor in plan.inputs}}


def _errors(actual: Any, exact: Any, beside: Any) -> Any:
    """One for each row, or one for all."""
    if isinstance(exact, dict) and isinstance(actual, dict) and actual.keys() == exact.keys():
        actual, exact = (np.array([[x[key] for key in exact]]) for x in (actual, exact))
        beside = exact
    if isinstance(exact, list) and isinstance(actual, list) and len(actual) == len(exact):
        return worst_error(actual, exact)
    a, b = np.asarray(actual), np.asarray(exact)
    if a.shape != b.shape:
        return math.inf
    if b.dtype.kind != "f" or not b.size:
        return np.mean(a != b) if b.size else 0.0
    finite = np.isfinite(b)
    if not finite.all():
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return math.inf
        a, b = np.where(finite, a, 0), np.where(finite, b, 0)
    with np.errstate(all="ignore"):
        errors, sizes = _squares(a - b), _squares(b)
        if b.size < _LEAST_OWN_SCALE * len(sizes):
            others = _squares(np.asarray(beside))
            others = np.where(np.isfinite(others), others, 0)
            others = others.clip(max=np.quantile(others, _TYPICAL, method="higher"))
            sizes = np.maximum(sizes, others.mean())
        ratios = np.sqrt(np.where(errors == 0, 0, errors / sizes))
    return np.where(np.isnan(ratios), math.inf, ratios)


def _squares(x: Any) -> Any:
    rows = x.reshape(len(x) if x.ndim else 1, -1)
    return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
