"""Measures how deep a model nests, and how large it would be with its functions inlined."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx

from shoal.model.reading import limits
from shoal.model.reading.limits import past_limit

FunctionKey = tuple[str, str, str]


def domain_of(spelling: str) -> str:
    """The default domain has two spellings, and this is the one that every tool accepts."""
    return "" if spelling == "ai.onnx" else spelling


def key_of(function: onnx.FunctionProto) -> FunctionKey:
    return domain_of(function.domain), function.name, function.overload


def callee_of(node: onnx.NodeProto) -> FunctionKey:
    return domain_of(node.domain), node.op_type, node.overload


def named_subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    graphs = {}
    for attribute in node.attribute:
        if attribute.HasField("g"):
            graphs[attribute.name] = attribute.g
        elif attribute.graphs:
            graphs |= {f"{attribute.name}[{i}]": x for i, x in enumerate(attribute.graphs)}
    return graphs


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


@dataclass
class _Extent:
    """Of the main graph or a function. Each call is listed with the depth at which it is made."""

    nodes: int = 0
    depth: int = 0
    calls: list[tuple[FunctionKey, int]] = field(default_factory=list)


def measure(model: onnx.ModelProto, name: str) -> list[list[FunctionKey]]:
    """Refuse a model that is past a limit. Returns the cycles of functions that call each other."""
    if len(model.functions) > limits.NODES:
        raise past_limit(name, f"has {len(model.functions):,} functions", limits.NODES)
    functions = {key_of(function): function for function in model.functions}
    done: dict[FunctionKey, _Extent] = {}
    cycles: list[list[FunctionKey]] = []
    too_deep = past_limit(name, "nests its function calls too deeply", limits.CALL_DEPTH)

    def inlined(nodes: Sequence[onnx.NodeProto], callers: list[FunctionKey]) -> _Extent:
        if len(callers) > limits.CALL_DEPTH:
            raise too_deep
        extent = _Extent()
        _add(nodes, 0, extent, functions, name)
        for callee, depth in extent.calls:
            if callee in callers:
                cycles.append(callers[callers.index(callee) :])
                continue
            if callee not in done:
                done[callee] = inlined(functions[callee].node, [*callers, callee])
            extent.nodes += done[callee].nodes
            extent.depth = max(extent.depth, depth + 1 + done[callee].depth)
        if extent.depth > limits.CALL_DEPTH:
            raise too_deep
        if extent.nodes > limits.NODES:
            problem = "would have too many nodes with its functions inlined"
            raise past_limit(name, problem, limits.NODES)
        return extent

    inlined(model.graph.node, [])
    for key, function in functions.items():
        if key not in done:
            done[key] = inlined(function.node, [key])
    return [list(cycle) for cycle in dict.fromkeys(map(tuple, cycles))]


def _add(
    nodes: Sequence[onnx.NodeProto],
    depth: int,
    extent: _Extent,
    functions: dict[FunctionKey, onnx.FunctionProto],
    name: str,
) -> None:
    if depth > limits.SUBGRAPH_DEPTH:
        raise past_limit(name, "nests its subgraphs too deeply", limits.SUBGRAPH_DEPTH)
    extent.depth, extent.nodes = max(extent.depth, depth), extent.nodes + len(nodes)
    if extent.nodes > limits.NODES:
        raise past_limit(name, "has too many nodes", limits.NODES)
    for node in nodes:
        if functions and callee_of(node) in functions:
            extent.calls.append((callee_of(node), depth))
        for graph in subgraphs(node):
            _add(graph.node, depth + 1, extent, functions, name)
