"""Surveys the nodes that decide what runs next, and how large it is: If, Loop, Scan and masks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx

from shoal.base.sizes import Dim, Shape, name_of, symbols_of
from shoal.ir.call import axis_in
from shoal.ir.graph import Node, NoKernel, require
from shoal.ir.guards import Guard
from shoal.ir.parts import symbols_in
from shoal.ir.regions import Block, Branch, Loop, Renaming, Selection, SlicedTensor
from shoal.ir.steps import Tensor
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.plan.scope import made_node
from shoal.plan.survey import Hosted, Setting, Survey

# Surveys a nested graph for good.
Divide = Callable[[Setting], Survey]

_UNPLANNED = Block((), (), (), ())
# Each condition on sizes doubles the versions of a graph.
_MOST_ASSUMED = 4
_MOST_NODES_IN_VERSIONS = 4000


class NeedsVersions(Exception):
    """The graph asks something of its inputs' sizes, so it needs a version for each answer."""

    def __init__(self, test: Guard, inputs: tuple[Tensor, ...]) -> None:
        self.test, self.inputs = test, inputs


def host(survey: Survey, node: OnnxNode, divide: Divide) -> bool:
    """Whether the node is one of these, and has been taken. Raises `NoKernel` if it cannot be."""
    match node.op:
        case "If":
            _branch(survey, node, divide)
        case "Loop":
            _loop(survey, node, divide)
        case "Scan":
            _scan(survey, node, divide)
        case "NonZero" | "Compress" if not _has_known_mask(survey, node):
            _selection(survey, node)
        case "Identity" if _is_unclaimed(survey, node.inputs[0]):
            kind = survey.guesses.types[node.inputs[0]]
            survey.hold(node, Hosted(Renaming(*_edges(node))), [kind])
        case _:
            return False
    return True


def between(setting: Setting, question: NeedsVersions, versions: Sequence[Survey]) -> Survey:
    """The graph as one If on sizes, whose branches are its two versions."""
    survey = Survey(setting)
    survey.expected = {tensor.name: tensor for tensor in question.inputs}
    node = made_node("If", setting.graph.captured, survey.outputs)
    branch = Branch((), tuple(node.outputs), (), (), question.test, _UNPLANNED, _UNPLANNED)
    survey.hold(node, Hosted(branch, versions), _joined(survey, node, versions))
    return survey


def _branch(survey: Survey, node: OnnxNode, divide: Divide) -> None:
    require(node.graphs.keys() == {"then_branch", "else_branch"}, "a branch is missing")
    graphs = node.graphs["then_branch"], node.graphs["else_branch"]
    holds = _decided(survey, survey.value(node.inputs[0]), node.label)
    if holds is not None:
        return survey.inline(node, graphs[not holds])
    require(not survey.is_constant(node.inputs[0]), "several conditions")
    bodies = [divide(_inside(survey, node, graph)) for graph in graphs]
    require(all(len(x.outputs) == len(node.outputs) for x in bodies), "unlike branches")
    branch = Branch(*_edges(node), node.inputs[0], _UNPLANNED, _UNPLANNED)
    return survey.hold(node, Hosted(branch, bodies), _joined(survey, node, bodies))


def _decided(survey: Survey, condition: Node, reason: str) -> bool | None:
    """None if only a run can tell. Raises `NeedsVersions` if the inputs' sizes can."""
    if isinstance(known := condition.scalar(), bool) and set(condition.shape) <= {1}:
        return known
    test, assumed = as_comparison(condition, reason), survey.setting.assumed
    if test is None:
        return None
    for answer, guard in ((True, test), (False, test.opposite())):
        if any(replace(each, reason=reason) == guard for each in assumed):
            survey.g.guards.setdefault((guard.left, guard.relation, guard.right), guard)
            return answer
    inputs, nodes = survey.given(), len(survey.nodes) + len(survey.waiting)
    is_affordable = len(assumed) < _MOST_ASSUMED and nodes << len(assumed) < _MOST_NODES_IN_VERSIONS
    on_entry = survey.symbols_with(survey.graph.captured).union(symbols_in(inputs))
    if (is_affordable or not assumed) and on_entry.issuperset(symbols_in(test)):
        raise NeedsVersions(test, inputs)
    return None


