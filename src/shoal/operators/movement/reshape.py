"""Operators that give the same elements, in the same order, another shape."""

from fractions import Fraction

from shoal.base import sizes
from shoal.base.sizes import Dim, Size, divide, floor_divide, fraction, greatest, product
from shoal.ir.call import Call, axis_in
from shoal.ir.graph import Graph, Node, require, static
from shoal.model.inference.denotations import OutputAxes
from shoal.model.inference.dimensions import bounded_product, floor_quotient, shape_text
from shoal.model.inference.facts import Axis, Fact, Shape, ShapeCall, Undecided
from shoal.model.inference.shapes import or_unknown
from shoal.model.rows.flow import Flow, Operand
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist, reshaped
from shoal.operators.movement.identity import same_contents
from shoal.operators.registry import (
    Trait,
    define,
    follows_rows,
    infers_denotations,
    infers_shapes,
    lowers,
    shards,
)

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


@lowers("Reshape")
def reshape(g: Graph, call: Call) -> Node:
    x, dims = call[0], call.sizes(1) or []
    if not call.attribute("allowzero"):
        dims = [x.shape[axis] if dim == 0 else dim for axis, dim in enumerate(dims)]
        for axis, dim in enumerate(dims):
            # A size that came out as 0 would stand for the input's, unless that is 0 with it.
            if dim != -1 and (axis >= x.rank or fraction(x.shape[axis], dim) is None):
                g.assume_at_most(1, dim)
    if -1 in dims:
        axis = dims.index(-1)
        others = product(dims[:axis] + dims[axis + 1 :])
        g.assume_at_most(1, others)
        # Where it is not a whole number for all sizes, the reshape has a guard that it is.
        rest = divide(product(x.shape), others)
        dims[axis] = floor_divide(product(x.shape), greatest(1, others)) if rest is None else rest
    return g.reshape(x, as_shape(g, dims))


@lowers("Flatten")
def flatten(g: Graph, call: Call) -> Node:
    x, axis = call[0], call.attribute("axis", 1)
    return g.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@lowers("Squeeze")
def squeeze(g: Graph, call: Call) -> Node:
    x = call[0]
    axes = call.axes(1, x.rank) or [i for i, dim in enumerate(static(x.shape)) if dim == 1]
    for axis in axes:
        g.assume_equal(x.shape[axis], 1)
    return g.reshape(x, tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes))


@lowers("Unsqueeze")
def unsqueeze(g: Graph, call: Call) -> Node:
    dims, given = list(call[0].shape), static(call.sizes(1, "axes") or [])
    axes = {axis_in(len(dims) + len(given), axis) for axis in given}
    require(len(axes) == len(given), "an axis is repeated")
    for axis in sorted(axes):
        dims.insert(axis, 1)
    return g.reshape(call[0], tuple(dims))


def as_shape(g: Graph, dims: list[Dim]) -> tuple[Dim, ...]:
    for dim in dims:
        g.assume_at_most(0, dim)
    return tuple(dims)


def flatten_from(g: Graph, x: Node, axis: int) -> Node:
    return g.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))


@infers_shapes("Reshape")
def _reshape_shapes(call: ShapeCall) -> Fact:
    before, written = call.input(0).shape, or_unknown(call.elements("shape", 1))
    if written.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in written):
        raise call.invalid(f"{shape_text(written)} is no shape: only one size may be -1")
    after = list(written)
    for i, size in enumerate(written):
        if size == 0 and not call.integer("allowzero"):
            if before is not None and i >= len(before):
                raise call.invalid(f"the shape copies axis {i}, which {call.named(0)} lacks")
            after[i] = sizes.unknown() if before is None else before[i]
    given = bounded_product(size for size in after if size != -1)
    rest = None if before is None else _remainder(call, bounded_product(before), given, written)
    return Fact(or_unknown([rest if size == -1 else size for size in after]))


