"""Joining tensors along an axis, and splitting them."""

from dataclasses import replace
from itertools import accumulate

import numpy as np

from shoal.base import sizes
from shoal.base.sizes import floor_divide
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node
from shoal.model.inference.denotations import kept_axes
from shoal.model.inference.facts import FIX_SHAPES, Fact, ShapeCall, Undecided, contents_of
from shoal.model.inference.shapes import or_unknown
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


@lowers("Concat")
def concat(g: Graph, call: Call) -> Node:
    return g.concat(call.all(), call.axis(call[0].rank))


@lowers("Split")
def split(g: Graph, call: Call) -> list[Node]:
    x = call[0]
    axis = call.axis(x.rank, 0)
    call.attribute("num_outputs")
    lengths = call.sizes(1, "split")
    if not lengths:
        dim = x.shape[axis]
        each = floor_divide(dim + call.outputs - 1, call.outputs)
        if call.opset < 18:
            g.assume_equal(each * call.outputs, dim)
        lengths = [*[each] * (call.outputs - 1), dim - each * (call.outputs - 1)]
    g.assume_equal(sum(as_shape(g, lengths)), x.shape[axis])
    starts = accumulate(lengths, initial=0)
    return [g.slice(x, axis, *part) for part in zip(starts, lengths, strict=False)]


@infers_shapes("Concat")
def _concat_shapes(call: ShapeCall) -> Fact:
    known = [(i, x.shape) for i, x in enumerate(call.inputs) if x and x.shape is not None]
    if not known:
        raise Undecided
    # ONNX Runtime skips an empty tensor, whatever its other sizes, and exporters rely on that.
    rank = max(len(s) for _, s in known)
    axis = call.axis(rank, 1)
    counted_in = [(i, s) for i, s in known if 0 not in s or (len(s) == rank and s[axis] != 0)]
    (first, shape), *others = counted_in or [(i, s) for i, s in known if len(s) == rank]
    result = list(shape)
    for i, other in others:
        if len(other) != len(shape):
            both = f"{call.named(first)} and {call.named(i)}"
            raise call.invalid(f"{both} differ in rank", FIX_SHAPES)
        explanation = f"{{}} and {{}} may differ only on axis {axis}"
        for j, size in enumerate(other):
            if j != axis:
                result[j] = call.same(result[j], size, explanation, first, i)
    if len(result) != rank:
        raise Undecided
    lengths = (shape[axis], *(other[axis] for _, other in others))
    result[axis] = sizes.total(lengths) if len(known) == len(call.inputs) else sizes.unknown()
    return Fact(tuple(result))


@infers_shapes("Split")
def _split_shapes(call: ShapeCall) -> list[Fact]:
    shape, count = call.shape(0), len(call.proto.output)
    axis = call.axis(len(shape))
    whole, parts = shape[axis], call.elements("split", 1)
    if not parts:
        if call.integer("num_outputs", count) != count:
            raise call.invalid(f"'num_outputs' is not {count}, the number of the node's outputs")
        if call.version < 18 and isinstance(whole, int) and whole % count:
            call.conflict(whole, count, f"{call.named(0)} does not split evenly on axis {axis}")
            raise Undecided
        part = sizes.ceiling(sizes.fraction(whole, count))
        parts = [part] * (count - 1) + [whole - part * (count - 1) if call.version >= 18 else part]
    elif len(parts) != count:
        call.conflict(len(parts), count, "there must be as many parts as outputs")
        raise Undecided
    else:
        explanation = f"the parts must add up to axis {axis} of {{}}"
        call.same(sizes.total(or_unknown(parts)), whole, explanation, 0)
    return [Fact((*shape[:axis], part, *shape[axis + 1 :])) for part in or_unknown(parts)]


@infers_contents("Concat")
def _concat_contents(call: ShapeCall, output: Fact) -> object:
    parts = [part for i in range(len(call.inputs)) if (part := contents_of(call, i)).size]
    return np.concatenate(parts, call.axis(parts[0].ndim, 1)) if parts else []


@infers_contents("Split")
def _split_contents(call: ShapeCall, output: Fact) -> object:
    data, count = contents_of(call), len(call.proto.output)
    axis = call.axis(data.ndim)
    parts = call.integers("split", 1) or [(output.shape or ())[axis]] * count
    return np.split(data, np.cumsum(parts[:-1], dtype=int), axis)


@follows_rows("Concat")
def _concat_rows(site: OutputSite) -> Flow:
    names = site.node.inputs
    joined = [site.node.axis(site.node.get("axis", 1))] if len(names) > 1 else []
    return site.flow([site.all_but(name, joined) for name in names], copies=len(names))


@follows_rows("Split")
def _split_rows(site: OutputSite) -> Flow:
    return site.flow([site.all_but(0, [site.node.axis(site.node.get("axis", 0))])], copies=1)


@shards("Concat")
def _concat_cuts(site: ShardSite, cut: Cut) -> Takes:
    insist(cut.axis != site.axis(0))
    return [cut] * len(site.node.inputs)


@shards("Split", traits=Trait.CUTS_EVERY_OUTPUT)
def _split_cuts(site: ShardSite, first: Cut) -> Takes:
    parts = [cut for cut in site.cuts if cut]
    insist(len(parts) == len(site.cuts))
    if first.axis != site.axis(0):
        insist(len(set(parts)) == 1)
        return [first]
    insist(len({(cut.axis, cut.units, cut.shares) for cut in parts}) == 1)
    for name, cut in zip(site.node.outputs, parts, strict=True):
        insist((site.fact(name).shape or ())[cut.axis : cut.axis + 1] == (cut.period,))
    sections = tuple(width for cut in parts for width in cut.sections)
    # Equal sections are one section, in a period that repeats.
    return [replace(first, sections=sections[:1] if len(set(sections)) == 1 else sections)]


define("Concat", denotations=aligned_axes, traits=Trait.MOVES)
define("Split", denotations=kept_axes, traits=Trait.MOVES)
