"""Weights of a few bits, with a scale for each block."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.ir import packing
from shoal.ir.attributes import Packing
from shoal.ir.call import Call, axis_in
from shoal.ir.graph import Graph, Node, require, static
from shoal.ir.quantising import floats
from shoal.model.costs import PRODUCTS
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite, spelled
from shoal.operators.movement.gather import gathered
from shoal.operators.products.matmul import matmul_cost
from shoal.operators.registry import MICROSOFT, Trait, define, follows_rows, lowers


@lowers("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(g: Graph, call: Call) -> Node:
    x, bias = call[0], call.optional(5)
    depth, columns, block = (call.attribute(name, 0) for name in ("K", "N", "block_size"))
    bits, rounds_rows = call.attribute("bits", 4), call.attribute("accuracy_level") == 4
    require(bits in (2, 4, 8) and block in (16, 32, 64, 128, 256), "bits or block size")
    require(call.optional(4) is None, "reordered groups")
    require(x.dtype == "float32" and x.rank > 1 and min(depth, columns) > 0, "element type or rank")
    g.assume_equal(x.shape[-1], depth)
    blocks, zeros = -(-depth // block), call.optional(3)
    notes = [_constant(call[2], "float32").reshape(columns, blocks)]
    if zeros and zeros.dtype == "uint8":
        levels = packing.unpacked(_constant(zeros, "uint8").reshape(columns, -1), bits)
        notes.append(levels[:, :blocks].astype(np.float32))
    elif zeros:
        notes.append(_constant(zeros, "float32").reshape(columns, blocks))
    layout = Packing(bits, block, zeros is not None)
    blobs = _constant(call[1], "uint8").reshape(columns, blocks, block * bits // 8)
    require(not call.unread, f"attribute {', '.join(call.unread)}")
    table = call.parsed(lambda _: packing.table(layout, blobs, *notes))
    inputs, shape = [g.slice(x, x.rank - 1, 0, depth), g.const(table)], (*x.shape[:-1], columns)
    y = g.node("packed", inputs, shape, "float32", packing=layout, rounds_rows=rounds_rows)
    return g.map("add", y, g.expand(bias, y.shape)) if bias else y


@lowers("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantised(g: Graph, call: Call) -> Node:
    """The table stays packed, and only the rows that are read are widened."""
    table, indices, scales, zeros = call[0], call[1], call[2], call.optional(3)
    bits, block = call.attribute("bits", 4), call.attribute("block_size", 128)
    axes = [call.attribute("gather_axis", 0), call.attribute("quantize_axis", 1)]
    require([axis_in(table.rank, x) for x in axes] == [0, table.rank - 1] != [0, 0], "axes")
    require(bits in ((2, 4, 8) if table.dtype == "uint8" else (4,)) and block % 8 == 0, "bits")
    (blocks,), each = static(scales.shape[-1:]), 8 // bits
    (width,) = static([table.shape[-1] * (each if table.dtype == "uint8" else 1)])
    require((scales.shape[:-1], blocks) == (table.shape[:-1], -(-width // block)), "scales")
    require(not call.unread, f"attribute {', '.join(call.unread)}")
    content = call.parsed(lambda _: _as_bytes(table, blocks * block // each))
    rows = floats(g, gathered(g, g.const(content), indices, 0))
    # Shifts and masks, in floats: they are exact, and cost little beside reading the row.
    shifts = g.const(0.5 ** np.arange(0, 8, bits), "float32")
    shifted = g.map("floor", g.map("mul", g.reshape(rows, (*rows.shape, 1)), shifts))
    above = g.map("mul", g.map("floor", g.map("mul", shifted, 0.5**bits)), 2**bits)
    levels = g.reshape(g.map("sub", shifted, above), (*rows.shape[:-1], blocks, block))

    def by_block(values: Node) -> Node:
        return floats(g, g.reshape(gathered(g, values, indices, 0), (*levels.shape[:-1], 1)))

    zero = g.const(0 if table.dtype == "uint4" else 2 ** (bits - 1), "float32")
    if zeros:
        given = call.parsed(lambda _: packing.unpacked(_as_bytes(zeros), bits), "zeros")
        zero = by_block(g.const(given.reshape(*static(scales.shape[:-1]), -1)[..., :blocks]))
    y = g.map("dequantise", levels, by_block(scales), zero)
    return g.slice(g.reshape(y, (*y.shape[:-2], blocks * block)), y.rank - 2, 0, width)


def _as_bytes(x: Node, least: int = 0) -> NDArray[np.uint8]:
    """Levels without a sign, packed along the last axis, which gets at least so many bytes."""
    require(x.dtype in ("uint8", "uint4", "int4"), "element type")
    levels = _constant(x, x.dtype)
    if x.dtype != "uint8":
        nibbles = (levels.astype(np.int8) + (8 if x.dtype == "int4" else 0)).astype(np.uint8)
        nibbles = _padded(nibbles, nibbles.shape[-1] % 2)
        levels = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    return _padded(levels, least - levels.shape[-1])


def _padded(x: NDArray[np.uint8], more: int) -> NDArray[np.uint8]:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, more)]) if more > 0 else x


def _constant(x: Node, dtype: str) -> NDArray[Any]:
    require(x.array is not None and x.dtype == dtype, "the weights are not constant")
    return np.asarray(x.array)


@follows_rows("GatherBlockQuantized", domain=MICROSOFT)
def _embedding_rows(site: OutputSite) -> Flow:
    if site.node.get("gather_axis", 0):
        raise NoRule
    return site.flow([site.all_but(1, [])])


define("MatMulNBits", "MatMulBnb4", domain=MICROSOFT, cost=matmul_cost, work=PRODUCTS)
define("MatMulNBits", "MatMulBnb4", domain=MICROSOFT, rows=spelled("*. - - - - -", "*."))
define("MatMulNBits", domain=MICROSOFT, traits=Trait.HEAVY)
