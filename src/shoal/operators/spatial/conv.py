"""Convolutions."""

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from shoal.base.sizes import product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.ir.quantising import (
    MOST_FLOAT_TERMS,
    Quantised,
    activation_behind,
    floats,
    less_zero,
    rescaled,
    weights_behind,
)
from shoal.model.costs import CONVOLUTIONS, Operands, Products
from shoal.model.inference.denotations import (
    CHANNEL,
    FILTER_IN,
    FILTER_OUT,
    SPATIAL,
    OutputAxes,
    expect,
    image_layout,
)
from shoal.model.inference.facts import FIX_SHAPES, Axis, Fact, ShapeCall
from shoal.model.inference.shapes import by_library
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite, by_first_axis, spelled
from shoal.operators.elementwise.activations import activated
from shoal.operators.registry import (
    MICROSOFT,
    Trait,
    counts,
    define,
    follows_rows,
    infers_shapes,
    lowers,
)
from shoal.operators.spatial.windows import Windows, windows_of

# These divide every CPU's vectors, and would leave most of a product's tile idle.
_GROUPS_WITHIN_VECTORS = (2, 4)
_FEW_FEATURES, _MOST_TAPS_AS_FEATURES, _LEAST_DEPTH = 4, 15, 24


@lowers("Conv")
def convolution(g: Graph, call: Call) -> Node:
    x, weights, bias = call[0], call[1], call.optional(2)
    require(x.dtype == weights.dtype == "float32", "element type")
    if x.rank < 5 and (a := activation_behind(g, x)) and (w := weights_behind(weights, 0)):
        return g.move_axis(rescaled(g, convolve_integers(g, call, a, w), a, w, bias), -1, 1)
    y = convolve(g, call, x, weights)
    return g.move_axis(g.map("add", y, g.expand(bias, y.shape)) if bias else y, -1, 1)


@lowers("FusedConv", domain=MICROSOFT, traits=Trait.HEAVY | Trait.HIDES_ROUNDING)
def fused_convolution(g: Graph, call: Call) -> Node:
    y, residual = convolution(g, call), call.optional(3)
    y = g.map("add", y, g.expand(residual, y.shape)) if residual else y
    return activated(g, y, call.attribute("activation"), call.attribute("activation_params", []))


def convolve_integers(g: Graph, call: Call, x: Quantised, w: Quantised) -> Node:
    """Of the levels less their zero points, exactly: in int32, or else in float32."""
    require(x.levels.dtype == "uint8", "element type")
    weights = w.weights(g)
    _, channels, *taps = static(weights.shape)
    if channels == 1 != x.levels.shape[1] and math.prod(taps) <= MOST_FLOAT_TERMS:
        return convolve(g, call, x.centred(g), floats(g, weights))
    return convolve(g, call, x.levels, weights, x.zero)


def convolve(g: Graph, call: Call, x: Node, weights: Node, zero: Node | None = None) -> Node:
    """Without a bias, and with the result's channels last. Bytes come with their `zero`."""
    require(weights.array is not None, "the filters are not constant")
    features, channels, *taps = static(weights.shape)
    groups = call.attribute("group", 1)
    require(
        call.attribute("kernel_shape", taps) == taps and x.rank == weights.rank, "shapes differ"
    )
    require(groups > 0 and features % groups == 0, "unequal groups")
    g.assume_equal(x.shape[1], channels * groups)
    windows = windows_of(g, call, x.shape[2:], taps)
    x = g.slice(x if zero else _without_zero_padding(x, windows), 1, 0, channels * groups)
    matrix = _as_matrix(g, call, weights)
    if zero:
        sums = windows.apply(g, "conv", [x, matrix, zero], features, groups=groups)
        return less_zero(g, sums, zero, matrix)
    return filtered(g, windows, x, matrix, groups)


def _as_matrix(g: Graph, call: Call, weights: Node) -> Node:
    """Turned only once, which takes as long as the rest of planning a convolution."""

    def turned() -> tuple[Node, Node]:
        taps_first = g.transpose(weights, [*range(2, weights.rank), 1, 0])
        # The weights are kept too, so that no others can get their id.
        return g.reshape(taps_first, (product(weights.shape[1:]), weights.shape[0])), weights

    matrix, _ = call.remembered(f"filters {id(weights.array)}", turned)
    return g.const(matrix.array, matrix.dtype)


