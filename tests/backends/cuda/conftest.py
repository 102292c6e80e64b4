"""`gpu` runs a test on a simulated GPU, and on a real one if there is one."""

import sys
from types import SimpleNamespace

import pytest
from backends.cuda.simulated_cudnn import Cudnn
from backends.cuda.simulated_cupy import Cupy, Kernels
from wire.programs import program

import shoal.runtime.gpu.engine
from shoal.base import gpus
from shoal.errors import UnsupportedError

THIN = ("shoal.backends.cuda.device", "shoal.backends.cuda.libcudnn", "shoal.backends.cuda.nvrtc")


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    return Kernels(tmp_path_factory.mktemp("kernels"), program("g++", "g++"))


@pytest.fixture
def simulated(kernels, monkeypatch, tmp_path):
    cupy = Cupy(kernels)
    card = gpus.Gpu(0, "Simulated", "9.0", "0000:01:00.0", "9.19.0")
    machine = SimpleNamespace(cupy=cupy, cudnn=Cudnn(cupy, []), card=card)
    compiler = SimpleNamespace(version=lambda: "g++", compile_kernel=lambda text, _: text.encode())
    real = {name: sys.modules.pop(name) for name in THIN if name in sys.modules}
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cudnn", machine.cudnn)
    monkeypatch.setattr("shoal.backends.cuda.nvrtc", compiler, raising=False)
    for module in (gpus, shoal.runtime.gpu.engine):
        monkeypatch.setattr(module, "find_gpu", lambda device: machine.card)
    monkeypatch.setattr(gpus, "is_in_use", cupy.contexts.__contains__)
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path / "cache"))
    yield machine
    for name in THIN:
        sys.modules.pop(name, None)
    sys.modules.update(real)


@pytest.fixture
def real(monkeypatch, tmp_path):
    try:
        card = gpus.find_gpu("cuda")
    except UnsupportedError as refusal:
        pytest.skip(refusal.message)
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path / "cache"))
    return SimpleNamespace(cupy=sys.modules["cupy"], card=card)


@pytest.fixture(params=["simulated", "real"])
def gpu(request):
    return request.getfixturevalue(request.param)