def as_comparison(x: Node, reason: str) -> Guard | None:
    """The condition as a comparison of sizes, if it is one."""
    if not set(x.shape) <= {1}:
        return None
    if x.op in ("reshape", "not"):
        inner = as_comparison(x.inputs[0], reason)
        return inner.opposite() if inner and x.op == "not" else inner
    sizes: list[Any] = [each.scalar() if "int" in each.dtype else None for each in x.inputs]
    if None in sizes:
        return None
    if x.op == "cast":
        return Guard(sizes[0], "!=", 0, reason)
    if x.op in ("le", "lt"):
        return Guard(sizes[0] + (x.op == "lt"), "<=", sizes[1], reason)
    return Guard(sizes[0], "==", sizes[1], reason) if x.op == "eq" else None


def _loop(survey: Survey, node: OnnxNode, divide: Divide) -> None:
    graph, (count, condition), initial = _body(node), (*node.inputs, "", "")[:2], node.inputs[2:]
    names = [value.name for value in graph.inputs]
    require(len(names) == 2 + len(initial) <= 1 + len(graph.outputs), "too few inputs or outputs")
    # ONNX Runtime gives these two the rank that the body declares.
    counter, going = ((1,) if graph.value(name).dims else () for name in names[:2])
    parameters: dict[str, Tensor | Node] = {
        names[0]: Tensor(names[0], "int64", counter),
        names[1]: survey.g.full(going, True, "bool"),
    }
    setting = replace(_inside(survey, node, graph), parameters=parameters)
    state = dict(zip(names[2:], map(survey.value, initial), strict=True))
    body, shapes, is_steady = _settled(setting, state, 1, divide)
    may_stop = not (body.is_constant(last := body.outputs[0]) and body.value(last).scalar() is True)
    # ONNX says that such a loop goes on, and ONNX Runtime stops it.
    require(condition or not may_stop, "a body's condition that the loop does not take")
    require(not may_stop or set(_tensor(body, last).shape) <= {1}, "several conditions")
    starts = not condition or survey.value(condition).scalar() is True
    turns = survey.value(count).scalar() if count else None
    stacked = tuple(map(SlicedTensor, node.outputs[len(initial) :]))
    require(len(node.outputs) == len(body.outputs) - 1, "too few outputs")
    loop = Loop(
        *_edges(node),
        count or None,
        None if starts else condition,
        Tensor(names[0], "int64", counter),
        tuple(initial),
        (),
        tuple(state),
        stacked,
        _UNPLANNED,
        may_stop,
        is_steady,
    )
    places = [*range(1, len(body.outputs)), *([0] if may_stop else [])]
    is_counted = starts and not may_stop and not (isinstance(turns, int) and turns < 0)
    _hold_loop(survey, node, Hosted(loop, [body], places), shapes, turns if is_counted else None)


