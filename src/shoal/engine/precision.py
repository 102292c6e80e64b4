"""Which layers compute in narrower numbers, how far that moves the outputs, and its cache entry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.objects import cache_key
from shoal.backends.cpu.program import Machine
from shoal.plan.arithmetics import with_arithmetics
from shoal.plan.steps import Plan

# A row with fewer values than this may well be all but zero, so it is judged beside the others.
_LEAST_OWN_SCALE = 16


class Change(NamedTuple):
    """One step in a narrower arithmetic, and the seconds that this saved on the sample."""

    region: int
    step: int
    arithmetic: str
    gain: float


@dataclass(frozen=True)
class Precision:
    """A later change overrides an earlier one of the same step.

    `error` is the worst row's among those that the changes were chosen on, and `confirmed` the
    worst among the rows held out, if any could be.
    """

    changes: tuple[Change, ...] = ()
    error: float = 0.0
    confirmed: float | None = None

    def applied_to(self, plan: Plan) -> Plan:
        return with_arithmetics(plan, {(c.region, c.step): c.arithmetic for c in self.changes})


class Precisions:
    """The cache's entry for these very weights, this very tolerance and this kind of CPU."""

    def __init__(self, machine: Machine, digests: Sequence[str], tolerance: float) -> None:
        self._cache = machine.cache
        self._key = cache_key(machine.cpu, list(digests), "precision", tolerance)

    def read(self) -> Precision | None:
        entry = self._cache.get_json("tuning", self._key)
        if entry is None:
            return None
        return Precision(**entry | {"changes": tuple(Change(*each) for each in entry["changes"])})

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


def worst_rows(actual: Sequence[Any], exact: Sequence[Any]) -> NDArray[np.intp]:
    """The numbers of the rows, which all outputs share, from the largest error down."""
    errors = [np.broadcast_to(_errors(a, b, b), len(b)) for a, b in zip(actual, exact, strict=True)]
    return np.argsort(-np.max(errors, axis=0))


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
            sizes = np.maximum(sizes, np.mean(np.where(np.isfinite(others), others, 0)))
        ratios = np.sqrt(np.where(errors == 0, 0, errors / sizes))
    return np.where(np.isnan(ratios), math.inf, ratios)


def _squares(x: Any) -> Any:
    rows = x.reshape(len(x) if x.ndim else 1, -1)
    return np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
