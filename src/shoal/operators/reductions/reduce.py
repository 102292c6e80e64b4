"""The Reduce operators, ArgMax and ArgMin."""

import math
from dataclasses import replace
from functools import partial, reduce

from onnx import TensorProto

from shoal.base import sizes
from shoal.base.sizes import product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, replaced, require, static
from shoal.model.graph.typed import TypedNode
from shoal.model.inference.denotations import OutputAxes
from shoal.model.inference.dimensions import bounded_product
from shoal.model.inference.facts import Fact, ShapeCall, Undecided, contents_of
from shoal.model.rows.bounds import Bounds
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite, of_first
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist
from shoal.model.spelling import Occurrence, Summed
from shoal.operators.registry import (
    Trait,
    define,
    departs,
    follows_rows,
    infers_contents,
    infers_denotations,
    infers_shapes,
    lowers,
    shards,
)

_INTEGER_SUMS = ("ReduceSum", "ReduceMean", "ReduceL1", "ReduceSumSquare")
_SUMS = (*_INTEGER_SUMS, "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
_REDUCTIONS = (*_SUMS, "ReduceMax", "ReduceMin", "ReduceProd", "ArgMax", "ArgMin")
_MOST_FACTORS = 8
_FEW_CLASSES = 8


@lowers(*_SUMS, "ReduceMax", "ReduceMin")
def reduction(g: Graph, call: Call) -> Node:
    x, kind = call[0], call.op_type.removeprefix("Reduce").lower()
    axes = call.axes(1, x.rank)
    require(not call.attribute("noop_with_empty_axes") or axes, "no axes")
    is_exact = kind in ("sum", "max", "min") and x.dtype != "bool"
    require(x.rank and (x.dtype.startswith("float") or is_exact), "element type or rank")
    axes = sorted(axes or range(x.rank), reverse=True)
    kept = tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes)

    def over_axes(kind: str, terms: Node) -> Node:
        return reduce(partial(g.reduce, kind), axes, terms)

    if kind in ("max", "min"):
        y = over_axes(kind, x)
    elif kind == "logsumexp":
        peak = over_axes("max", x)
        shift = g.map("where", g.map("lt", g.map("abs", peak), math.inf), peak, 0.0)
        powers = g.map("exp", g.map("sub", x, shift))
        y = g.map("add", g.map("log", over_axes("sum", powers)), shift)
    elif kind in ("l2", "sumsquare"):
        y = over_axes("sum", g.map("mul", x, x))
    else:
        y = over_axes("sum", g.map("abs", x) if kind == "l1" else x)
    if kind == "mean":
        count = product(x.shape[axis] for axis in axes)
        g.assume_at_most(1, count)  # The mean of nothing is not defined.
        y = g.map("div", y, g.map("cast", g.const(count), dtype=x.dtype))
    if kind in ("l2", "logsum"):
        y = g.map("sqrt" if kind == "l2" else "log", y)
    return y if call.attribute("keepdims", 1) else g.reshape(y, kept)


@lowers("ReduceProd")
def short_product(g: Graph, call: Call) -> Node:
    """Factor by factor, as for polynomial features."""
    x, axes = call[0], call.axes(1, call[0].rank)
    require(not call.attribute("noop_with_empty_axes") or axes, "no axes")
    axes = axes or list(range(x.rank))
    kept = tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes)
    for axis in axes:
        (count,) = static([x.shape[axis]])
        require(0 < count <= _MOST_FACTORS, "a long product")
        x = reduce(partial(g.map, "mul"), [g.slice(x, axis, i, 1) for i in range(count)])
    return x if call.attribute("keepdims", 1) else g.reshape(x, kept)


@lowers("ArgMax", "ArgMin")
def arg_extreme(g: Graph, call: Call) -> Node:
    x, kind = call[0], call.op_type.removeprefix("Arg").lower()
    axis = call.axis(x.rank, 0)
    y = position_of(kind, g, x, axis, is_last=bool(call.attribute("select_last_index")))
    return (
        y if call.attribute("keepdims", 1) else g.reshape(y, x.shape[:axis] + x.shape[axis + 1 :])
    )


def position_of(kind: str, g: Graph, x: Node, axis: int, *, is_last: bool = False) -> Node:
    """Of the max or min along an axis. As in ONNX Runtime, a NaN wins only if it comes first."""
    require(x.dtype != "bool", "element type")
    g.assume_at_most(1, x.shape[axis])
    if isinstance(count := x.shape[axis], int) and count <= _FEW_CLASSES:
        return _position_among(kind, g, [g.slice(x, axis, i, 1) for i in range(count)], is_last)
    g.assume_at_most(count, 2**24)  # Positions are floats, of which vectors hold more.
    line = g.reshape(g.positions(count), replaced((1,) * x.rank, axis, count))
    place = g.map("cast", line, dtype="float32")
    is_ignored = g.map("and", g.map("isnan", x), g.map("lt", 0, place))
    worst = -math.inf if kind == "max" else math.inf
    peak = g.reduce(kind, g.map("where", is_ignored, worst, x) if "float" in x.dtype else x, axis)
    wins = g.map("eq", x, peak)
    if is_last:
        found = g.reduce("max", g.map("where", wins, place, 0), axis)
    else:
        wins = g.map("or", wins, g.map("isnan", peak))
        found = g.reduce("min", g.map("where", wins, place, math.inf), axis)
    return g.map("cast", found, dtype="int64")


