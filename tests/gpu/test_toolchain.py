"""NVIDIA's real compiler and cuDNN's real frontend accept shoal's work. Neither needs a GPU."""

import importlib

import pytest
from gpu.models import convolutional, transformer
from gpu.test_kernels import elementwise, products, rows, windows
from plan.support import Case, plan_of

from shoal.backends.cuda.graphs import graphs_for
from shoal.backends.cuda.kernels import generate
from shoal.backends.cuda.lowering import lower
from shoal.errors import UnsupportedError
from shoal.plan.arithmetics import float_products, with_arithmetics


def problems(arithmetic):
    models = [convolutional()[1], transformer()[1]]
    for outputs in (elementwise, rows, windows, products):
        c = Case()
        models.append(c.giving(*outputs(c)))
    for plan in map(plan_of, models):
        (region,) = with_arithmetics(plan, dict.fromkeys(float_products(plan), arithmetic)).regions
        yield from lower(region).problems


def test_nvrtc_compiles_every_kind_of_kernel_for_hopper():
    pytest.importorskip("cuda.bindings.nvrtc")
    nvrtc = importlib.import_module("shoal.backends.cuda.nvrtc")
    try:
        nvrtc.version()
    except UnsupportedError as error:
        pytest.skip(error.message)
    kinds = {type(problem.op): problem for problem in problems("float16")}
    assert len(kinds) == 11
    for problem in kinds.values():
        source = generate(problem.op, problem.dtypes).source
        assert nvrtc.compile_kernel(source, "9.0").startswith(b"\x7fELF")
    with pytest.raises(UnsupportedError, match="cannot build a kernel"):
        nvrtc.compile_kernel(source, "1.0")


@pytest.mark.parametrize("arithmetic", ["float32", "float16"])
def test_the_frontend_finds_the_graphs_valid(monkeypatch, arithmetic):
    cudnn = pytest.importorskip("cudnn")
    from shoal.backends.cuda.libcudnn import frontend_graph

    # The one question that validation has for a GPU.
    monkeypatch.setattr(cudnn.pygraph, "_workspace_cap", lambda *_: None, raising=False)
    graphs = [g for problem in problems(arithmetic) for g in graphs_for(problem, {"n": 2, "s": 16})]
    assert len({graph.kind for graph in graphs}) == (3 if arithmetic == "float16" else 2)
    for graph in graphs:
        built = frontend_graph(graph, cudnn.Handle(1, 0, 0))  # Validation never uses it.
        assert [tuple(out.dim) for out in built.get_outputs()] == [graph.out.dims]
