"""Lays a forest out as one array of words as wide as its floats, for the two kernels that read it.

To walk, a row follows pointers:

    columns   feature, key for NaN                  one for each way that a feature is read
    trees     root, first target                    roots as offsets into the nodes
    nodes     threshold, column, left, right        a leaf's threshold is its place in the values
    values    `width` floats for each leaf

To sweep, many rows visit every split of a tree. Each row has a byte of state, and each feature is
replaced by its rank among at most 254 thresholds, also a byte:

    scales    feature, 16 pivots, 256 thresholds    gives two columns of ranks: NaN first and last
    program   for each tree: moves, tables, first target; then
              its moves: column, rank, from, to     bytes repeated four times
              for each target, its tables: the four bytes of 16 states' values, plane by plane;
              doubles stay whole
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.ir.attributes import RANKS, SCALE_WORDS, ForestLayout
from shoal.ir.graph import require
from shoal.model.trees.forest import TreeEnsemble

_MOST_STATES = 256
_MOST_SCALES = 4096
# Column 0 holds the highest rank, so a move that tests it is always made.
_ALWAYS = (0, 0)


def lay_out(forest: TreeEnsemble) -> tuple[ForestLayout, NDArray[Any]]:
    is_leaf, word = forest.leaf >= 0, _word_of(forest)
    ways, column = np.unique(2 * forest.feature + forest.nan_goes_right, return_inverse=True)
    width = forest.values.shape[1]
    threshold = np.where(is_leaf, forest.leaf * width, forest.threshold)
    sweep = _Sweep.of(forest)
    parts = [
        np.stack([ways // 2, np.where(ways % 2, word.max, word.min)], axis=1),
        np.stack([4 * forest.roots, forest.first_target], axis=1),
        np.stack([threshold, column, 4 * forest.left, 4 * forest.right], axis=1),
        forest.values.view(word.dtype),
        sweep.scales if sweep else np.zeros(0),
        sweep.program if sweep else np.zeros(0),
    ]
    # Each part starts on a cache line.
    padded = [np.pad(part.astype(word.dtype).ravel(), (0, -part.size % 16)) for part in parts]
    *starts, total = np.cumsum([0, *map(len, padded)]).tolist()
    require(total < 2**31 - 1, "a forest of over 8 GB")
    layout = ForestLayout(
        trees=len(forest.roots),
        columns=len(ways),
        width=width,
        depth=forest.depth,
        combine=forest.combine,
        scales=len(sweep.scales) if sweep else 0,
        moves=sweep.moves if sweep else 0,
        starts=tuple(starts),
        dtype=forest.values.dtype.name,
    )
    return layout, np.concatenate(padded)


def _word_of(forest: TreeEnsemble) -> "np.iinfo[Any]":
    return np.iinfo(f"int{8 * forest.values.itemsize}")


@dataclass(frozen=True)
class _Sweep:
    scales: NDArray[np.int64]
    program: NDArray[Any]
    moves: int

    @classmethod
    def of(cls, forest: TreeEnsemble) -> "_Sweep | None":
        """None if a tree has too many states for a byte, or nothing is ever compared."""
        is_split = forest.leaf < 0
        if not is_split.any() or is_split.sum() > 2 * _MOST_STATES * len(forest.roots):
            return None
        word = _word_of(forest)
        scales, scale, rank = _scales(
            forest.feature[is_split], forest.threshold[is_split], word.max
        )
        tests = np.zeros((len(is_split), 2), np.int64)
        tests[is_split] = np.stack([1 + 2 * scale + forest.nan_goes_right[is_split], rank], axis=1)
        children, test_of = np.stack([forest.left, forest.right], axis=1).tolist(), tests.tolist()
        words, total = [], 0
        for root, first in zip(forest.roots.tolist(), forest.first_target.tolist(), strict=True):
            moves, states = _moves(root, children, test_of)
            count = max(states.values()) + 1
            if count > _MOST_STATES or len(scales) > _MOST_SCALES:
                return None
            table = np.zeros((-(-count // 16) * 16, forest.values.shape[1]), forest.values.dtype)
            leaves = [node for node in states if not is_split[node]]
            table[[states[node] for node in leaves]] = forest.values[forest.leaf[leaves]]
            planes = table.view(np.uint8).reshape(len(table) // 16, 16, -1, 4).transpose(2, 0, 3, 1)
            votes = (planes if word.bits == 32 else table.T).copy().ravel().view(word.dtype)
            rows = np.array(moves, np.int64).reshape(-1, 4)
            rows[:, 1] ^= 0x80  # Processors compare bytes as signed.
            rows[:, 1:] *= 0x01010101
            header = np.array([len(moves), len(table) // 16, first, 0], word.dtype)
            words += [header, rows.astype(word.dtype).ravel(), votes]
            total += len(moves)
        return cls(scales, np.concatenate(words), total)


def _scales(
    feature: NDArray[np.int64], threshold: NDArray[np.int64], highest: int
) -> tuple[NDArray[np.int64], ...]:
    """The scales, and for each split its scale and the rank that a row must exceed."""
    thresholds, order = np.unique(threshold, return_inverse=True)
    cuts, cut = np.unique((feature << 32) + order, return_inverse=True)
    features = cuts >> 32
    rank = (np.arange(len(cuts)) - np.searchsorted(features, features)) % RANKS
    scale = np.cumsum(rank == 0) - 1
    scales = np.full((scale[-1] + 1, SCALE_WORDS), highest)
    scales[scale, 0] = features
    scales[scale, 32 + rank] = thresholds[cuts & 0xFFFFFFFF]
    scales[:, 16:32] = scales[:, 32 + 15 :: 16]
    return scales, scale[cut], rank[cut]


def _moves(
    root: int, children: list[list[int]], tests: list[list[int]]
) -> tuple[list[tuple[int, ...]], dict[int, int]]:
    """A tree's moves, parents first, and each node's state.

    A left child with no other parent keeps its parent's state, so going left costs nothing.
    """
    parents, stack = {root: 0}, [root]
    while stack:
        node = stack.pop()
        for child in () if children[node][0] == node else children[node]:
            if child not in parents:
                stack.append(child)
            parents[child] = parents.get(child, 0) + 1
    moves: list[tuple[int, ...]] = []
    states, waiting, count, stack = {root: 0}, dict(parents), 1, [root]
    while stack:
        node = stack.pop()
        left, right = children[node]
        if left == node:
            continue
        for child, test in ((right, tests[node]), (left, _ALWAYS)):
            if test is _ALWAYS and parents[child] == 1:
                states[child] = states[node]
            else:
                if child not in states:
                    states[child], count = count, count + 1
                moves.append((*test, states[node], states[child]))
            waiting[child] -= 1
            if waiting[child] == 0:
                stack.append(child)
    return moves, states
