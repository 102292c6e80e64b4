"""Weights of a few bits, with a scale for each block."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.ir import packing
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.ir.steps import Packing
from shoal.model.costs import PRODUCTS
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite, spelled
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
