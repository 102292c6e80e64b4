"""Which NVIDIA GPUs there are, and whether shoal can use one.

The driver is asked directly, so that a machine without it gets its answer at once, and without
the `cuda` extra.
"""

import ctypes
import importlib
import os
from dataclasses import dataclass
from functools import cache

from shoal.base.plurals import counted
from shoal.errors import UnsupportedError

OLDEST_CUDNN = (9, 8, 0)

_DRIVER, _CUDNN = "libcuda.so.1", "libcudnn.so.9"
_NO_DEVICE = 100
_CAPABILITY_ATTRIBUTES = (75, 76)
_EXTRA = {
    "cupy": "CuPy",
    "cuda.bindings.nvrtc": "cuda-bindings",
    "cuda.pathfinder": "cuda-pathfinder",
    "cudnn": "nvidia-cudnn-frontend",
}
_INSTALL = "run `pip install '.[cuda]'` in shoal's folder"


@dataclass(frozen=True)
class Gpu:
    number: int
    name: str
    capability: str
    pci_bus_id: str
    cudnn_version: str

    @property
    def kind(self) -> tuple[str, str, str]:
        """What a tuning's result depends on. Equal cards in other slots may share it."""
        return self.name, self.capability, self.cudnn_version


def device_count() -> int:
    """How many GPUs this process may use: 0 without a working driver."""
    try:
        return _count(_driver())
    except UnsupportedError:
        return 0


def is_in_use(number: int) -> bool:
    """Whether this process has a context on that GPU."""
    driver, flags = _driver(), ctypes.c_uint()
    handle, is_active = _ask(driver, "cuDeviceGet", number), ctypes.c_int()
    state = ctypes.byref(flags), ctypes.byref(is_active)
    _check(driver, driver.cuDevicePrimaryCtxGetState(handle, *state))
    return bool(is_active.value)


@cache
def find_gpu(device: str) -> Gpu:
    """The GPU that "cuda" or "cuda:N" names. Raises `UnsupportedError` if it cannot be used."""
    try:
        return _find(int(device.partition(":")[2] or 0))
    except UnsupportedError as error:
        raise UnsupportedError(
            f"cannot use device {device!r}: {error.message}",
            hint=f"{error.hint}, or leave out the device to run on the CPU",
        ) from None


def _find(number: int) -> Gpu:
    driver = _driver()
    if number >= (count := _count(driver)):
        raise UnsupportedError(
            f"CUDA sees {counted(count, 'GPU')}, numbered from 0",
            hint=f"give a number below {count}",
        )
    handle, name, bus = ctypes.c_int(), *(ctypes.create_string_buffer(256) for _ in range(2))
    _check(driver, driver.cuDeviceGet(ctypes.byref(handle), number))
    _check(driver, driver.cuDeviceGetName(name, len(name), handle))
    _check(driver, driver.cuDeviceGetPCIBusId(bus, len(bus), handle))
    capability = (_ask(driver, "cuDeviceGetAttribute", x, handle) for x in _CAPABILITY_ATTRIBUTES)
    return Gpu(
        number,
        name.value.decode(errors="replace"),
        ".".join(map(str, capability)),
        bus.value.decode(),
        _cudnn_version(_ask(driver, "cuDriverGetVersion")),
    )


def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        raise UnsupportedError(
            f"there is no CUDA driver ({_DRIVER} was not found)",
            hint=f"on Linux with an NVIDIA GPU, install its driver and {_INSTALL}",
        ) from None
    status = driver.cuInit(0)
    if status == _NO_DEVICE:
        raise UnsupportedError(
            "the CUDA driver sees no GPU",
            hint="check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
        )
    _check(driver, status)
    return driver


def _count(driver: ctypes.CDLL) -> int:
    return _ask(driver, "cuDeviceGetCount")


def _ask(driver: ctypes.CDLL, function: str, *arguments: object) -> int:
    answer = ctypes.c_int()
    _check(driver, getattr(driver, function)(ctypes.byref(answer), *arguments))
    return answer.value


def _check(driver: ctypes.CDLL, status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        raise UnsupportedError(
            f"the CUDA driver reports {name.value.decode() if name.value else f'error {status}'}",
            hint="check that `nvidia-smi` works, and that this process was not forked from one "
            "that uses CUDA",
        )


def _load_libraries() -> None:
    for module, package in _EXTRA.items():
        try:
            importlib.import_module(module)
        except (ImportError, OSError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise UnsupportedError(
                f"CUDA needs {package}, which cannot be imported: {reason}", _INSTALL
            ) from None
    load = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib
    try:
        # The frontend does not look for the runtime where pip puts it, and prefers CUDA 12's.
        if runtime := load("cudart").abs_path:
            os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", runtime)
        load("cublasLt")  # Without it cuDNN ends the process.
    except (RuntimeError, OSError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UnsupportedError(f"CUDA needs its runtime and cuBLAS: {reason}", _INSTALL) from None


def _cudnn_version(driver_version: int) -> str:
    _load_libraries()
    wanted = f"cuDNN {OLDEST_CUDNN[0]}.{OLDEST_CUDNN[1]} or a later {OLDEST_CUDNN[0]}.x"
    remedy = f"{_INSTALL}, and take any other cuDNN off LD_LIBRARY_PATH"
    try:
        # The frontend has loaded it if it could. If not, asking the frontend ends the process.
        library = ctypes.CDLL(_CUDNN)
    except OSError:
        raise UnsupportedError(f"CUDA needs {wanted}, and there is none", remedy) from None
    library.cudnnGetVersion.restype = library.cudnnGetCudartVersion.restype = ctypes.c_size_t
    number = library.cudnnGetVersion()
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    version = (major, *divmod(rest, 100))
    spelled = ".".join(map(str, version))
    if version < OLDEST_CUDNN or major != OLDEST_CUDNN[0]:
        raise UnsupportedError(f"CUDA needs {wanted}, but this is cuDNN {spelled}", remedy)
    if (needed := library.cudnnGetCudartVersion() // 1000) > driver_version // 1000:
        raise UnsupportedError(
            f"cuDNN {spelled} is built for CUDA {needed}, "
            f"but the driver supports only CUDA {driver_version // 1000}",
            hint="upgrade NVIDIA's driver",
        )
    return spelled
