"""Ensembles of decision trees."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from shoal.base import sizes
from shoal.ir.call import Call
from shoal.ir.forest_tables import lay_out
from shoal.ir.graph import Graph, Node, require
from shoal.model import trees
from shoal.model.costs import TREES, Operands, Products
from shoal.model.inference.facts import Fact, ShapeCall, Undecided
from shoal.model.trees.forest import NO_VOTE, Scoring
from shoal.model.trees.quirks import quirk_of
from shoal.model.trees.reading import read
from shoal.operators.classical.features import (
    LABELS,
    best_label,
    classified,
    feature_rows,
    label_strings,
    predictor_axes,
    table_size,
    transformed,
    two_classes,
)
from shoal.operators.registry import ML, Trait, counts, define, infers_shapes, lowers

# Each thread keeps the totals of a block of rows.
_MOST_TARGETS = 1 << 16


@lowers("TreeEnsembleClassifier", "TreeEnsembleRegressor", domain=ML, versions=(1, 3))
@lowers("TreeEnsemble", domain=ML, versions=(5,))
def forest(g: Graph, call: Call) -> list[Node]:
    require(call[0].rank == 2, "rank")
    x = call[0] if call[0].dtype == "float64" else g.map("cast", call[0], dtype="float32")
    found, scoring = call.parsed(lambda node: read(node, np.dtype(x.dtype)))
    require(found.targets <= _MOST_TARGETS, "too many targets")
    layout, words = call.parsed(lambda node: lay_out(found), "tables")
    g.assume_at_most(int(found.feature.max()) + 1, x.shape[1])
    shape = (x.shape[0], found.targets)
    scores = g.node("forest", [x, g.const(words)], shape, x.dtype, layout=layout)
    if found.combine != "sum":
        scores = g.map("where", g.map("eq", scores, NO_VOTE[found.combine]), 0.0, scores)
    if scoring.divisor != 1:
        scores = g.map("div", scores, scoring.divisor)
    if scoring.base.any():
        scores = g.map("add", scores, g.const(scoring.base, x.dtype))
    *labels, y = _outputs(g, scores, scoring)
    return [*labels, y if call.op_type == "TreeEnsemble" else g.map("cast", y, dtype="float32")]


def _outputs(g: Graph, scores: Node, scoring: Scoring) -> list[Node]:
    if scoring.labels is None:
        return [transformed(g, scores, scoring.transform)]
    require(scoring.labels.dtype != object, "labels that are strings")
    if (total := scoring.complement) is not None:
        return two_classes(g, scores, scoring.labels, scoring.transform, total / 2, total)
    return [best_label(g, scores, scoring.labels), transformed(g, scores, scoring.transform)]


@infers_shapes("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor", domain=ML)
def _forest_shapes(call: ShapeCall) -> list[Fact]:
    rows, features = table_size(call)
    for prefix, first in (("nodes", "featureids"), ("class", "ids"), ("target", "ids")):
        count = call.length(f"{prefix}_{first}")
        for name in call.attributes:
            if name.startswith(f"{prefix}_") and call.length(name) not in (0, count):
                explanation = f"{name!r} and '{prefix}_{first}' must be equally long"
                call.conflict(call.length(name), count, explanation)
                break
    if "nodes_featureids" not in call.attributes:
        raise Undecided
    modes = call.attributes["nodes_modes"].strings if "nodes_modes" in call.attributes else ()
    tests = zip_longest(call.attributes["nodes_featureids"].ints, modes)
    last = max((feature or 0 for feature, mode in tests if mode != b"LEAF"), default=-1)
    if isinstance(features, int) and last >= features:
        call.conflict(
            features, last + 1, f"a tree tests feature {last}, which {call.named(0)} lacks"
        )
    if call.proto.op_type == "TreeEnsembleClassifier":
        return classified(call, rows, max(map(call.length, LABELS)))
    return [Fact((rows, call.integer("n_targets") or sizes.unknown()))]


@counts("TreeEnsembleClassifier", "TreeEnsembleRegressor", domain=ML, work=TREES)
def _keyed_trees_cost(x: Operands) -> Products:
    names = ("treeids", "nodeids", "truenodeids", "falsenodeids")
    columns = (x.attribute(f"nodes_{name}").ints for name in names)
    branches, trees = {}, defaultdict(list)
    modes = x.attribute("nodes_modes").strings
    for mode, tree, node, yes, no in zip(modes, *columns, strict=False):
        if mode != b"LEAF":
            branches[tree, node] = [(tree, yes), (tree, no)]
            trees[tree].append((tree, node))
    below = {child for children in branches.values() for child in children}
    roots = [next((n for n in nodes if n not in below), nodes[0]) for nodes in trees.values()]
    yield *x[0][:-1], _depths(roots, branches)


@counts("TreeEnsemble", domain=ML, work=TREES)
def _indexed_trees_cost(x: Operands) -> Products:
    branches: dict[int, list[int]] = defaultdict(list)
    for side in ("true", "false"):
        children = x.attribute(f"nodes_{side}nodeids").ints
        leaves = x.attribute(f"nodes_{side}leafs").ints
        for node, (child, is_leaf) in enumerate(zip(children, leaves, strict=False)):
            branches[node] += [] if is_leaf else [child]
    yield *x[0][:-1], _depths(x.attribute("tree_roots").ints, branches)


def _depths(roots: Iterable[Hashable], branches: Mapping[Any, Sequence[Hashable]]) -> int:
    """The sum of the trees' longest paths. No branch is visited twice, even in a damaged tree."""
    total, unseen = 0, dict(branches)
    for root in roots:
        level = [root]
        while level := [node for node in level if node in unseen]:
            total += 1
            level = [child for node in level for child in unseen.pop(node, ())]
    return total


define(*trees.OPERATORS, domain=ML, denotations=predictor_axes, rows=feature_rows)
define(*trees.OPERATORS, domain=ML, departure=lambda node: quirk_of(node.proto), traits=Trait.HEAVY)


define("TreeEnsembleClassifier", domain=ML, strings=label_strings)
