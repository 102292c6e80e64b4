"""The rules that elementwise operators share."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from shoal.base import sizes
from shoal.base.sizes import Size
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node
from shoal.model.inference.denotations import OutputAxes, contradict, input_layout
from shoal.model.inference.facts import Axis, Element, Fact, ShapeCall, Undecided, contents_of
from shoal.model.inference.shapes import broadcast, same_shape
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes
from shoal.operators.registry import ContentsRule, define


def same_name(g: Graph, call: Call) -> Node:
    """Lowers an operator to the primitive of that name."""
    return g.map(call.op_type.lower(), *call.all())


def _broadcasting_shapes(call: ShapeCall) -> Fact:
    # Before version 7 the second operand was fitted to the first, at any axis.
    if call.version < 7:
        return Fact(call.shape(0))
    return Fact(broadcast(call, [call.shape(i) for i in range(len(call.inputs))]))


def _exact(x: Element) -> Size:
    """A float may meet a symbol only if arithmetic with it does not round."""
    if not isinstance(x, float):
        return int(x) if isinstance(x, bool) else x
    if not abs(x) < 2**24 or not (x * 64).is_integer():
        raise Undecided
    return sizes.fraction(*x.as_integer_ratio())


def _each_element(function: Callable[..., Element], call: ShapeCall, output: Fact) -> object:
    def compute(*elements: Element) -> Element:
        if None in elements:
            return None
        if not all(isinstance(x, int | float) for x in elements):
            elements = tuple(map(_exact, elements))
        return function(call, *elements)

    return [compute(*elements) for elements in aligned_elements(call, output)]


def aligned_elements(call: ShapeCall, output: Fact) -> Iterator[tuple[Element, ...]]:
    """For each element of the output, those of the inputs."""
    if call.version < 7 and len(call.inputs) > 1:
        raise Undecided
    operands = (contents_of(call, i) for i in range(len(call.inputs)))
    return zip(*(np.broadcast_to(x, output.shape or ()).flat for x in operands), strict=True)


def each_element(function: Callable[..., Element]) -> ContentsRule:
    """The rule for contents, from a function of the call and of one element of each input."""
    return partial(_each_element, function)


def simply(function: Callable[..., Element]) -> ContentsRule:
    return each_element(lambda call, *elements: function(*elements))


def aligned_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    shape, operator = output.shape or (), call.proto.op_type
    chosen: list[tuple[Axis, int] | None] = [None] * len(shape)
    operands = range(1 if operator == "Expand" or call.version < 7 else len(call.inputs))
    # Among blank axes those of the largest operand win, since a bias may be shared.
    for i in sorted(operands, key=lambda i: call.input(i).shape != shape):
        fact = call.input(i)
        for j in range(-min(len(fact.axes), len(shape)), 0):
            axis, before = fact.axes[j], chosen[j]
            if operator != "Concat" and (fact.shape or ())[j] == 1 and (shape[j] != 1 or before):
                continue
            if before and before[0].is_declared and axis.is_declared:
                if contradict(before[0].denotation, axis.denotation):
                    call.fault(
                        f"{input_layout(call, before[1])}, but {input_layout(call, i)}: "
                        f"the node pairs {before[0].denotation} with {axis.denotation}",
                        "transpose one of them, or correct it with `shoal edit --denote`",
                    )
                    return ()
            elif before is None or _weight(axis) > _weight(before[0]):
                chosen[j] = axis, i
    return [entry and entry[0] for entry in chosen]


def _weight(axis: Axis) -> int:
    return axis.is_declared + bool(axis.denotation)


def broadcast_rows(site: OutputSite) -> Flow:
    if site.node.get("broadcast"):  # Before opset 7, shapes could line up anywhere.
        raise NoRule
    return site.flow(site.broadcast(name) for name in site.node.inputs if name)


def broadcast_cuts(site: ShardSite, cut: Cut) -> Takes:
    return [site.broadcast(place, cut) for place in range(len(site.node.inputs))]


def define_unary(*names: str, **rules: Any) -> None:
    """Operators whose result has the shape of their first input."""
    define(*names, shapes=same_shape, rows=broadcast_rows, sharding=broadcast_cuts, **rules)


def define_broadcasting(*names: str, **rules: Any) -> None:
    """Operators whose inputs are broadcast to each other."""
    define(*names, shapes=_broadcasting_shapes, denotations=aligned_axes, **rules)
    define(*names, rows=broadcast_rows, sharding=broadcast_cuts)
