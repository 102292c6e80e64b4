"""What classical models share: rows of features, scores, and the labels of classes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.base import sizes
from shoal.base.sizes import Size
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.model.graph.view import OnnxNode
from shoal.model.inference.denotations import BATCH, FEATURE, OutputAxes, expect
from shoal.model.inference.dimensions import bounded_product
from shoal.model.inference.facts import FIX_SHAPES, Fact, ShapeCall
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite
from shoal.model.strings import Words
from shoal.operators.reductions.reduce import position_of
from shoal.operators.reductions.softmax import softmax_along

LABELS = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")


def table_size(call: ShapeCall) -> tuple[Size, Size]:
    """The rows and the features. A vector is one row."""
    shape = call.input(0).shape
    if shape is None:
        return sizes.unknown(), sizes.unknown()
    if not shape:
        raise call.invalid(f"{call.named(0)} is a scalar, not rows of features", FIX_SHAPES)
    return (1, shape[0]) if len(shape) == 1 else (shape[0], bounded_product(shape[1:]))


def row_count(call: ShapeCall, attribute: str, sets: int) -> Size:
    """`attribute` holds a value for each feature, `sets` times over."""
    (rows, features), length = table_size(call), call.length(attribute)
    if sets > 0 and length % sets:
        call.conflict(length, sets, f"{attribute!r} must hold that many equal sets of values")
    elif sets > 0:
        explanation = f"{{}} does not have the features that {attribute!r} is made for"
        call.same(features, length // sets, explanation, 0)
    return rows


def label_type(call: ShapeCall) -> str:
    return "string" if call.length("classlabels_strings") else "int64"


def classified(call: ShapeCall, rows: Size, scores: int) -> list[Fact]:
    return [Fact((rows,), f"tensor({label_type(call)})"), Fact((rows, scores or sizes.unknown()))]


def predictor_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    batch, _ = expect(call, 0, [BATCH, FEATURE])
    return [batch, None][: len(output.shape or ())]


def feature_rows(site: OutputSite) -> Flow:
    if any(len(site.node.shape(name)) < 2 for name in site.node.inputs):
        raise NoRule("takes a vector as the features of one row")
    return site.spelled("b~ " * len(site.node.inputs), "b~ b~")


def transformed(g: Graph, x: Node, transform: str) -> Node:
    if transform == "SOFTMAX":
        return softmax_along(g, x, 1)
    if transform == "SOFTMAX_ZERO":
        counted = g.map("where", g.map("eq", x, 0), -math.inf, x)
        return g.along("softmax", counted, -1, zeros="masked")
    return x if transform == "NONE" else g.map("probit" if transform == "PROBIT" else "sigmoid", x)


def feature_matrix(g: Graph, x: Node) -> Node:
    """As float32 rows. A vector is one row."""
    require(x.rank in (1, 2), "rank")
    return g.map("cast", g.reshape(x, (1, *x.shape)[-2:]), dtype="float32")


def floats(call: Call, name: str) -> NDArray[np.float32]:
    return np.array(call.attribute(name, []), np.float32)


def affine(g: Graph, x: Node, weights: NDArray[Any], offsets: NDArray[Any]) -> Node:
    """`weights` have a row for each of the result's columns."""
    require(len(weights) == len(offsets) and weights.size, "the coefficients' number")
    return g.map("add", g.matmul(x, g.const(weights.T, "float32")), g.const(offsets, "float32"))


def class_labels(call: Call) -> NDArray[np.int64]:
    require(not call.attribute("classlabels_strings"), "labels that are strings")
    return np.array(call.attribute("classlabels_ints", []), np.int64)


def best_label(g: Graph, scores: Node, labels: NDArray[Any]) -> Node:
    """That of each row's first highest score."""
    best = g.reshape(position_of("max", g, scores, 1), scores.shape[:1])
    return g.take(g.const(labels), best.shape, [best])


def label_strings(node: OnnxNode) -> list[Words]:
    """With a single class, ONNX Runtime may give "0" or "1" for its name."""
    coded = "classlabels_int64s" if node.op_type.startswith("Tree") else "classlabels_ints"
    has_names = len(node.get("classlabels_strings", ())) > 1 or node.op_type.startswith("Tree")
    return [Words(node.outputs[0], "classlabels_strings", coded)] if has_names else []


def two_classes(
    g: Graph, score: Node, labels: NDArray[Any], transform: str, threshold: float, total: float
) -> list[Node]:
    """From the second class's score, which wins above `threshold`. The two add up to `total`."""
    is_second = g.map("lt", threshold, g.reshape(score, score.shape[:1]))
    label = g.map("where", is_second, g.const(labels[1]), g.const(labels[0]))
    signed = g.map("mul", score, g.const([-1, 1], score.dtype))
    return [
        label,
        transformed(g, g.map("add", signed, g.const([total, 0], score.dtype)), transform),
    ]
