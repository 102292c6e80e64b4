"""Operators that reorder axes, or parts of axes."""

from dataclasses import replace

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
    batch, height, width, _ = (x := g.move_axis(x, 1, -1)).shape
    channels = static(x.shape[-1:])[0] // block**2
    if mode == "DCR":
        x = g.transpose(g.reshape(x, (*x.shape[:3], block, block, channels)), (0, 1, 3, 2, 4, 5))
    else:
        x = g.transpose(g.reshape(x, (*x.shape[:3], channels, block, block)), (0, 1, 4, 2, 5, 3))
    return g.move_axis(g.reshape(x, (batch, height * block, width * block, channels)), -1, 1)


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


define("Transpose", "DepthToSpace", traits=Trait.MOVES)
define("DepthToSpace", "SpaceToDepth", denotations=kept_axes, rows=by_first_axis)
