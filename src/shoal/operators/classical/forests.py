"""Ensembles of decision trees."""

import math

import numpy as np

from shoal.ir.call import Call
from shoal.ir.forest_tables import lay_out
from shoal.ir.graph import Graph, Node, require
from shoal.model.trees.forest import NO_VOTE
from shoal.model.trees.reading import read
from shoal.operators.registry import ML, lowers

# Each thread keeps the totals of a block of rows.
_MOST_TARGETS = 1 << 16


@lowers("TreeEnsembleClassifier", "TreeEnsembleRegressor", domain=ML, versions=(1, 3))
@lowers("TreeEnsemble", domain=ML, versions=(5,))
def forest(g: Graph, call: Call) -> list[Node]:
    x = call[0]
    require(x.dtype == "float32" and x.rank == 2, "element type or rank")
    found, scoring = call.parsed(lambda node: read(node, np.dtype("float32")))
    require(found.targets <= _MOST_TARGETS, "too many targets")
    layout, words = call.parsed(lambda node: lay_out(found), "tables")
    g.assume_at_most(int(found.feature.max()) + 1, x.shape[1])
    shape = (x.shape[0], found.targets)
    scores = g.node("forest", [x, g.const(words)], shape, "float32", layout=layout)
    if found.combine != "sum":
        scores = g.map("where", g.map("eq", scores, NO_VOTE[found.combine]), 0.0, scores)
    if scoring.divisor != 1:
        scores = g.map("div", scores, scoring.divisor)
    if scoring.base.any():
        scores = g.map("add", scores, g.const(scoring.base, "float32"))
    if scoring.labels is None:
        return [_transformed(g, scores, scoring.transform)]
    require(scoring.labels.dtype != object, "labels that are strings")
    labels = g.const(scoring.labels)
    if scoring.complement is None:
        label = g.take(labels, shape[:1], [_first_largest(g, scores)])
    else:
        second = g.map("lt", scoring.complement / 2, g.reshape(scores, shape[:1]))
        label = g.map("where", second, g.const(scoring.labels[1]), g.const(scoring.labels[0]))
        signed = g.map("mul", scores, g.const([-1, 1], "float32"))
        scores = g.map("add", signed, g.const([scoring.complement, 0], "float32"))
    return [label, _transformed(g, scores, scoring.transform)]


def _first_largest(g: Graph, x: Node) -> Node:
    position = g.map("cast", g.iota(x.shape, 1), dtype="float32")
    candidates = g.map("where", g.map("lt", x, g.reduce("max", x, 1)), math.inf, position)
    return g.map("cast", g.reshape(g.reduce("min", candidates, 1), x.shape[:1]), dtype="int64")


def _transformed(g: Graph, x: Node, transform: str) -> Node:
    if transform == "SOFTMAX":
        return g.along("softmax", x, -1, zeros="never")
    if transform == "SOFTMAX_ZERO":
        counted = g.map("where", g.map("eq", x, 0), -math.inf, x)
        return g.along("softmax", counted, -1, zeros="masked")
    return x if transform == "NONE" else g.map("probit" if transform == "PROBIT" else "sigmoid", x)
