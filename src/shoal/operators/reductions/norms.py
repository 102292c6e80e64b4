"""Normalisations."""

from functools import partial, reduce

from shoal.base.sizes import Dim, Shape, divide, product
from shoal.ir.attributes import Span
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, NoKernel, require
from shoal.model import types
from shoal.model.inference.denotations import OutputAxes, expect, image_layout
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.inference.shapes import stretch
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite, along_one_axis, by_first_axis
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist
from shoal.operators.elementwise.broadcasting import broadcast_cuts
from shoal.operators.movement.reshape import flatten_from
from shoal.operators.registry import (
    MICROSOFT,
    Trait,
    define,
    follows_rows,
    infers_denotations,
    infers_shapes,
    lowers,
    shards,
)
from shoal.operators.spatial.windows import taps_along


@lowers("BatchNormalization")
def batch_normalization(g: Graph, call: Call) -> Node:
    x = call[0]
    call.attribute("momentum")
    require(not call.attribute("training_mode") and call.attribute("spatial", 1), "training mode")
    require(x.dtype == "float32" and x.rank >= 2, "element type or rank")
    gain, bias, mean, variance = (_by_channel(g, call[i], x) for i in range(1, 5))
    deviation = g.map("sqrt", g.map("add", variance, call.attribute("epsilon", 1e-5)))
    scale = g.map("div", gain, deviation)
    return g.map("add", g.map("mul", x, scale), g.map("sub", bias, g.map("mul", mean, scale)))


@lowers("InstanceNormalization")
def instance_normalization(g: Graph, call: Call) -> Node:
    x = call[0]
    require(x.rank > 2, "too few axes")
    groups, channels = x.shape[1], _channels_before_reshape(x)
    y = g.reshape(x, (x.shape[0], *channels))
    return g.reshape(_group_norm(g, call, y, groups, groups), x.shape)


def _channels_before_reshape(x: Node) -> Shape:
    """Exporters spell a group norm as an instance norm of a reshape, which would mix the axes."""
    source, total = x.inputs[0].shape if x.op == "reshape" else (), product(x.shape[1:])
    for count in (product(source[1:end]) for end in range(2, len(source))):
        if isinstance(count, int) and divide(count, x.shape[1]) and (rest := divide(total, count)):
            return count, rest
    return x.shape[1:]


@lowers("GroupNormalization")
def group_normalization(g: Graph, call: Call) -> Node:
    x, groups = call[0], call.attribute("num_groups", 0)
    require(x.rank > 1 and call.attribute("stash_type", 1) == 1, "rank or element type")
    return _group_norm(g, call, x, groups, x.shape[1] if call.opset >= 21 else groups)


def _group_norm(g: Graph, call: Call, x: Node, groups: Dim, gains: Dim) -> Node:
    """Sums run over the pixels first, which suits channels that lie first or last."""
    y = flatten_from(g, x, 2)
    batch, channels, pixels = y.shape
    each = _share(channels, groups)
    require(x.dtype == "float32", "element type")

    def by_channel(values: Node) -> Node:
        repeated = g.expand(values, (*values.shape[:-1], _share(channels, values.shape[-2])))
        return g.reshape(repeated, (*values.shape[:-2], channels, 1))

    def mean(terms: Node) -> Node:
        sums = g.reshape(g.reduce("sum", terms, 2), (batch, groups, each))
        sums = sums if each == 1 else g.reduce("sum", sums, 2)
        return g.map("div", sums, g.float_size(each * pixels))

    for _ in range(2):  # The second time takes off what rounding left of a large mean.
        y = g.map("sub", y, by_channel(mean(y)))
    variance = g.map("add", mean(g.map("mul", y, y)), call.attribute("epsilon", 1e-5))
    y = g.map("mul", y, by_channel(g.map("div", 1, g.map("sqrt", variance))))
    gain, bias = (by_channel(g.reshape(call[i], (gains, 1))) for i in (1, 2))
    return g.reshape(g.map("add", g.map("mul", y, gain), bias), x.shape)


def _share(channels: Dim, groups: Dim) -> Dim:
    if not (each := divide(channels, groups)):
        raise NoKernel("unequal groups")
    return each


