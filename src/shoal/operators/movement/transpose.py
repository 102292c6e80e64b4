"""Operators that reorder axes, or parts of axes."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.operators.registry import lowers


@lowers("Transpose")
def transpose(g: Graph, call: Call) -> Node:
    return g.transpose(call[0], call.attribute("perm", range(call[0].rank)[::-1]))


@lowers("DepthToSpace")
def depth_to_space(g: Graph, call: Call) -> Node:
    x, block, mode = call[0], call.attribute("blocksize", 0), call.attribute("mode", "DCR")
    require(x.rank == 4 and block > 0 and mode in ("DCR", "CRD"), "rank, size or mode")
    batch, height, width, _ = (x := g.move_axis(x, 1, -1)).shape
    channels = static(x.shape[-1:])[0] // block**2
    if mode == "DCR":
        x = g.transpose(g.reshape(x, (*x.shape[:3], block, block, channels)), (0, 1, 3, 2, 4, 5))
    else:
        x = g.transpose(g.reshape(x, (*x.shape[:3], channels, block, block)), (0, 1, 4, 2, 5, 3))
    return g.move_axis(g.reshape(x, (batch, height * block, width * block, channels)), -1, 1)
