"""Support vector machines."""

from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.model.costs import PRODUCTS, Operands, Products
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.operators.classical.features import (
    LABELS,
    affine,
    best_label,
    class_labels,
    classified,
    feature_matrix,
    feature_rows,
    floats,
    label_strings,
    predictor_axes,
    row_count,
)
from shoal.operators.registry import ML, Trait, counts, define, infers_shapes, lowers

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")
# Up to this, gamma times a vector's squared length, distances keep their digits in a product.
_MOST_SPREAD = 16
_MACHINES = ("SVMClassifier", "SVMRegressor")


@lowers("SVMRegressor", domain=ML, versions=(1,))
def svm_regressor(g: Graph, call: Call) -> Node:
    count, weights = call.attribute("n_supports", 0), floats(call, "coefficients")
    require(count and call.attribute("post_transform", "NONE") == "NONE", "a mode or a transform")
    y = affine(g, _similarities(g, call, count), weights.reshape(1, count), floats(call, "rho")[:1])
    if call.attribute("one_class"):
        return g.map("where", g.map("lt", 0, y), g.const(1, "float32"), -1)
    return y


@lowers("SVMClassifier", domain=ML, versions=(1,))
def svm_classifier(g: Graph, call: Call) -> list[Node]:
    """Each pair of classes has a score, and a vote for the first if that is positive."""
    labels, members = class_labels(call), call.attribute("vectors_per_class", [])
    # ONNX Runtime finds probabilities by an iteration, whose third digit depends on when it stops.
    require(not (call.attribute("prob_a") or call.attribute("prob_b")), "probabilities")
    require(call.attribute("post_transform", "NONE") == "NONE", "a transform")
    require(len(labels) == len(members) > 1 and min(members) > 0, "the vectors' classes")
    owner = np.repeat(np.arange(len(labels)), members)
    given = floats(call, "coefficients").reshape(len(labels) - 1, len(owner))
    require(len(labels) > 2 or given.min() < 0, "no negative coefficient")
    pairs = list(combinations(range(len(labels)), 2))
    weights = [given[j - 1] * (owner == i) + given[i] * (owner == j) for i, j in pairs]
    similarities = _similarities(g, call, len(owner))
    scores = affine(g, similarities, np.array(weights), floats(call, "rho"))
    firsts, seconds = np.eye(len(labels), dtype=np.float32)[np.transpose(pairs)]
    wins = g.map("cast", g.map("lt", 0, scores), dtype="float32")
    votes = affine(g, wins, (firsts - seconds).T, seconds.sum(0))
    if len(labels) == 2:
        scores = g.map("mul", scores, g.const([-1, 1], "float32"))
    return [best_label(g, votes, labels), scores]


def _similarities(g: Graph, call: Call, count: int) -> Node:
    """Rows × support vectors."""
    x, vectors = feature_matrix(g, call[0]), floats(call, "support_vectors").reshape(count, -1)
    kernel = call.attribute("kernel_type", "LINEAR")
    gamma, offset, degree = call.attribute("kernel_params") or (0, 0, 0)
    require(kernel in _KERNELS, f"the kernel {kernel}")
    if kernel == "RBF":
        return g.map("exp", g.map("mul", _squared_distances(g, x, vectors, gamma), -gamma))
    dots = g.matmul(x, g.const(vectors.T))
    if kernel == "LINEAR":
        return dots
    line = g.map("add", g.map("mul", dots, gamma), offset)
    if kernel == "SIGMOID":
        return g.map("tanh", line)
    if degree not in (2, 3):
        return g.map("pow", line, degree)
    square = g.map("mul", line, line)
    return square if degree == 2 else g.map("mul", square, line)


def _squared_distances(g: Graph, x: Node, vectors: NDArray[Any], gamma: float) -> Node:
    """As |x|² + |v|² − 2x·v about the vectors' mean, unless too much of that would cancel."""
    centre = vectors.mean(0)
    centred = vectors - centre
    lengths = np.square(centred, dtype=np.float64).sum(1)
    if not gamma * lengths.max() <= _MOST_SPREAD:
        apart = g.map("sub", g.reshape(x, (*x.shape, 1)), g.const(vectors.T))
        sums = g.reduce("sum", g.map("mul", apart, apart), 1)
        return g.reshape(sums, (x.shape[0], len(vectors)))
    x = g.map("sub", x, g.const(centre))
    own = g.reduce("sum", g.map("mul", x, x), 1)
    # An infinite feature is infinitely far from all, but would make NaN of the difference.
    distances = g.map("add", affine(g, x, -2 * centred, lengths), own)
    return g.map("where", g.map("eq", own, np.inf), own, distances)


@infers_shapes("SVMClassifier", domain=ML)
def _svm_classifier_shapes(call: ShapeCall) -> list[Fact]:
    scores = max(map(call.length, LABELS))
    vectors = sum(call.integers("vectors_per_class") or ())
    if vectors and not call.length("prob_a"):
        scores = max(2, scores * (scores - 1) // 2)
    return classified(call, row_count(call, "support_vectors", vectors), scores)


@infers_shapes("SVMRegressor", domain=ML)
def _svm_regressor_shapes(call: ShapeCall) -> Fact:
    return Fact((row_count(call, "support_vectors", call.integer("n_supports")), 1))


@counts(*_MACHINES, domain=ML, work=PRODUCTS)
def _svm_cost(x: Operands) -> Products:
    yield *x[0][:-1], len(x.attribute("coefficients").floats)
    yield *x[0][:-1], len(x.attribute("support_vectors").floats)


define(*_MACHINES, domain=ML, denotations=predictor_axes, rows=feature_rows, traits=Trait.HEAVY)
define("SVMClassifier", domain=ML, strings=label_strings)