def filtered(g: Graph, windows: Windows, x: Node, matrix: Node, groups: int) -> Node:
    """Floats with channels first, times (taps · a group's channels) × features."""
    depth, features = static(matrix.shape)
    if x.shape[1] == groups > 1:
        x = _each_channel_repeated(g, x, features // groups)
        return windows.apply(g, "sliding", [x, matrix], features, kind="sum")
    group, span = features // groups, windows.spans[-1]
    if groups > 1 and x.shape[1] == features and group in _GROUPS_WITHIN_VECTORS:
        return windows.apply(g, "sliding", [x, matrix], features, kind="sum", group=group)
    is_narrow = features <= _FEW_FEATURES and 1 < span.taps <= _MOST_TAPS_AS_FEATURES
    if is_narrow and groups == span.stride == 1 and depth >= _LEAST_DEPTH * span.taps:
        return _with_taps_as_features(g, windows, x, matrix)
    return windows.apply(g, "conv", [x, matrix], features, groups=groups)


def _with_taps_as_features(g: Graph, windows: Windows, x: Node, matrix: Node) -> Node:
    """A picture's few features cannot fill a vector, so each tap along the width gets its own.

    The result is then the sum of those, each shifted by its tap.
    """
    span, count = windows.spans[-1], windows.counts[-1]
    channels, features = static([x.shape[1], matrix.shape[1]])
    filters = np.asarray(matrix.array).reshape(-1, span.taps, channels, features)
    matrix = g.const(
        np.concatenate([*filters.swapaxes(0, 1)], -1).reshape(-1, span.taps * features)
    )
    spans = [*windows.spans[:-1], replace(span, taps=1, dilation=1)]
    columns = Windows(spans, [*windows.counts[:-1], count + span.reach - 1], windows.ends)
    y = columns.apply(g, "conv", [x, matrix], span.taps * features, groups=1)
    shifted = (g.slice(y, y.rank - 2, tap * span.dilation, count) for tap in range(span.taps))
    parts = (g.slice(x, y.rank - 1, tap * features, features) for tap, x in enumerate(shifted))
    return reduce(partial(g.map, "add"), parts)


def _without_zero_padding(x: Node, windows: Windows) -> Node:
    """What `x` was before a Pad with zeros, which the windows take over."""
    while x.op == "concat" and x.attributes["axis"] >= 2:
        axis = x.attributes["axis"]
        inner = [i for i, part in enumerate(x.inputs) if part.scalar() != 0]
        if len(inner) != 1:
            break
        before = sum(part.shape[axis] for part in x.inputs[: inner[0]])
        x, span = x.inputs[inner[0]], windows.spans[axis - 2]
        windows.spans[axis - 2] = replace(span, size=x.shape[axis], pad=span.pad + before)
    return x


def _each_channel_repeated(g: Graph, x: Node, times: int) -> Node:
    x = g.move_axis(x, 1, -1)
    repeated = g.expand(g.reshape(x, (*x.shape, 1)), (*x.shape, times))
    return g.move_axis(g.reshape(repeated, (*x.shape[:-1], x.shape[-1] * times)), -1, 1)


def convolution_shapes(call: ShapeCall) -> list[Fact]:
    operator = call.proto.op_type
    position, bias = (3, 8) if operator == "QLinearConv" else (1, 2)
    data, filters = call.input(0).shape, call.input(position).shape
    groups = call.integer("group", 1)
    if groups < 1:
        raise call.invalid(f"the attribute 'group' is {groups}, but must be at least 1")
    if data is not None and filters is not None and len(filters) > 2:
        if len(data) != len(filters):
            both = f"{call.named(0)} and the filter {call.named(position)}"
            raise call.invalid(f"{both} differ in rank", FIX_SHAPES)
        is_transposed = operator == "ConvTranspose"
        taken = filters[0] if is_transposed else filters[1] * groups
        made = filters[1] * groups if is_transposed else filters[0]
        call.same(data[1], taken, "{} and the filter {} differ in their channels", 0, position)
        offsets = call.input(bias).shape or ()
        if len(offsets) == 1 and operator != "ConvInteger":
            call.same(made, offsets[0], "{} needs one value for each filter", bias)
    return by_library(call)


@infers_shapes("CausalConvWithState")
def _causal_shapes(call: ShapeCall) -> list[Fact]:
    data, taps = call.shape(0), call.shape(1)[-1:]
    history = tuple((size - 1) * call.integer("dilation", 1) for size in taps)
    return [Fact(data), Fact(data[:2] + history)]


def convolution_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    batch, _, *spatial = expect(call, 0, image_layout(call))
    channels = [FILTER_OUT, FILTER_IN][:: -1 if call.proto.op_type == "ConvTranspose" else 1]
    filters = 3 if call.proto.op_type == "QLinearConv" else 1
    if call.input(filters).axes:
        expect(call, filters, channels + [SPATIAL] * len(spatial))
    return [batch, Axis(CHANNEL), *spatial]


@follows_rows("CausalConvWithState")
def _causal_rows(site: OutputSite) -> Flow:
    return site.spelled("b.t - - b~", "b.t b~", ordered="t")


@counts("Conv", "DeformConv", "CausalConvWithState", work=CONVOLUTIONS)
@counts("FusedConv", domain=MICROSOFT, work=CONVOLUTIONS)
def convolution_cost(x: Operands, weights: int = 1) -> Products:
    yield *x.result, *x[weights][1:]


define("Conv", shapes=convolution_shapes, denotations=convolution_axes, rows=by_first_axis)
define("Conv", traits=Trait.HEAVY | Trait.HIDES_ROUNDING)
define("FusedConv", domain=MICROSOFT, shapes=convolution_shapes, denotations=convolution_axes)
define("FusedConv", domain=MICROSOFT, rows=spelled("b~ - - b~", "b~"))
define("NhwcConv", domain=MICROSOFT, rows=by_first_axis)
define("DeformConv", rows=spelled("b~ - b~ - b~", "b~"))
