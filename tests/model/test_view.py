import gc
import weakref

import numpy as np
import pytest
from encoders import on_ort
from model.building import parse

from shoal.errors import ModelError
from shoal.model.graph.view import OnnxGraph

NESTED = """(float[n] x, bool c) => (y) <float[1] w = {2}, float[1] unread = {3}> {
    y = If(c) <
        then_branch = a () => (t) { t = If(c) <
            then_branch = b () => (u) { u = Mul(late, w) },
            else_branch = d () => (v) { v = Identity(x) }> },
        else_branch = e () => (f) { f = Neg(w) }>
    idle = Shape(x)
    late = Relu(x)
}"""


def made(nodes):
    return [node.outputs[0] for node in nodes]


def test_a_node_comes_after_what_its_graphs_capture():
    graph = OnnxGraph(parse(NESTED))
    assert made(graph.nodes) == ["late", "y", "idle"]
    assert made(graph.all_nodes()) == ["late", "y", "t", "u", "v", "f", "idle"]
    branches = graph.value("y").node.graphs
    assert branches["then_branch"].captured == ["c", "late", "w", "x"]
    assert branches["else_branch"].value("w") is graph.value("w")
    assert [graph.value(name).varies for name in ("y", "idle", "w")] == [True, False, False]


def test_pruning_leaves_the_whole_as_it_was():
    graph = OnnxGraph(parse(NESTED))
    assert graph.readers["x"] == [0, 1, 2]
    pruned = graph.pruned()
    assert pruned.producer == {"late": 0, "y": 1}
    assert pruned.readers["x"] == [0, 1]
    assert len(graph.nodes) == 3


def test_a_part_has_the_weights_and_functions_that_it_needs():
    model = parse(
        "(float[n] x) => (y) <float[1] v = {5}, float[1] w = {2}> "
        "{ a = Add(x, v) y = own.F(a, w) }",
        '"" : 18, "own" : 1',
        '<domain: "own", opset_import: ["" : 18]> F (p, q) => (r) { r = Mul(p, q) }',
    )
    graph = OnnxGraph(model)
    first, second = (node.proto for node in graph.nodes)
    assert not graph.cut([first], {"x": graph.types["x"]}, ["a"]).functions
    part = graph.cut([second], {"a": graph.types["x"]}, ["y"])
    assert [tensor.name for tensor in part.graph.initializer] == ["w"]
    assert on_ort(part, {"a": np.float32([1, 3])})[0].tolist() == [2, 6]


def test_a_cycle_is_refused_only_where_it_is_needed():
    nodes = "a = Add(x, b) b = Neg(a) c = Relu(b) d = Neg(d) e = Abs(x)"
    graph = OnnxGraph(parse(f"(float[1] x) => (e) {{ {nodes} }}"))
    assert list(map(made, graph.cycles)) == [["a", "b"], ["d"]]
    assert made(graph.pruned().nodes) == ["e"]
    with pytest.raises(ModelError, match="Neg b depends on itself"):
        OnnxGraph(parse(f"(float[1] x) => (c) {{ {nodes} }}")).pruned()


def test_a_long_chain_in_reverse_needs_no_recursion():
    nodes = " ".join(f"x{i + 1} = Neg(x{i})" for i in reversed(range(3000)))
    graph = OnnxGraph(parse(f"(float[1] x0) => (x3000) {{ {nodes} }}"))
    assert made(graph.nodes) == [f"x{i + 1}" for i in range(3000)]


def test_a_view_is_freed_without_the_collector():
    """Otherwise it would keep a large model's weights in memory."""
    gc.disable()
    try:
        graph = OnnxGraph(parse(NESTED))
        references = [weakref.ref(each) for each in (graph, *graph.all_nodes())]
        del graph
        assert not any(reference() for reference in references)
    finally:
        gc.enable()
