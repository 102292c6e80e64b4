"""From ONNX's seven kinds of branch to the one kind that a `Forest` has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.model.trees.forest import Indices, keys_of

# TreeEnsemble's own numbering, and one more for leaves.
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)
MOST_DEPTH = 100_000


@dataclass(frozen=True)
class Branches:
    """Arrays by node, with children as positions. `members` are the sets of MEMBER, in order."""

    mode: Indices
    feature: Indices
    value: NDArray[np.float64]
    nan_is_true: NDArray[np.bool_]
    if_true: Indices
    if_false: Indices
    members: Sequence[NDArray[np.float64]] = ()


def comparisons(branches: Branches, dtype: np.dtype[Any]) -> NDArray[np.int64]:
    """Five rows: feature, threshold, whether NaN goes right, left and right.

    Nodes keep their positions. Those that a test for equality needs besides come after them.
    """
    mode, position = branches.mode, np.arange(len(branches.mode))
    at_most, below = _bounds(branches.value, dtype)
    threshold = np.where((mode == LEQ) | (mode == GT), at_most, below)
    true_is_right = (mode == GTE) | (mode == GT)
    # Nothing compares as true with NaN.
    infinity = keys_of(np.array(np.inf, dtype))
    never = np.where(true_is_right, infinity, -infinity - 1)
    table = np.stack(
        [
            branches.feature,
            np.where(np.isnan(branches.value), never, threshold),
            branches.nan_is_true == true_is_right,
            np.where(true_is_right, branches.if_false, branches.if_true),
            np.where(true_is_right, branches.if_true, branches.if_false),
        ]
    )
    table[:3, mode == LEAF], table[3:, mode == LEAF] = 0, position[mode == LEAF]
    added: list[tuple[int, ...]] = []
    members = iter(branches.members)
    for i in position[(mode >= EQ) & (mode <= MEMBER)].tolist():
        values = next(members) if mode[i] == MEMBER else branches.value[i : i + 1]
        exact = values[values.astype(dtype) == values].astype(dtype)
        inside, outside = (branches.if_true[i], branches.if_false[i])[
            :: -1 if mode[i] == NEQ else 1
        ]
        for_nan = branches.if_true[i] if branches.nan_is_true[i] else branches.if_false[i]
        search = _SetSearch(branches.feature[i], keys_of(exact), inside, outside, int(infinity))
        table[:, i] = search.root(for_nan, added, len(mode))
    return np.concatenate([table, np.array(added, np.int64).reshape(-1, 5).T], axis=1)


def _bounds(value: NDArray[np.float64], dtype: np.dtype[Any]) -> tuple[Indices, Indices]:
    """The keys of the greatest floats of `dtype` that are at most, and below, each value."""
    nearest = value.astype(dtype)
    keys = keys_of(nearest)
    return keys - (nearest > value), keys - (nearest >= value)


class _SetSearch:
    """A binary search among the ranges that a set of keys cuts the line into."""

    def __init__(
        self, feature: int, keys: Indices, inside: int, outside: int, infinity: int
    ) -> None:
        # The last range lies past infinity, so that an empty set too has one that is inside.
        cuts = np.setxor1d(keys - 1, keys).tolist() or [infinity]
        self._feature, self._cuts, self._children = feature, cuts, (outside, inside)

    def root(self, for_nan: int, added: list[tuple[int, ...]], first: int) -> tuple[int, ...]:
        """The top node. Those below it are added to `added`, which starts at position `first`."""
        nan_range = self._children.index(for_nan)

        def split(low: int, high: int) -> tuple[int, ...]:
            middle = (low + high) // 2
            children = node(low, middle), node(middle + 1, high)
            return self._feature, self._cuts[middle], nan_range > middle, *children

        def node(low: int, high: int) -> int:
            if low == high:
                return self._children[low % 2]
            added.append(split(low, high))
            return first + len(added) - 1

        return split(0, len(self._cuts))


def owners(left: Indices, right: Indices, roots: Indices) -> tuple[Indices, int]:
    """Each leaf's tree as (tree, node) rows, and the longest path. Raises on a cycle."""
    count, found, depth = len(left), [], 0
    frontier = np.arange(len(roots)) * count + roots
    while True:
        node = frontier % count
        is_leaf = (left[node] == node) & (right[node] == node)
        found.append(frontier[is_leaf])
        if is_leaf.all():
            return np.stack(np.divmod(distinct(np.concatenate(found)), count), axis=1), depth
        depth += 1
        if depth > min(count, MOST_DEPTH):
            raise ValueError(f"a tree has a cycle, or is more than {MOST_DEPTH:,} nodes deep")
        tree, node = (frontier - node)[~is_leaf], node[~is_leaf]
        frontier = distinct(np.concatenate([tree + left[node], tree + right[node]]))


def distinct(values: Indices) -> Indices:
    """`numpy.unique` by sorting, which for a large forest is many times faster than its hashing."""
    ordered = np.sort(values)
    return np.compress(np.diff(ordered, prepend=ordered[:1] - 1) != 0, ordered)
