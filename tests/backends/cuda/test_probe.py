"""What a user is told about a GPU that cannot be used. NVIDIA's libraries are stand-ins in C."""

import ctypes
import os
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import pytest
from wire.programs import program

import shoal
from shoal.backends.cuda import device_count
from shoal.base import gpus
from shoal.errors import UnsupportedError

LIBRARY = r"""
#include <stdio.h>
int status, count, driver; size_t cudnn, cudart;
int cuInit(unsigned flags) { return status; }
int cuGetErrorName(int e, const char **name) { *name = "CUDA_ERROR_SYSTEM_NOT_READY"; return 0; }
int cuDeviceGetCount(int *n) { *n = count; return 0; }
int cuDriverGetVersion(int *v) { *v = driver; return 0; }
int cuDeviceGet(int *d, int i) { *d = i; return 0; }
int cuDeviceGetName(char *s, int n, int d) { snprintf(s, n, "Card %d", d); return 0; }
int cuDeviceGetPCIBusId(char *s, int n, int d) { snprintf(s, n, "0000:0%d:00.0", d); return 0; }
int cuDeviceGetAttribute(int *v, int a, int d) { *v = a == 75 ? 8 : a == 76 ? 6 : -1; return 0; }
int cuDevicePrimaryCtxGetState(int d, unsigned *flags, int *active) { *active = d; return 0; }
size_t cudnnGetVersion(void) { return cudnn; }
size_t cudnnGetCudartVersion(void) { return cudart; }
"""
WORKING = {"status": 0, "count": 2, "driver": 13000, "cudnn": 91901, "cudart": 13000}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("nvidia") / "stand-in.so"
    command = [program("gcc", "gcc"), "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=LIBRARY, text=True, check=True)
    return str(path)


@pytest.fixture
def machine(library, monkeypatch):
    def set_up(missing="", **changes):
        for name, value in (WORKING | changes).items():
            kind = ctypes.c_size_t if name.startswith("cud") else ctypes.c_int
            kind.in_dll(ctypes.CDLL(library), name).value = value
        for name in ("_DRIVER", "_CUDNN"):
            monkeypatch.setattr(gpus, name, "libabsent.so" if name == missing else library)
        for name in ("cupy", "cuda.bindings.nvrtc", "cudnn"):
            monkeypatch.setitem(sys.modules, name, None if name == missing else ModuleType(name))

        def load(name):
            if name == missing:
                raise RuntimeError(f"Failure finding lib{name}.so")
            return SimpleNamespace(abs_path=f"lib{name}.so.13")

        finder = SimpleNamespace(load_nvidia_dynamic_lib=load)
        monkeypatch.setitem(sys.modules, "cuda.pathfinder", finder)
        monkeypatch.setattr(os, "environ", {})

    gpus.find_gpu.cache_clear()
    yield set_up
    gpus.find_gpu.cache_clear()


def test_a_gpu_is_described(machine):
    machine()
    assert gpus.find_gpu("cuda:1") == gpus.Gpu(1, "Card 1", "8.6", "0000:01:00.0", "9.19.1")
    assert device_count() == 2
    assert [gpus.is_in_use(number) for number in (0, 1)] == [False, True]
    assert os.environ["CUDNN_FRONTEND_CUDART_LIB_NAME"] == "libcudart.so.13"


@pytest.mark.parametrize(
    ("state", "cause", "remedy"),
    [
        ({"missing": "_DRIVER"}, "no CUDA driver", "install its driver"),
        ({"status": 100}, "sees no GPU", "CUDA_VISIBLE_DEVICES"),
        ({"status": 802}, "CUDA_ERROR_SYSTEM_NOT_READY", "nvidia-smi"),
        ({"count": 1}, "sees 1 GPU,", "a number below 1"),
        ({"missing": "cupy"}, "needs CuPy", ".[cuda]"),
        ({"missing": "cudnn"}, "needs nvidia-cudnn-frontend", ".[cuda]"),
        ({"missing": "cudart"}, "libcudart", ".[cuda]"),
        ({"missing": "cublasLt"}, "libcublasLt", ".[cuda]"),
        ({"missing": "_CUDNN"}, "there is none", ".[cuda]"),
        ({"cudnn": 8907}, "this is cuDNN 8.9.7", ".[cuda]"),
        ({"cudnn": 90100}, "this is cuDNN 9.1.0", ".[cuda]"),
        ({"cudnn": 100000}, "this is cuDNN 10.0.0", ".[cuda]"),
        ({"driver": 12080}, "supports only CUDA 12", "upgrade"),
    ],
    ids=str,
)
def test_a_refusal_comes_before_the_model_is_read(machine, state, cause, remedy):
    machine(**state)
    with pytest.raises(UnsupportedError) as refusal:
        shoal.InferenceSession("absent.onnx", device="cuda:1")
    assert "CUDA" in refusal.value.message
    assert cause in refusal.value.message
    assert remedy in refusal.value.hint


@pytest.mark.parametrize(
    ("state", "providers", "device"),
    [
        ({}, ["CUDAExecutionProvider", "CPUExecutionProvider"], "GPU"),
        ({"missing": "_DRIVER"}, ["CPUExecutionProvider"], "CPU"),
        ({"missing": "cupy"}, ["CPUExecutionProvider"], "CPU"),
    ],
    ids=str,
)
def test_a_program_that_asks_first_hears_of_a_usable_gpu(machine, state, providers, device):
    machine(**state)
    assert (shoal.get_available_providers(), shoal.get_device()) == (providers, device)


@pytest.mark.parametrize("state", [{"missing": "_DRIVER"}, {"status": 100}], ids=str)
def test_no_driver_counts_as_no_gpu(machine, state):
    machine(**state)
    assert device_count() == 0
