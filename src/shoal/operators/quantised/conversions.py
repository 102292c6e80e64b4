"""From floats to levels, and back."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from shoal.base import sizes
from shoal.base.sizes import product
from shoal.ir.call import Call, axis_in
from shoal.ir.graph import Graph, Node, replaced, require, static
from shoal.ir.quantising import Quantised, quantise, quantise_by_range
from shoal.model import types
from shoal.model.inference.denotations import no_axes
from shoal.model.inference.dimensions import bounded_product
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.inference.shapes import scalar_input, with_axis_size
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist
from shoal.operators.registry import (
    MICROSOFT,
    Trait,
    define,
    follows_rows,
    infers_shapes,
    lowers,
    shards,
)

_BYTE_TYPES = {0: "uint8", TensorProto.UINT8: "uint8", TensorProto.INT8: "int8"}


@lowers("QuantizeLinear")
@lowers("QuantizeLinear", domain=MICROSOFT)
def quantise_linear(g: Graph, call: Call) -> Node:
    call.attribute("saturate")  # It concerns only 8-bit floats.
    require(call.attribute("precision", 0) in (0, TensorProto.FLOAT), "precision")
    dtype = _BYTE_TYPES.get(call.attribute("output_dtype", 0), "")
    scale, zero = _parameters(g, call)
    assert scale
    return quantise(g, call[0], scale, zero, dtype)


@lowers("DequantizeLinear")
@lowers("DequantizeLinear", domain=MICROSOFT)
def dequantise_linear(g: Graph, call: Call) -> Node:
    require(not call.attribute("output_dtype"), "a type that differs from the scale's")
    return Quantised.of(g, call[0], *_parameters(g, call)).value(g)


def _parameters(g: Graph, call: Call) -> list[Node | None]:
    """The scale and the zero point, in shapes that broadcast to the tensor's."""
    x, axis, block = call[0], call.attribute("axis", 1), call.attribute("block_size", 0)

    def spread(values: Node) -> Node:
        if product(values.shape) == 1 and not block:
            return g.reshape(values, ())
        along = axis_in(x.rank, axis)
        if not block:
            require(values.rank == 1, "not one number for each channel")
            return g.reshape(values, replaced((1,) * x.rank, along, values.shape[0]))
        require(values.array is not None and values.rank == x.rank, "blocks that are not constant")
        assert values.array is not None
        (size,) = static([x.shape[along]])
        g.assume_equal(values.shape[along], -(-size // block))
        return g.const(values.array.take(np.arange(size) // block, along))

    return [values and spread(values) for values in (call[1], call.optional(2))]


@lowers("DynamicQuantizeLinear")
def dynamic_quantise_linear(g: Graph, call: Call) -> list[Node]:
    x = quantise_by_range(g, call[0])
    return [x.levels, x.scale, x.zero.inputs[0]]


@infers_shapes("Pack")
def _pack_shapes(call: ShapeCall) -> Fact:
    return with_axis_size(call, sizes.unknown(), types.tensor_type(call.integer("output_type", 2)))


@infers_shapes("Unpack")
def _unpack_shapes(call: ShapeCall) -> Fact:
    return with_axis_size(call, scalar_input(call, 1))


@infers_shapes("DequantizePacked")
def _packed_shapes(call: ShapeCall) -> Fact:
    kind = types.tensor_type(call.integer("output_dtype", 1))
    return Fact(tuple(call.integers("shape") or ()), kind)


@follows_rows("QuantizeLinear", "DequantizeLinear")
@follows_rows("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT)
def _quantise_rows(site: OutputSite) -> Flow:
    node = site.node
    if all(size == 1 for size in node.shape(1)):
        return site.flow([site.broadcast(0)])
    axis, names = site.node.axis(node.get("axis", 1)), [name for name in node.inputs if name]
    if node.get("block_size"):
        return site.flow(site.all_but(name, [axis]) for name in names)
    return site.flow([site.broadcast(0), *(site.operand(name, {0: axis}) for name in names[1:])])


@follows_rows("DynamicQuantizeLinear")
def one_scale_rows(site: OutputSite) -> Flow:
    raise NoRule("takes one scale from the whole of its input")


@shards("QuantizeLinear", "DequantizeLinear")
def _quantise_cuts(site: ShardSite, cut: Cut) -> Takes:
    insist(not site.node.get("block_size"))
    per_axis = bounded_product(site.shape(1)) != 1 and site.axis(1) == cut.axis
    scale = replace(cut, axis=0) if per_axis else None
    return [cut, scale, scale if site.has(2) else None]


define("QuantizeLinear", traits=Trait.SEES_HALVES)
define("QuantizeLinear", domain=MICROSOFT, traits=Trait.SEES_HALVES)
define("Pack", "Unpack", denotations=no_axes)