def _remainder(call: ShapeCall, count: Size, given: Size, target: Shape) -> Size | None:
    """The size that a -1 in the target stands for, once the two counts have been compared."""
    ratio = sizes.fraction(count, given)
    if count == 0 or given == 0:
        misfits = -1 not in target and sizes.differ(count, given)
    elif -1 in target:
        misfits = isinstance(ratio, Fraction)
    else:
        misfits = isinstance(ratio, int | Fraction) and ratio != 1
    if misfits:
        verb = "is no multiple of" if -1 in target else "differs from"
        call.conflict(
            count,
            given,
            f"{call.named(0)} cannot be reshaped to {shape_text(target)}, "
            f"as its number of elements {verb} the shape's",
        )
    elif ratio is not None and -1 not in target:
        needed = Fraction(1, sizes.terms_of(ratio)[0][1] or 1)
        if needed.denominator == 1 and (name := sizes.name_of(ratio * needed)):
            call.fault(
                f"{call.named(0)} is reshaped to {shape_text(target)}, which works only "
                f"where {name!r} is {needed}",
                "export the model with that axis dynamic, or fix its size with `shoal edit --dim`",
                is_warning=True,
            )
    return None if misfits or given == 0 or -1 not in target else floor_quotient(count, given)


def _squeezed(call: ShapeCall) -> list[int]:
    shape, axes = call.shape(0), call.integers("axes", 1)
    if axes:
        return call.axes(axes, len(shape))
    if not all(isinstance(size, int) for size in shape):
        raise Undecided
    return [i for i, size in enumerate(shape) if size == 1]


@infers_shapes("Squeeze")
def _squeeze_shapes(call: ShapeCall) -> Fact:
    shape, axes = call.shape(0), _squeezed(call)
    for axis in axes:
        if sizes.differ(shape[axis], 1):
            call.conflict(shape[axis], 1, f"axis {axis} of {call.named(0)} cannot be squeezed")
    return Fact(tuple(size for i, size in enumerate(shape) if i not in axes))


def _inserted(call: ShapeCall) -> list[int]:
    written = call.integers("axes", 1) or []
    return sorted(call.distinct_axes(written, len(call.shape(0)) + len(written)))


@infers_shapes("Unsqueeze")
def _unsqueeze_shapes(call: ShapeCall) -> Fact:
    shape = list(call.shape(0))
    for axis in _inserted(call):
        shape.insert(axis, 1)
    return Fact(tuple(shape))


@infers_denotations("Reshape", "Flatten")
def _reshape_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    """From either end, an axis is kept until the first that is split or merged."""
    before, after = call.shape(0), output.shape or ()
    axes: list[Axis | None] = [None] * len(after)
    olds, news = list(range(len(before))), list(range(len(after)))
    for end in (0, -1):
        while olds and news:
            if before[olds[end]] == after[news[end]]:
                axes[news.pop(end)] = call.input(0).axes[olds.pop(end)]
            elif before[olds[end]] == 1:
                olds.pop(end)
            elif after[news[end]] == 1:
                news.pop(end)
            else:
                break
    return axes


@infers_denotations("Squeeze")
def _squeeze_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    gone = _squeezed(call)
    return [axis for i, axis in enumerate(call.input(0).axes) if i not in gone]


@infers_denotations("Unsqueeze")
def _unsqueeze_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    axes: list[Axis | None] = list(call.input(0).axes)
    for i in _inserted(call):
        axes.insert(i, None)
    return axes


@follows_rows(*_RESHAPES)
def _reshape_rows(site: OutputSite) -> Flow:
    node = site.node
    before, after = node.shape(0), node.shape(site.output)
    is_fixed = all(isinstance(size, int) for size in before)
    if node.op == "Squeeze" and not node.numbers(1, "axes") and not is_fixed:
        raise NoRule("names no axes, so it drops any axis that happens to have size 1")
    own, new = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (before, after))
    if [before[axis] for axis in own] == [after[axis] for axis in new]:
        operand = site.operand(0, dict(zip(own, new, strict=True)))
    else:
        operand = Operand(node.inputs[0], before, [(tuple(own), tuple(new))])
    return site.flow([operand], sizes=node.inputs[1:] if node.op == "Reshape" else (), copies=1)


@shards(*_RESHAPES)
def _reshape_cuts(site: ShardSite, cut: Cut) -> Takes:
    # Without axes, it would also squeeze a member's single head.
    insist(site.node.op_type != "Squeeze" or site.axes(1))
    before = reshaped(cut, site.result, site.shape(0))
    insist(before)
    return [before]


define(*_RESHAPES, contents=same_contents, traits=Trait.MOVES)
