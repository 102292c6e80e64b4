"""Reads TreeEnsembleClassifier, TreeEnsembleRegressor and TreeEnsemble.

Where the specification is silent, as on two classes that share one score, this follows what the
training libraries' exporters rely on.
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from shoal.model.trees import OPERATORS, splits
from shoal.model.trees.forest import COMBINE, NO_VOTE, Indices, Scoring, TreeEnsemble
from shoal.model.trees.splits import Branches

MODES = {b"BRANCH_" + name: i for i, name in enumerate(b"LEQ LT GTE GT EQ NEQ".split())}
MODES[b"LEAF"] = splits.LEAF
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_MOST_VALUES = 2**29


class Attributes:
    def __init__(self, node: onnx.NodeProto) -> None:
        self._by_name = {attribute.name: attribute for attribute in node.attribute}

    def __getitem__(self, name: str) -> onnx.AttributeProto:
        return self._by_name.get(name) or onnx.AttributeProto()

    def numbers(self, name: str, dtype: str = "int64") -> NDArray[Any]:
        """A list or a tensor, which a second attribute may hold in double precision."""
        attribute = self._by_name.get(f"{name}_as_tensor") or self[name]
        if attribute.HasField("t"):
            return numpy_helper.to_array(attribute.t).astype(dtype).ravel()
        return np.array(attribute.ints or attribute.floats, dtype)

    def choice(self, name: str, options: tuple[str, ...], default: str) -> str:
        """By its name, or in TreeEnsemble by its position."""
        attribute = self[name]
        if attribute.type == attribute.INT:
            _check(0 <= attribute.i < len(options), f"{name} is {attribute.i}")
            return options[attribute.i]
        chosen = attribute.s.decode() or default
        _check(chosen in options, f"{name} is {chosen!r}")
        return chosen


def read(node: onnx.NodeProto, dtype: np.dtype[Any]) -> tuple[TreeEnsemble, Scoring]:
    """For features of float32 or float64. Raises `ValueError` if the attributes are no forest."""
    a = Attributes(node)
    is_classifier, is_new = node.op_type == OPERATORS[0], node.op_type == OPERATORS[2]
    branches, roots, (voter, target, weight) = (
        _separate_leaves(a) if is_new else _inline_leaves(a, "class" if is_classifier else "target")
    )
    aggregate = a.choice("aggregate_function", _AGGREGATES, "SUM")
    transform = a.choice("post_transform", _TRANSFORMS, "NONE")
    labels, complement, base = None, None, a.numbers("base_values", "float64")
    targets = a["n_targets"].i
    if is_classifier:
        words = [label.decode() for label in a["classlabels_strings"].strings]
        labels = np.array(words, object) if words else a.numbers("classlabels_int64s")
        targets, voted = len(labels), np.unique(target).tolist()
        if targets == 2 and (voted == [1] or (voted == [0] and len(base) < 2)):
            # One score stands for both: a probability if it cannot be negative, else a margin.
            complement = float(transform != "LOGISTIC" and bool((weight >= 0).all()))
            targets, target, base = 1, target * 0, base[-1:]
            transform = transform if transform in ("LOGISTIC", "PROBIT") else "NONE"
    _check(len(base) in (0, targets), "base_values does not have one value for each target")
    _check(targets > 0 and _within(target, targets), "a vote is for no target")
    _check(_within(branches.feature[branches.mode != splits.LEAF], 2**31), "a feature is negative")

    with np.errstate(over="ignore"):
        feature, threshold, nan_right, left, right = splits.comparisons(branches, dtype)
    position = np.arange(len(left))
    is_leaf = np.isin(position, np.flatnonzero(branches.mode == splits.LEAF))
    _check(((left != position) & (right != position) | is_leaf).all(), "a node is its own child")
    owned, depth = splits.owners(left, right, roots)
    combine = aggregate.lower().replace("average", "sum")
    leaf = np.where(is_leaf, is_leaf.cumsum() - 1, -1)
    counted = np.isin(voter, owned[:, 1])
    votes = leaf[voter[counted]], target[counted], weight[counted].astype(dtype)
    first, values = _tabulate(
        owned[:, 0], leaf[owned[:, 1]], votes, int(is_leaf.sum()), targets, combine
    )
    forest = TreeEnsemble(
        feature,
        threshold,
        nan_right != 0,
        left,
        right,
        leaf,
        values,
        roots,
        first,
        targets,
        combine,
        depth,
    )
    divisor = len(roots) if aggregate == "AVERAGE" else 1
    return forest, Scoring(
        divisor, base if len(base) else np.zeros(targets), transform, labels, complement
    )


_Votes = tuple[Indices, Indices, NDArray[Any]]  # node, target, weight


def _inline_leaves(a: Attributes, prefix: str) -> tuple[Branches, Indices, _Votes]:
    """The older operators list leaves among the nodes, and name a node by its tree and id."""
    tree, own = a.numbers("nodes_treeids"), a.numbers("nodes_nodeids")
    mode = np.array([MODES.get(name, -1) for name in a["nodes_modes"].strings], np.int64)
    _check(len(tree) == len(own) == len(mode) > 0 and mode.min() >= 0, "the nodes' modes are wrong")
    _check(_within(tree, 2**31) and _within(own, 2**32), "a node's id is negative or huge")
    names, order = np.unique(tree << 32 | own, return_index=True)
    _check(len(names) == len(tree), "two nodes of one tree share an id")

    def find(trees: Indices, ids: Indices, needed: Any = True) -> Indices:
        wanted = trees << 32 | ids
        place = np.searchsorted(names, wanted).clip(max=len(names) - 1)
        _check(
            ((names[place] == wanted) | ~np.bool_(needed)).all(), "a node that is named is missing"
        )
        return np.take(order, place)

    children = (
        find(tree, a.numbers(f"nodes_{side}nodeids"), mode != splits.LEAF)
        for side in ("true", "false")
    )
    branches = _branches(a, mode, "nodes_values", *children)
    is_root, is_split = np.ones(len(mode), bool), mode != splits.LEAF
    is_root[branches.if_true[is_split]] = is_root[branches.if_false[is_split]] = False
    trees, first = np.unique(tree[is_root], return_index=True)
    _check(len(trees) == len(np.unique(tree)), "a tree has a cycle")
    voters = find(a.numbers(f"{prefix}_treeids"), a.numbers(f"{prefix}_nodeids"))
    votes = voters, a.numbers(f"{prefix}_ids"), a.numbers(f"{prefix}_weights", "float64")
    _check(len(set(map(len, votes))) == 1, "the votes' lists differ in length")
    return branches, np.flatnonzero(is_root)[np.sort(first)], votes


def _separate_leaves(a: Attributes) -> tuple[Branches, Indices, _Votes]:
    """TreeEnsemble's leaves are a list of their own, which here follows the nodes."""
    mode, roots = a.numbers("nodes_modes"), a.numbers("tree_roots")
    target, weight = a.numbers("leaf_targetids"), a.numbers("leaf_weights", "float64")
    count, leaves = len(mode), len(target)
    _check(_within(mode, splits.LEAF) and leaves == len(weight), "the modes or leaves are wrong")
    _check(len(roots) and _within(roots, count), "a root is missing")
    children = []
    for side in ("true", "false"):
        child, is_leaf = a.numbers(f"nodes_{side}nodeids"), a.numbers(f"nodes_{side}leafs") != 0
        _check(len(child) == len(is_leaf), "the nodes' lists differ in length")
        _check(
            _within(child[is_leaf], leaves) and _within(child[~is_leaf], count),
            "a child is missing",
        )
        children.append(np.where(is_leaf, child + count, child))
    own = _branches(a, mode, "nodes_splits", *children)
    members = member_sets(a)
    _check(len(members) >= (mode == splits.MEMBER).sum(), "membership_values has too few sets")

    def longer(column: NDArray[Any], fill: int = 0) -> NDArray[Any]:
        return np.pad(column, (0, leaves), constant_values=fill)

    branches = Branches(
        longer(mode, splits.LEAF),
        longer(own.feature),
        longer(own.value),
        longer(own.nan_is_true),
        longer(own.if_true),
        longer(own.if_false),
        members,
    )
    return branches, roots, (count + np.arange(leaves), target, weight)