def _scan(survey: Survey, node: OnnxNode, divide: Divide) -> None:
    require(node.opset > 8, f"opset {node.opset}")
    graph, carried = _body(node), len(node.inputs) - node.get("num_scan_inputs", 0)
    names, inputs = [value.name for value in graph.inputs], list(map(survey.value, node.inputs))
    require(0 <= carried < len(inputs) == len(names), "too few inputs")
    require(carried <= len(node.outputs) == len(graph.outputs), "too few outputs")
    sliced = _sweeps(node, "input", node.inputs[carried:], [x.rank for x in inputs[carried:]])
    parameters = {
        name: Tensor(name, x.dtype, (*x.shape[: each.axis], *x.shape[each.axis + 1 :]))
        for name, x, each in zip(names[carried:], inputs[carried:], sliced, strict=True)
    }
    setting = replace(_inside(survey, node, graph), parameters=parameters)
    state = dict(zip(names[:carried], inputs, strict=False))
    body, shapes, is_steady = _settled(setting, state, 0, divide)
    ranks = [len(_tensor(body, name).shape) + 1 for name in body.outputs[carried:]]
    loop = Loop(
        *_edges(node),
        None,
        None,
        Tensor("", "int64", ()),
        tuple(node.inputs[:carried]),
        sliced,
        tuple(names),
        _sweeps(node, "output", node.outputs[carried:], ranks),
        _UNPLANNED,
        False,
        is_steady,
    )
    hosted = Hosted(loop, [body], range(len(body.outputs)))
    _hold_loop(survey, node, hosted, shapes, inputs[carried].shape[sliced[0].axis])


def _sweeps(
    node: OnnxNode, side: str, names: Sequence[str], ranks: Sequence[int]
) -> tuple[SlicedTensor, ...]:
    axes, ways = (node.get(f"scan_{side}_{x}", [0] * len(names)) for x in ("axes", "directions"))
    require(len(axes) == len(ways) == len(names), "too few axes or directions")
    return tuple(map(SlicedTensor, names, map(axis_in, ranks, axes), map(bool, ways)))


def _settled(
    setting: Setting, state: dict[str, Node], first: int, divide: Divide
) -> tuple[Survey, list[Shape], bool]:
    """A loop's body, the shapes of what it carries from output `first` on, and if it is steady.

    A size that one turn changes becomes a symbol, which may in turn change others.
    """
    assert setting.outer
    shapes, varying = {name: list(x.shape) for name, x in state.items()}, set[Dim]()
    while True:
        carried = {name: Tensor(name, x.dtype, tuple(shapes[name])) for name, x in state.items()}
        body = divide(replace(setting, parameters={**setting.parameters, **carried}))
        before = len(varying)
        for old, result in zip(carried.values(), body.outputs[first:], strict=False):
            new = _tensor(body, result)
            require(
                (old.dtype, len(old.shape)) == (new.dtype, len(new.shape)), "a rank that varies"
            )
            for axis, (a, b) in enumerate(zip(old.shape, new.shape, strict=True)):
                is_guarded = not body.g.guards.keys().isdisjoint([(a, "==", b), (b, "==", a)])
                if not (a == b or is_guarded or a in varying):
                    shapes[old.name][axis] = setting.outer.guesses.new_symbol(f"{old.name}[{axis}]")
                    varying.add(shapes[old.name][axis])
        if len(varying) == before:
            is_steady = not (varying or body.foreign or body.hosted)
            if is_steady:
                _spare_copies(body, list(carried), first)
            return body, [tensor.shape for tensor in carried.values()], is_steady


def _spare_copies(body: Survey, carried: Sequence[str], first: int) -> None:
    """What a turn only hands on stays where it is, as long as the turn computes anything else."""
    outputs = list(body.outputs)
    for place, name in enumerate(carried, first):
        if body.values[outputs[place]] is body.values.get(name):
            outputs[place] = name
    if not set(outputs) <= set(carried):
        body.outputs = outputs


def _hold_loop(
    survey: Survey, node: OnnxNode, hosted: Hosted, shapes: Sequence[Shape], turns: Dim | None
) -> None:
    loop, (body,) = hosted.region, hosted.bodies
    assert isinstance(loop, Loop)
    results = [_tensor(body, body.outputs[place]) for place in hosted.places]
    dims: list[Sequence[Dim | None]] = list(shapes)
    for sweep, result in zip(loop.stacked, results[len(shapes) :], strict=False):
        dims.append((*result.shape[: sweep.axis], turns, *result.shape[sweep.axis :]))
    known = survey.symbols_with(node.reads)
    types = [
        survey.guesses.spell(result.dtype, [_outside(dim, known) for dim in shape])
        for result, shape in zip(results, dims, strict=False)
    ]
    survey.hold(node, hosted, types)


