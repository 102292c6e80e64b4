"""NVIDIA's real compiler and the real cuDNN accept shoal's work. Neither needs a GPU."""

import importlib
import json
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest
from backends.cuda.models import convolutional, transformer
from backends.cuda.test_kernels import elementwise, products, rows, windows
from plan.support import Case, plan_of

from shoal.backends.cuda import float16_checks
from shoal.backends.cuda.graphs import CudnnOperand, graphs_for
from shoal.backends.cuda.kernels import generate
from shoal.backends.cuda.lowering import lower
from shoal.base import gpus
from shoal.base.cache import Cache
from shoal.errors import UnsupportedError
from shoal.plan.narrowed import float_products, with_arithmetics

H100 = {
    "deviceName": "NVIDIA H100 80GB HBM3",
    "deviceVer": 900,
    "driverVer": 13000,
    "cudaDeviceId": 0,
    "pciDeviceId": 0,
    "isTccDriver": 0,
    "supportCoopLaunch": 1,
    "multiProcessorCount": 132,
    "smCountOrigin": 0,  # The whole device.
    "warpSize": 32,
    "maxCtasPerSM": 32,
    "maxThreadsPerSM": 2048,
    "maxThreadsPerBlock": 1024,
    "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "maxRegistersPerSM": 65536,
    "regsPerBlock": 65536,
    "maxSharedMemoryPerBlock": 48 << 10,
    "maxSharedMemoryPerBlockOptin": 227 << 10,
    "oversizedSharedMemoryPerBlock": 0,
    "reservedSharedMemoryPerBlock": 1 << 10,
    "l2CacheSize": 50 << 20,
    "totalGlobalMem": 80 << 30,
    "smClockRateKHz": 1_980_000,
    "memClockRateKHz": 2_619_000,
    "memoryBusWidth": 5120,
}


def lowered(model, arithmetic):
    plan = plan_of(model)
    (region,) = with_arithmetics(plan, dict.fromkeys(float_products(plan), arithmetic)).regions
    return lower(region)


def problems(arithmetic):
    models = [convolutional()[1], transformer()[1]]
    for outputs in (elementwise, rows, windows, products):
        c = Case()
        models.append(c.giving(*outputs(c)))
    for model in models:
        yield from lowered(model, arithmetic).problems


def test_nvrtc_compiles_every_kind_of_kernel_for_hopper():
    pytest.importorskip("cuda.bindings.nvrtc")
    nvrtc = importlib.import_module("shoal.backends.cuda.nvrtc")
    try:
        nvrtc.version()
    except UnsupportedError as error:
        pytest.skip(error.message)
    kinds = {type(problem.op): problem for problem in problems("float16")}
    assert len(kinds) == 11
    device = SimpleNamespace(kernel=lambda source, *_: source)
    for source in (
        *(generate(problem.op, problem.dtypes).source for problem in kinds.values()),
        float16_checks.if_not_finite(device, 0, "float32", 1, 0),
        float16_checks.if_all_masked(
            device, 0, CudnnOperand(0, 0, (1,) * 4, (1,) * 4, "float16"), 0
        ),
    ):
        assert nvrtc.compile_kernel(source, "9.0").startswith(b"\x7fELF")
    with pytest.raises(UnsupportedError, match="cannot build a kernel"):
        nvrtc.compile_kernel(source, "1.0")


@pytest.fixture
def libcudnn(monkeypatch):
    """On the real cuDNN, which plans for a GPU that is only described to it."""
    try:
        gpus._cudnn_version(H100["driverVer"])
    except UnsupportedError as error:
        pytest.skip(error.message)
    import cudnn

    card, pygraph = cudnn.create_device_properties(json.dumps(H100)), cudnn.pygraph
    monkeypatch.setattr(cudnn, "pygraph", partial(pygraph, device_property=card, sm_version=90))
    for name in ("create_handle", "set_stream", "destroy_handle"):
        monkeypatch.setattr(cudnn, name, lambda *arguments, **settings: None)
    return importlib.import_module("shoal.backends.cuda.libcudnn")


@pytest.mark.parametrize("arithmetic", ["float32", "float16"])
def test_cudnn_finds_the_graphs_valid(libcudnn, arithmetic):
    graphs = [g for problem in problems(arithmetic) for g in graphs_for(problem, {"n": 2, "s": 16})]
    assert len({graph.kind for graph in graphs}) == (3 if arithmetic == "float16" else 2)
    for graph in graphs:
        built = libcudnn.frontend_graph(graph, None)
        built.build_operation_graph()
        assert [tuple(out.dim) for out in built.get_outputs()] == [graph.out.dims]


@pytest.mark.parametrize("arithmetic", ["float32", "tf32", "float16"])
def test_cudnn_builds_and_stores_a_residual_blocks_plans(
    libcudnn, arithmetic, monkeypatch, tmp_path
):
    """Without a driver only its ready-made kernels can be built, so these need no compiling."""
    card = gpus.Gpu(0, "H100", "9.0", "", "9")
    cudnn, block = libcudnn.Cudnn(card, 0, Cache(tmp_path)), lowered(convolutional()[1], arithmetic)
    graphs = [g for p in block.problems for g in graphs_for(p, {"n": 64}) if g.kind == "conv"][:3]
    assert [node.method for node in graphs[2].nodes] == ["conv_fprop", "add", "add", "relu"]
    built = []
    for graph in graphs:
        for plan in cudnn.plans(graph, deterministic=True):
            with suppress(RuntimeError):
                built.append((plan, plan.build()[0]))
                break
    assert len(built) == len(graphs)
    monkeypatch.delattr(libcudnn.cudnn.pygraph.func, "build_plan_at_index")
    assert all(plan.build()[0] == scratch for plan, scratch in built)
