"""Operators that reorder axes, or parts of axes."""

from dataclasses import replace

from shoal.base.sizes import floor_divide
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.model.inference.denotations import OutputAxes, kept_axes
from shoal.model.inference.facts import Fact, ShapeCall, contents_of
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite, by_first_axis
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes
from shoal.operators.registry import (
    Trait,
    define,
    follows_rows,
    infers_contents,
    infers_denotations,
    infers_shapes,
    lowers,
    shards,
)


@lowers("Transpose")
def transpose(g: Graph, call: Call) -> Node:
    return g.transpose(call[0], call.attribute("perm", range(call[0].rank)[::-1]))


@lowers("DepthToSpace")
def depth_to_space(g: Graph, call: Call) -> Node:
    x, block, mode = call[0], call.attribute("blocksize", 0), call.attribute("mode", "DCR")
    require(x.rank == 4 and block > 0 and mode in ("DCR", "CRD"), "rank, size or mode")
    batch, _, height, width = x.shape
    channels = static(x.shape[1:2])[0] // block**2
    if mode == "DCR":
        x = g.move_axis(g.reshape(x, (batch, block, block, channels, height, width)), 3, 1)
    x = g.reshape(x, (batch, channels, block, block, height, width))
    x = g.transpose(x, (0, 1, 4, 2, 5, 3))
    return g.reshape(x, (batch, channels, height * block, width * block))


@lowers("SpaceToDepth")
def space_to_depth(g: Graph, call: Call) -> Node:
    x, block = call[0], call.attribute("blocksize", 0)
    require(x.rank == 4 and block > 0, "rank or size")
    batch, channels = x.shape[:2]
    height, width = (floor_divide(size, block) for size in x.shape[2:])
    g.assume_equal(x.shape[2], height * block)
    g.assume_equal(x.shape[3], width * block)
    x = g.slice(g.slice(x, 2, 0, height * block), 3, 0, width * block)
    x = g.reshape(x, (batch, channels, height, block, width, block))
    x = g.transpose(x, (0, 3, 5, 1, 2, 4))
    return g.reshape(x, (batch, block * block * channels, height, width))


def _permutation(call: ShapeCall) -> list[int]:
    axes = list(range(len(call.shape(0))))
    order = call.integers("perm") or axes[::-1]
    if sorted(order) != axes:
        raise call.invalid(f"{order} is no permutation of the axes of {call.named(0)}")
    return order


@infers_shapes("Transpose")
def _transpose_shapes(call: ShapeCall) -> Fact:
    return Fact(tuple(call.shape(0)[axis] for axis in _permutation(call)))


@infers_contents("Transpose")
def _transpose_contents(call: ShapeCall, output: Fact) -> object:
    return contents_of(call).transpose(_permutation(call))


@infers_denotations("Transpose")
def _transpose_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    return [call.input(0).axes[i] for i in _permutation(call)]


@follows_rows("Transpose")
def _transpose_rows(site: OutputSite) -> Flow:
    order = site.node.get("perm") or range(site.rank)[::-1]
    return site.flow([site.operand(0, {own: new for new, own in enumerate(order)})], copies=1)


@shards("Transpose")
def _transpose_cuts(site: ShardSite, cut: Cut) -> Takes:
    order = site.node.get("perm") or range(len(site.result))[::-1]
    return [replace(cut, axis=order[cut.axis])]


define("Transpose", "DepthToSpace", "SpaceToDepth", traits=Trait.MOVES)
define("DepthToSpace", "SpaceToDepth", denotations=kept_axes, rows=by_first_axis)
