"""Softmax and its kin."""

from onnx import TensorProto

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.model.graph.typed import TypedNode
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist
from shoal.model.spelling import Occurrence, Summed
from shoal.operators.movement.reshape import flatten_from
from shoal.operators.registry import (
    Trait,
    define,
    departs,
    follows_rows,
    infers_shapes,
    lowers,
    shards,
)


@lowers("Softmax")
def softmax(g: Graph, call: Call) -> Node:
    axis = call.axis(call[0].rank, -1 if call.opset >= 13 else 1)
    x = call[0] if call.opset >= 13 else flatten_from(g, call[0], axis)
    return g.reshape(softmax_along(g, x, axis), call[0].shape)


def softmax_along(g: Graph, x: Node, axis: int) -> Node:
    require(x.dtype.startswith("float"), "element type")
    if x.dtype == "float32":
        return g.along("softmax", x, axis, zeros="never")
    powers = g.map("exp", g.map("sub", x, g.reduce("max", x, axis)))
    return g.map("div", powers, g.reduce("sum", powers, axis))


@lowers("LogSoftmax")
def log_softmax(g: Graph, call: Call) -> Node:
    """The largest term stays out of the sum, so that a log-probability near 0 keeps its digits."""
    require(call[0].dtype == "float32", "element type")
    axis = call.axis(call[0].rank, -1 if call.opset >= 13 else 1)
    x = call[0] if call.opset >= 13 else flatten_from(g, call[0], axis)
    shifted = g.map("sub", x, g.reduce("max", x, axis))
    is_peak = g.map("eq", shifted, 0)
    ties = g.map("sub", g.reduce("sum", g.map("cast", is_peak, dtype="float32"), axis), 1)
    rest = g.reduce("sum", g.map("where", is_peak, 0.0, g.map("exp", shifted)), axis)
    return g.reshape(g.map("sub", shifted, _log1p(g, g.map("add", rest, ties))), call[0].shape)


def _log1p(g: Graph, x: Node) -> Node:
    """log(1 + x), scaled by how far rounding moved 1 + x."""
    total = g.map("add", x, 1)
    corrected = g.map("mul", g.map("log", total), g.map("div", x, g.map("sub", total, 1)))
    return g.map("where", g.map("eq", total, 1), x, corrected)


@infers_shapes("Softmax", "LogSoftmax", "Hardmax")
def _softmax_shapes(call: ShapeCall) -> Fact:
    if "axis" in call.attributes and call.version >= 11:
        call.axis(len(call.shape(0)))
    return Fact(call.shape(0))


def _softmax_axes(site: OutputSite) -> range:
    # Before opset 13, the input was seen as a matrix.
    modern = site.node.get("opset", site.node.version) >= 13
    axis = site.node.axis(site.node.get("axis", -1 if modern else 1))
    return range(axis, axis + 1 if modern else site.rank)


@follows_rows("Softmax", "LogSoftmax", "Hardmax")
def softmax_rows(site: OutputSite) -> Flow:
    return site.flow([site.all_but(0, _softmax_axes(site))])


@shards("Softmax", "LogSoftmax")
def _softmax_cuts(site: ShardSite, cut: Cut) -> Takes:
    insist(cut.axis != site.axis(-1) if site.node.opset >= 13 else cut.axis < site.axis(1))
    return [cut]


@departs("LogSoftmax", traits=Trait.DEPARTS_IN_DIGITS)
def _log_softmax_departure(node: TypedNode) -> str | None:
    is_double = node.tensor(0).elem_type == TensorProto.DOUBLE
    return "rounds a log-probability that is near 0 to 0" if is_double else None


def _softmax_sums(use: Occurrence) -> Summed:
    if use.node.opset >= 13:
        return use.node.inputs[0], [use.get("axis", -1)]
    return use.axes_from(use.get("axis", 1))


define("Softmax", "LogSoftmax", summed=_softmax_sums, traits=Trait.LONG_SUM)
define("Softmax", traits=Trait.IN_EVERY_LAYER)
define("Hardmax", traits=Trait.MAGNIFIES_ROUNDING)