def _position_among(kind: str, g: Graph, candidates: list[Node], is_last: bool) -> Node:
    """One after the other, so that vectors run along the rows."""
    best, found = candidates[0], g.full(candidates[0].shape, 0, "int32")
    for place, x in enumerate(candidates[1:], 1):
        wins = g.map("le" if is_last else "lt", *((best, x) if kind == "max" else (x, best)))
        best, found = g.map("where", wins, x, best), g.map("where", wins, place, found)
    return g.map("cast", found, dtype="int64")


def _reduced(call: ShapeCall) -> list[int]:
    rank = len(call.shape(0))
    if call.proto.op_type in ("ArgMax", "ArgMin"):
        return [call.axis(rank)]
    axes = call.integers("axes", 1) or range(0 if call.flag("noop_with_empty_axes") else rank)
    return call.axes(axes, rank)


@infers_shapes(*_REDUCTIONS)
def _reduction_shapes(call: ShapeCall) -> Fact:
    shape, keeps = call.shape(0), call.flag("keepdims", True)
    try:
        # ONNX Runtime reduces a scalar across any axis, as PyTorch does.
        axes = _reduced(call) if shape else []
    except Undecided:
        return Fact(tuple(sizes.unknown() for _ in shape) if keeps else None)
    return Fact(tuple(1 if i in axes else x for i, x in enumerate(shape) if keeps or i not in axes))


@infers_contents("ReduceProd")
def _product_contents(call: ShapeCall, output: Fact) -> object:
    factors = list(contents_of(call).flat)
    return None if None in factors or "int" not in output.type else bounded_product(factors)


@infers_denotations(*_REDUCTIONS)
def _reduction_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    gone = () if call.flag("keepdims", True) else _reduced(call)
    return [axis for i, axis in enumerate(call.input(0).axes) if i not in gone]


@follows_rows(*_REDUCTIONS)
def _reduction_rows(site: OutputSite) -> Flow:
    node, everything = site.node, range(len(site.node.shape(0)))
    named = [node.get("axis", 0)] if node.op.startswith("Arg") else node.numbers(1, "axes")
    axes = set(
        map(site.node.axis, named or ([] if node.get("noop_with_empty_axes") else everything))
    )
    kept = [axis for axis in everything if axis not in axes]
    lanes = {axis: axis if node.get("keepdims", 1) else new for new, axis in enumerate(kept)}
    return site.flow([replace(site.operand(0, lanes), letters={a: str(a) for a in axes})])


@shards("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceSumSquare")
def _reduction_cuts(site: ShardSite, cut: Cut) -> Takes:
    axes, every = site.axes(1) or [], range(len(site.shape(0)))
    keeps = site.node.get("keepdims", 1)
    axis = cut.axis if keeps else [axis for axis in every if axis not in axes][cut.axis]
    insist(axes and axis not in axes)
    return [replace(cut, axis=axis)]


@departs("ReduceMax", "ReduceMin")
def _extreme_departure(node: TypedNode) -> str | None:
    is_boolean = node.tensor(0).elem_type == TensorProto.BOOL
    return "refuses to reduce an empty set of booleans" if is_boolean else None


def given_axes(use: Occurrence) -> Summed:
    given = use.node.input(1).constant()
    axes = use.get("axes", None) if given is None else given.ravel().tolist()
    return use.node.inputs[0], axes or None


def _mean_bounds(x: Bounds) -> Bounds:
    return x if x and (x.low > -math.inf or x.high < math.inf) else None


define(*_SUMS, "ReduceProd", summed=given_axes)
define(*_SUMS, traits=Trait.LONG_SUM)
define(*_INTEGER_SUMS, "ReduceProd", traits=Trait.INTEGERS_AS_DOUBLES)
define("ReduceMean", traits=Trait.HIDES_ROUNDING | Trait.IN_EVERY_LAYER)
define("ReduceMean", bounds=of_first(_mean_bounds))
define("ReduceMax", "ReduceMin", bounds=of_first(lambda x: x))
define("ReduceLogSum", "ReduceProd", traits=Trait.PARTIAL)
define("ArgMax", "ArgMin", traits=Trait.MAGNIFIES_ROUNDING)