def _is_unclaimed(survey: Survey, name: str) -> bool:
    """Whether it is a hosted node's result, which is neither an output nor has another name."""
    if survey.producer.get(name) not in survey.hosted or name in survey.outputs:
        return False
    regions = (hosted.region for hosted in survey.hosted.values())
    return not any(isinstance(each, Renaming) and name in each.inputs for each in regions)


def _has_known_mask(survey: Survey, node: OnnxNode) -> bool:
    return survey.value(node.inputs[-1]).known() is not None


def _selection(survey: Survey, node: OnnxNode) -> None:
    """One mask selects the same number wherever it is used, and so gives the same symbol."""
    x, mask = survey.value(node.inputs[0]), survey.value(node.inputs[-1])
    axis = None if (given := node.get("axis")) is None else axis_in(x.rank, given)
    is_compress = node.op_type == "Compress"
    require(x.rank and (not is_compress or mask.rank == 1), "the rank of an input")
    first = node.outputs[0] if is_compress else survey.positions.setdefault(mask, node.outputs[0])
    if first != node.outputs[0]:
        survey.waiting.appendleft(made_node("Identity", [first], node.outputs))
        return
    key = mask, x.shape if axis is None else (x.shape[axis],)
    if key not in survey.counts:
        survey.counts[key] = survey.guesses.new_symbol(f"count({node.inputs[-1]})")
    count = survey.counts[key]
    shape = (count,) if axis is None else (*x.shape[:axis], count, *x.shape[axis + 1 :])
    dtype, shape = (x.dtype, shape) if is_compress else ("int64", (x.rank, count))
    selection = Selection(tuple(node.inputs), *_edges(node)[1:], node.op_type, axis)
    survey.hold(node, Hosted(selection), [survey.guesses.spell(dtype, shape)])


def _body(node: OnnxNode) -> OnnxGraph:
    require("body" in node.graphs, "the body is missing")
    return node.graphs["body"]


def _inside(survey: Survey, node: OnnxNode, graph: OnnxGraph) -> Setting:
    for name in node.reads:
        require(_element_type(survey, name), "a value that is no tensor, or of unknown type")
    return Setting(graph.pruned(), survey.setting.lowering, survey, {}, survey.setting.assumed)


def _edges(node: OnnxNode) -> tuple[tuple[str, ...], tuple[str, ...], tuple[()], tuple[str, ...]]:
    return tuple(node.reads), tuple(node.outputs), (), (node.label,)


def _element_type(survey: Survey, name: str) -> int:
    kind = survey.type_of(name)
    return kind.tensor_type.elem_type if kind else 0


def _tensor(survey: Survey, name: str) -> Tensor:
    if name in survey.guesses.types:
        return survey.guesses.tensor(name)
    x = survey.value(name)
    return Tensor(name, x.dtype, x.shape)


def _joined(survey: Survey, node: OnnxNode, bodies: Sequence[Survey]) -> list[onnx.TypeProto]:
    """For each output, all that the branches agree on."""
    types, known = [], survey.symbols_with(node.reads)
    for names in zip(*(body.outputs for body in bodies), strict=True):
        try:
            a, b = map(_tensor, bodies, names)
        except NoKernel:
            element = max(map(_element_type, bodies, names))
            types.append(onnx.helper.make_tensor_type_proto(element, None))
            continue
        pairs = zip(a.shape, b.shape, strict=False)
        shape = [_outside(x, known) if x == y else None for x, y in pairs]
        types.append(survey.guesses.spell(a.dtype, shape if len(a.shape) == len(b.shape) else None))
    return types


def _outside(dim: Dim | None, known: set[str]) -> Dim | None:
    """A block's size as it can be told outside, where a bare symbol is bound on first sight."""
    return dim if name_of(dim) or known >= symbols_of(dim) else None