def member_sets(a: Attributes) -> list[NDArray[np.float64]]:
    """The set of each BRANCH_MEMBER, in order. A NaN ends each."""
    values = a.numbers("membership_values", "float64")
    return [part[~np.isnan(part)] for part in np.split(values, np.flatnonzero(np.isnan(values)))]


def _branches(a: Attributes, mode: Indices, values: str, *children: Indices) -> Branches:
    feature, value = a.numbers("nodes_featureids"), a.numbers(values, "float64")
    nan_is_true = a.numbers("nodes_missing_value_tracks_true") != 0
    nan_is_true = nan_is_true if len(nan_is_true) else np.zeros(len(mode), bool)
    lists = (mode, feature, value, nan_is_true, *children)
    _check(len(set(map(len, lists))) == 1, "the nodes' lists differ in length")
    return Branches(mode, feature, value, nan_is_true, children[0], children[1])


def _tabulate(
    trees: Indices, leaves: Indices, votes: _Votes, count: int, targets: int, combine: str
) -> tuple[Indices, NDArray[Any]]:
    """Each tree's first target, and a row for each leaf as wide as any tree's range of targets."""
    voter, target, weight = votes
    low, high = np.full(count, targets), np.zeros(count, np.int64)
    np.minimum.at(low, voter, target)
    np.maximum.at(high, voter, target)
    first, last = np.full(trees[-1] + 1, targets), np.zeros(trees[-1] + 1, np.int64)
    np.minimum.at(first, trees, low[leaves])
    np.maximum.at(last, trees, high[leaves])
    is_shared = len(splits.distinct(leaves)) < len(leaves)
    width = targets if is_shared else max(1, int((last - first).max()) + 1)
    _check(count * width <= _MOST_VALUES, f"the leaves have more than {_MOST_VALUES:,} values")
    first = np.minimum(first, targets - width)
    start = np.zeros(count, np.int64)
    start[leaves] = first[trees]
    values = np.full((count, width), NO_VOTE[combine], weight.dtype)
    COMBINE[combine].at(values, (voter, target - start[voter]), weight)
    return first, values


def _within(values: Indices, limit: int) -> bool:
    return bool(((values >= 0) & (values < limit)).all())


def _check(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
