"""Operators that repeat a tensor."""

from dataclasses import replace

import numpy as np

from shoal.base.sizes import product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node
from shoal.model.inference.denotations import kept_axes
from shoal.model.inference.dimensions import shape_text
from shoal.model.inference.facts import Fact, ShapeCall, Undecided, contents_of
from shoal.model.inference.shapes import broadcast, or_unknown, unknowns
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist
from shoal.operators.elementwise.broadcasting import aligned_axes
from shoal.operators.movement.reshape import as_shape
from shoal.operators.registry import (
    Trait,
    define,
    follows_rows,
    infers_contents,
    infers_shapes,
    lowers,
    shards,
)


@lowers("Expand")
def expand(g: Graph, call: Call) -> Node:
    wanted = as_shape(g, call.sizes(1) or [])
    common = g.broadcast(call[0].shape, wanted)
    g.assume_broadcasts(wanted, common)
    return g.expand(call[0], common)


@lowers("Tile")
def tile(g: Graph, call: Call) -> Node:
    x = call[0]
    pairs = list(zip(as_shape(g, call.sizes(1) or []), x.shape, strict=True))
    x = g.reshape(x, tuple(size for _, dim in pairs for size in (1, dim)))
    x = g.expand(x, tuple(size for pair in pairs for size in pair))
    return g.reshape(x, tuple(map(product, pairs)))


@infers_shapes("Expand")
def _expand_shapes(call: ShapeCall) -> Fact:
    target = or_unknown(call.elements("", 1))
    operands = f"{call.named(0)} and the shape {shape_text(target)}"
    return Fact(broadcast(call, [call.shape(0), target], operands))


@infers_shapes("Tile")
def _tile_shapes(call: ShapeCall) -> Fact:
    shape = call.shape(0)
    repeats = unknowns(len(shape)) if call.version < 6 else or_unknown(call.elements("", 1))
    if len(repeats) != len(shape):
        call.conflict(len(repeats), len(shape), f"each axis of {call.named(0)} needs one repeat")
        raise Undecided
    return Fact(tuple(size * times for size, times in zip(shape, repeats, strict=True)))


@infers_contents("Expand")
def _expand_contents(call: ShapeCall, output: Fact) -> object:
    return np.broadcast_to(contents_of(call), output.shape or ())


@follows_rows("Expand")
def _expand_rows(site: OutputSite) -> Flow:
    everywhere = tuple(range(site.rank))
    return site.flow([site.broadcast(0)], sizes=site.node.inputs[1:], repeats=everywhere, copies=1)


@follows_rows("Tile")
def _tile_rows(site: OutputSite) -> Flow:
    pairs = zip(site.node.shape(0), site.node.sizes(1) or (), strict=True)
    tiles = {axis: times for axis, (size, times) in enumerate(pairs) if 1 not in (size, times)}
    operand = replace(site.all_but(0, tiles), broadcasts=True)
    return site.flow([operand], sizes=site.node.inputs[1:], tiles=tiles, copies=1)


@shards("Expand")
def _expand_cuts(site: ShardSite, cut: Cut) -> Takes:
    insist(len(site.shape(1)) == 1 and isinstance(site.shape(1)[0], int))
    return [site.broadcast(0, cut)]


define("Expand", denotations=aligned_axes, traits=Trait.MOVES)
define("Tile", denotations=kept_axes, traits=Trait.MOVES)
