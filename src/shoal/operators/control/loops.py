"""Loop, Scan and SequenceMap."""

from dataclasses import replace

from shoal.base import sizes
from shoal.base.sizes import Size
from shoal.model import types
from shoal.model.inference.denotations import no_axes
from shoal.model.inference.facts import Fact, Shape, ShapeCall
from shoal.model.inference.shapes import any_of
from shoal.model.rows.flow import Flow, Operand
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite
from shoal.operators.control.subgraphs import one_type, require_arity
from shoal.operators.registry import Trait, define, follows_rows, infers_shapes

# Each try walks the body again, so in nested loops the tries multiply.
_TRIES, _DEEPEST_TRIED = 3, 2
LOOPS = ("Loop", "Scan")


def _iterate(
    call: ShapeCall, first: list[Fact], state: list[Fact], last: list[Fact]
) -> tuple[list[Fact], list[Fact]]:
    """Widens the state's shapes until the body keeps them. Returns it, and the other outputs."""
    state = [Fact(fact.shape, fact.type, None, fact.axes) for fact in state]
    widened: set[Size] = set()
    tries = _TRIES if call.graphs.depth <= _DEEPEST_TRIED else 0
    while True:
        if tries == 0:
            state = [Fact(None, fact.type) for fact in state]
        # A Loop's body gives the condition first.
        outputs = call.graphs.run("body", [*first, *state, *last])[1 if first else 0 :]
        shapes = [_widen(a.shape, b.shape, widened) for a, b in zip(state, outputs, strict=False)]
        if shapes == [fact.shape for fact in state]:
            break
        state = [Fact(shape, fact.type) for shape, fact in zip(shapes, state, strict=True)]
        tries -= 1
    final = []
    for a, b in zip(state, outputs, strict=False):
        kind = one_type(call, a, b, "the body must keep the type of what it carries")
        final.append(Fact(any_of(a.shape), b.type if kind and b.type else kind, None, a.axes))
    return final, outputs[len(state) :]


def _widen(before: Shape | None, after: Shape | None, widened: set[Size]) -> Shape | None:
    if before is None or after is None or len(before) != len(after):
        return None
    pairs = zip(before, after, strict=True)
    shape = tuple(a if a == b or a in widened else sizes.unknown() for a, b in pairs)
    widened.update(set(shape) - set(before))
    return shape


def _stacked(call: ShapeCall, fact: Fact, count: Size, axis: int = 0) -> Fact:
    shape = any_of(fact.shape)
    if shape is None:
        return Fact(None, fact.type)
    [axis] = call.axes([axis], len(shape) + 1)
    return Fact((*shape[:axis], count, *shape[axis:]), fact.type)


@infers_shapes("Loop")
def _loop_shapes(call: ShapeCall) -> list[Fact]:
    state = [call.input(i) for i in range(2, len(call.inputs))]
    require_arity(call, "body", 2 + len(state), 1 + max(len(state), len(call.proto.output)))
    # The body's declarations say whether these two are scalars or vectors of one.
    declared = (types.declared_shape(value.type) for value in call.graphs.proto("body").input)
    counters = [
        Fact(None if shape is None else (1,) * len(shape.dim), kind)
        for kind, shape in zip(("tensor(int64)", "tensor(bool)"), declared, strict=False)
    ]
    final, steps = _iterate(call, counters, state, [])
    count = sizes.unknown()
    return [*final, *(_stacked(call, fact, count) for fact in steps)]


@infers_shapes("Scan")
def _scan_shapes(call: ShapeCall) -> list[Fact]:
    # Version 8 has a batch axis and sequence lengths as well, and only its types are followed.
    if call.version < 9:
        require_arity(call, "body", len(call.inputs) - 1, len(call.proto.output))
        given = [Fact(None, call.input(i).type) for i in range(1, len(call.inputs))]
        return [Fact(None, fact.type) for fact in call.graphs.run("body", given)]
    carried = len(call.inputs) - call.integer("num_scan_inputs")
    if not 0 <= carried < len(call.inputs):
        raise call.invalid(f"'num_scan_inputs' must be from 1 to {len(call.inputs)}")
    require_arity(call, "body", len(call.inputs), max(carried, len(call.proto.output)))
    count, pieces = sizes.unknown(), []
    axes = dict(enumerate(call.integers("scan_input_axes") or (), carried))
    for i in range(carried, len(call.inputs)):
        shape = call.input(i).shape
        if shape is not None:
            [axis] = call.axes([axes.get(i, 0)], len(shape))
            count = call.same(count, shape[axis], "the scanned inputs differ in length")
            shape = shape[:axis] + shape[axis + 1 :]
        pieces.append(Fact(shape, call.input(i).type))
    final, steps = _iterate(call, [], list(map(call.input, range(carried))), pieces)
    axes = dict(enumerate(call.integers("scan_output_axes") or ()))
    return [*final, *(_stacked(call, x, count, axes.get(i, 0)) for i, x in enumerate(steps))]


@infers_shapes("SequenceMap")
def _map_shapes(call: ShapeCall) -> list[Fact]:
    require_arity(call, "body", len(call.inputs), len(call.proto.output))
    facts = map(call.input, range(len(call.inputs)))
    items = [Fact(any_of(x.shape), types.inside(x.type, "seq") or x.type) for x in facts]
    return [Fact(x.shape, types.around(x.type, "seq")) for x in call.graphs.run("body", items)]


@follows_rows("Loop", "Scan")
def _loop_rows(site: OutputSite) -> Flow:
    """By induction: if one turn keeps what is known of the state, then so does any number."""
    node = site.node
    if site.output in node.graph.states:
        return site.flow([site.all_but(2, [])])
    inputs, outputs = node.body("body")
    if node.op == "Loop":
        # The number of turns must be the same for all rows.
        deciding = [Operand(name) for name in (*node.inputs[:2], outputs[0]) if name]
        inputs, outputs, carried = inputs[2:], outputs[1:], len(inputs) - 2
    elif node.version < 9:
        raise NoRule
    else:
        deciding, carried = [], len(inputs) - node.get("num_scan_inputs")
    invariants = list(zip(inputs, [*outputs[:carried], *inputs[carried:]], strict=True))
    if any(node.shape(before) != node.shape(after) for before, after in invariants):
        raise NoRule("carries a value whose shape changes")
    if site.place < carried:
        result = site.all_but(outputs[site.place], [])
    else:
        axes = dict(enumerate(node.get("scan_output_axes", ()), carried))
        new = axes.get(site.place, 0) % site.rank
        result = site.stacked(outputs[site.place], new)
    return replace(site.flow([]), operands=[result, *deciding], invariants=invariants)


define(*LOOPS, denotations=no_axes, traits=Trait.MAGNIFIES_ROUNDING)