@lowers("LRN")
def local_response_normalization(g: Graph, call: Call) -> Node:
    x, size = call[0], call.attribute("size", 0)
    require(x.dtype == "float32" and x.rank > 2 and size > 0, "element type, rank or size")
    span = Span(x.shape[1], size, 1, 1, (size - 1) // 2)
    total = reduce(partial(g.map, "add"), taps_along(g, g.map("mul", x, x), 1, span, x.shape[1], 0))
    base = g.map("mul", total, call.attribute("alpha", 1e-4) / size)
    base = g.map("add", base, call.attribute("bias", 1.0))
    return g.map("div", x, g.map("pow", base, call.attribute("beta", 0.75)))


def _by_channel(g: Graph, values: Node, x: Node) -> Node:
    require(values.rank == 1, "not one number for each channel")
    g.assume_equal(values.shape[0], x.shape[1])
    return g.reshape(values, (*values.shape, *[1] * (x.rank - 2)))


@lowers("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def normalization(g: Graph, call: Call) -> Node:
    x, bias = call[0], call.optional(2)
    require(call.attribute("stash_type", 1) == 1 and x.dtype == "float32", "element type")
    rows = flatten_from(g, x, call.axis(x.rank, -1))
    center, epsilon = call.op_type == "LayerNormalization", call.attribute("epsilon", 1e-5)
    y = g.reshape(g.along("norm", rows, -1, center=center, epsilon=epsilon), x.shape)
    y = g.map("mul", y, g.expand(call[1], x.shape))
    return g.map("add", y, g.expand(bias, x.shape)) if bias else y


@lowers("LpNormalization")
def lp_normalization(g: Graph, call: Call) -> Node:
    x, power = call[0], call.attribute("p", 2)
    require(x.dtype == "float32" and power in (1, 2), "element type or norm")
    length = length_of(g, x, call.axis(x.rank, -1), power)
    return g.map("where", g.map("eq", length, 0), 0, g.map("div", x, length))


def length_of(g: Graph, x: Node, axis: int, power: int) -> Node:
    """The L1 or L2 norm along an axis."""
    if power == 1:
        return g.reduce("sum", g.map("abs", x), axis)
    return g.map("sqrt", g.reduce("sum", g.map("mul", x, x), axis))


@infers_shapes("LayerNormalization", "RMSNormalization")
def _layer_norm_shapes(call: ShapeCall) -> list[Fact]:
    shape = call.shape(0)
    axis = call.axis(len(shape), -1)
    for position in (1, 2):
        stretch(call, position, shape)
    statistics = shape[:axis] + (1,) * (len(shape) - axis)
    stash = types.tensor_type(call.integer("stash_type", 1))
    return [Fact(shape), Fact(statistics, stash), Fact(statistics, stash)]


@infers_shapes("BatchNormalization", "InstanceNormalization")
def _channel_norm_shapes(call: ShapeCall) -> list[Fact]:
    shape = call.shape(0)
    for i in range(1, len(call.inputs)):
        own = call.input(i).shape or ()
        if len(own) == 1 and len(shape) > 1:
            call.same(shape[1], own[0], "{} needs one value for each channel of {}", i, 0)
    return [Fact(shape), *(Fact(call.input(1).shape) for _ in call.proto.output[1:])]


@infers_denotations("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LRN")
def _channel_norm_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    return () if position else expect(call, 0, image_layout(call))


@follows_rows("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_norm_rows(site: OutputSite) -> Flow:
    first = site.node.axis(site.node.get("axis", -1))
    word = "*" + "." * (site.rank - first)
    # A gain may have more axes than those that are normalised.
    ranks = (len(site.node.shape(name)) if name else 0 for name in site.node.inputs)
    words = " ".join(word if rank >= len(word) - 1 else "-" for rank in ranks)
    return site.spelled(words, f"{word} {word} {word}")


@follows_rows("BatchNormalization")
def _batch_norm_rows(site: OutputSite) -> Flow:
    node = site.node
    if node.get("training_mode") or any(node.outputs[1:]):
        raise NoRule("is in training mode, where it takes its statistics from the batch")
    if site.rank < 2 or not node.get("spatial", 1):
        return site.spelled("b~ - - - -", "b~")
    return site.flow([site.broadcast(0), *(site.operand(place, {0: 1}) for place in range(1, 5))])


@follows_rows("MeanVarianceNormalization")
def _standardize_rows(site: OutputSite) -> Flow:
    return site.flow([site.all_but(0, [*map(site.node.axis, site.node.get("axes", (0, 2, 3)))])])


@shards("LayerNormalization", "RMSNormalization")
def _layer_norm_cuts(site: ShardSite, cut: Cut) -> Takes:
    insist(cut.axis < site.axis(-1))
    return broadcast_cuts(site, cut)


define("LayerNormalization", "RMSNormalization", traits=Trait.HIDES_ROUNDING)
define("InstanceNormalization", "GroupNormalization", traits=Trait.HIDES_ROUNDING)
define("LayerNormalization", summed=lambda use: use.axes_from(use.get("axis", -1)))
define("LpNormalization", summed=lambda use: (use.node.inputs[0], [use.get("axis", -1)]))
define("LayerNormalization", "LpNormalization", traits=Trait.LONG_SUM)
define("LpNormalization", "MeanVarianceNormalization", traits=Trait.PARTIAL)
define("LpNormalization", rows=along_one_axis)
define("InstanceNormalization", "GroupNormalization", "LRN", rows=by_first_axis)
define("GroupNorm", domain=MICROSOFT, rows=by_first_axis)
