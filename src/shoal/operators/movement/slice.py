"""Slice."""

from shoal.base import sizes
from shoal.base.sizes import Dim, Size, at_most, floor_divide
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, is_static, require, static
from shoal.ir.guards import is_signed
from shoal.model.inference.denotations import kept_axes
from shoal.model.inference.facts import Fact, ShapeCall, Undecided, contents_of
from shoal.model.inference.shapes import is_nonnegative, or_unknown, unknowns
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import FlatNode, NoRule
from shoal.model.rows.rules import OutputSite
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist
from shoal.operators.movement.constants import step_count
from shoal.operators.registry import (
    Trait,
    define,
    follows_rows,
    infers_contents,
    infers_shapes,
    lowers,
    shards,
)

# Exporters write "to the end" as 2**63 - 1, 2**31 - 1 or 10**9, and hardly any axis is this long.
_TO_THE_END = 10**9
# Going backwards, ONNX Runtime takes this end for "to the start".
_LARGEST_INT32 = 2**31 - 1
# A bound this far out is a limit, such as the longest text, which an axis may well fall short of.
_LIMIT = 128


@lowers("Slice")
def slice_(g: Graph, call: Call) -> Node:
    x = call[0]
    starts = call.sizes(1, "starts", signed=True) or []
    ends = call.sizes(2, "ends", signed=True) or []
    axes = call.axes(3, x.rank) or range(len(starts))
    steps = static(call.sizes(4) or [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        dim = x.shape[axis]
        if is_static([dim, start, end]):
            fixed_dim, *bounds = static([dim, start, end])
            # Going backwards, ONNX clamps a start before the axis to 0, where Python takes nothing.
            require(step > 0 or (bounds[0] >= -fixed_dim and bounds[1] < _LARGEST_INT32), "bounds")
            taken = range(fixed_dim)[bounds[0] : bounds[1] : step]
            x = g.slice(x, axis, taken.start, len(taken), step)
            continue
        require(step != 0, "a step of 0")
        if step > 0:
            first, last = _position(g, start, dim, 0, dim), _position(g, end, dim, 0, dim)
        else:
            g.assume_at_most(1, dim)
            if isinstance(end, int) or is_signed(end):
                g.assume_at_most(end, _LARGEST_INT32 - 1)
            first, last = _position(g, start, dim, 0, dim - 1), _position(g, end, dim, -1, dim - 1)
        distance = (last - first) * (1 if step > 0 else -1)
        distance = sizes.greatest(0, distance) if is_signed(distance) else distance
        g.assume_at_most(0, distance)
        x = g.slice(x, axis, first, floor_divide(distance + abs(step) - 1, abs(step)), step)
    return x


def _position(g: Graph, index: Dim, dim: Dim, low: Dim, high: Dim) -> Dim:
    """A slice's bound as a position from `low` to `high`.

    Most bounds are assumed to need no clamping, which keeps the sizes after them plain.
    """
    if isinstance(index, int) and abs(index) >= _TO_THE_END:
        if abs(index) < 2**62:
            g.assume_at_most(dim, abs(index) - 1)
        return high if index > 0 else low
    if is_signed(index) or (isinstance(index, int) and abs(index) >= _LIMIT):
        is_negative = -sizes.greatest(-1, sizes.least(0, index))
        clamped: Dim = sizes.least(high, sizes.greatest(low, index + dim * is_negative))
        return clamped
    index = from_start(g, index, dim)
    if at_most(high, index):
        return high
    g.assume_at_most(index, high)
    return index


def from_start(g: Graph, index: Dim, dim: Dim) -> Dim:
    """A negative index counts from the end, and minus a size is taken to be one."""
    if index != 0 and at_most(index, 0):
        g.assume_at_most(index, -1)
        index = dim + index
    g.assume_at_most(0, index)
    return index


def _is_disputed(end: Size | None, step: Size | None) -> bool:
    """ONNX takes nothing on the way back to such an end, where ONNX Runtime takes everything."""
    return isinstance(step, int) and step < 0 and end in (_LARGEST_INT32, 2**63 - 1)


def _ranges(call: ShapeCall) -> dict[int, tuple[Size | None, Size | None, Size | None]]:
    """The start, end and step on each axis that a Slice cuts."""
    starts, ends = call.elements("starts", 1) or [], call.elements("ends", 2) or []
    axes = call.integers("axes", 3) or list(range(len(starts)))
    steps = call.elements("steps", 4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise call.invalid("the starts, ends, axes and steps differ in number")
    if 0 in steps:
        raise call.invalid("a step is 0")
    ends = [None if _is_disputed(end, step) else end for end, step in zip(ends, steps, strict=True)]
    cuts = zip(starts, ends, steps, strict=True)
    return dict(zip(call.distinct_axes(axes, len(call.shape(0))), cuts, strict=True))


@infers_shapes("Slice")
def _slice_shapes(call: ShapeCall) -> Fact:
    shape = call.shape(0)
    try:
        cuts = _ranges(call)
    except Undecided:
        return Fact(unknowns(len(shape)))
    return Fact(
        or_unknown([_cut(call, x, *cuts[i]) if i in cuts else x for i, x in enumerate(shape)])
    )


def _cut(
    call: ShapeCall, size: Size, start: Size | None, end: Size | None, step: Size
) -> Size | None:
    if start is None or end is None or not isinstance(step, int):
        return None
    if all(isinstance(x, int) for x in (size, start, end)):
        # Unlike Python, ONNX keeps the first element when it steps back from before the start.
        return len(range(size)[max(start, -size) : end : step])
    if step < 0:
        is_reversal = isinstance(end, int) and end <= -_TO_THE_END and isinstance(start, int)
        is_whole = is_reversal and (start == -1 or start >= _TO_THE_END)
        return sizes.ceiling(sizes.fraction(size, -step)) if is_whole else None
    call.knowledge.measured.add(size)
    first, last = _clamped(call, start, size), _clamped(call, end, size)
    if first is None or last is None:
        return None
    if first == 0 and is_nonnegative(call, end):
        call.knowledge.measured.add(last)
    return step_count(call, last - first, step)


def _clamped(call: ShapeCall, index: Size, size: Size) -> Size | None:
    if isinstance(index, int) and not 0 < abs(index) < _TO_THE_END:
        return size if index > 0 else 0
    if is_nonnegative(call, index):
        return sizes.least(index, size)
    return sizes.greatest(0, size + index) if sizes.at_most(index, -1) else None


@infers_contents("Slice")
def _slice_contents(call: ShapeCall, output: Fact) -> object:
    data = contents_of(call)
    index = [slice(None)] * data.ndim
    for axis, cut in _ranges(call).items():
        start, end, step = cut
        if not (isinstance(start, int) and isinstance(end, int) and isinstance(step, int)):
            raise Undecided
        index[axis] = slice(max(start, -data.shape[axis]), end, step)
    return data[tuple(index)]


def slices(node: FlatNode) -> dict[int, tuple[Dim, Dim, int]]:
    """The start, end and step on each axis that a Slice names."""
    starts, ends = node.sizes(1, "starts") or (), node.sizes(2, "ends") or ()
    axes = map(node.axis, node.numbers(3, "axes") or range(len(starts)))
    steps = node.numbers(4) or [1] * len(starts)
    return dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True))


@follows_rows("Slice")
def _slice_rows(site: OutputSite) -> Flow:
    node, shape = site.node, site.node.shape(0)
    try:
        ranges = slices(node)
    except NoRule:
        axes = node.numbers(3)
        if axes is None:
            raise
        return site.flow([site.all_but(0, [*map(site.node.axis, axes)])], copies=1)
    cut, prefixes = list[int](), list[int]()
    for axis, (start, end, step) in ranges.items():
        size = shape[axis]
        limit = size if isinstance(size, int) else _LARGEST_INT32
        if start != 0 or step != 1:
            cut.append(axis)
        elif end != size and (not isinstance(end, int) or end < limit):
            (prefixes if isinstance(size, int) else cut).append(axis)
    # Where the end alone varies, it is seen in the output's shape.
    from_front = all(isinstance(start, int) and start >= 0 for start, _, _ in ranges.values())
    sizes = node.inputs[2:3] if from_front else ()
    return site.flow([site.all_but(0, cut)], sizes=sizes, ordered=tuple(prefixes), copies=1)


@shards("Slice")
def _slice_cuts(site: ShardSite, cut: Cut) -> Takes:
    axes = site.axes(3)
    insist(axes and cut.axis not in axes)
    return [cut]


define("Slice", denotations=kept_axes, traits=Trait.MOVES)
