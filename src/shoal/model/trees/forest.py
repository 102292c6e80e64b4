"""A forest whose every split is one integer comparison.

Floats map to integer keys in the same order. That makes `<` a `<=` on the key before, and NaN the
least or the greatest key, as each split wants it. Tests for equality become two such splits.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

COMBINE = {"sum": np.add, "min": np.minimum, "max": np.maximum}
NO_VOTE = {"sum": 0.0, "min": np.inf, "max": -np.inf}


def keys_of(x: NDArray[Any]) -> Indices:
    """Neighbouring floats get neighbouring keys, and both zeros get 0."""
    bits = np.asarray(x).view(f"i{x.itemsize}").astype(np.int64)
    magnitude = bits & np.iinfo(f"i{x.itemsize}").max
    return np.where(bits < 0, -magnitude, magnitude)


@dataclass(frozen=True)
class TreeEnsemble:
    """Arrays by node. A row goes right if its feature's key exceeds `threshold`.

    Nodes may share children, but form no cycle. A leaf is its own child on both sides, and
    `values[leaf[node]]` are its votes for its tree's targets, from `first_target[tree]` on.
    """

    feature: Indices
    threshold: Indices
    nan_goes_right: NDArray[np.bool_]
    left: Indices
    right: Indices
    leaf: Indices
    values: NDArray[np.floating[Any]]
    roots: Indices
    first_target: Indices
    targets: int
    combine: str
    depth: int

    def votes(self, x: NDArray[Any]) -> NDArray[Any]:
        """Rows × targets, combined in the trees' order. Slow, unlike the kernels."""
        keys, missing, rows = keys_of(x), np.isnan(x), np.arange(len(x))
        totals = np.full((len(x), self.targets), NO_VOTE[self.combine], self.values.dtype)
        for root, first in zip(self.roots, self.first_target, strict=True):
            node = np.full(len(x), root)
            while (self.leaf[node] < 0).any():
                place = rows, self.feature[node]
                exceeds = keys[place] > self.threshold[node]
                goes_right = np.where(missing[place], self.nan_goes_right[node], exceeds)
                node = np.where(goes_right, self.right[node], self.left[node])
            part = totals[:, first : first + self.values.shape[1]]
            COMBINE[self.combine](part, self.values[self.leaf[node]], out=part)
        return totals


@dataclass(frozen=True)
class Scoring:
    """From votes to scores: s = votes / divisor + base, then `transform`.

    Two classes may share one s. Their scores are then [complement − s, s] before the transform,
    and the second wins if its score is the higher.
    """

    divisor: int
    base: NDArray[Any]
    transform: str
    labels: NDArray[Any] | None = None
    complement: float | None = None

    def apply(self, forest: TreeEnsemble, votes: NDArray[Any]) -> list[NDArray[Any]]:
        """The operator's outputs."""
        if forest.combine != "sum":
            votes = np.where(votes == NO_VOTE[forest.combine], 0, votes)
        scores = votes / self.divisor + self.base.astype(votes.dtype)
        if self.complement is not None:
            scores = np.concatenate([self.complement - scores, scores], axis=1)
        labels = [] if self.labels is None else [self.labels[scores.argmax(axis=1)]]
        with np.errstate(all="ignore"):
            return [*labels, _transformed(scores, self.transform).astype(votes.dtype)]


def _transformed(scores: NDArray[Any], transform: str) -> NDArray[Any]:
    x = scores.astype(np.float64)
    if transform.startswith("SOFTMAX"):
        counted = (x != 0) | (transform == "SOFTMAX")
        peak = x.max(axis=1, keepdims=True, where=counted, initial=-np.inf)
        powers = np.exp(x - peak)
        x = np.where(counted, powers / powers.sum(axis=1, keepdims=True, where=counted), 0)
    elif transform == "LOGISTIC":
        x = 1 / (1 + np.exp(-x))
    elif transform == "PROBIT":
        x = probit(x)
    return x


def probit(p: NDArray[Any]) -> NDArray[np.float64]:
    """The inverse of the normal distribution function."""
    import statistics

    inside = (p > 0) & (p < 1)
    inverse = np.vectorize(statistics.NormalDist().inv_cdf, otypes=[np.float64])
    return np.select(
        [inside, p == 0, p == 1], [inverse(np.where(inside, p, 0.5)), -np.inf, np.inf], np.nan
    )
