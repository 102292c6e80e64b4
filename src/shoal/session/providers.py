"""What ONNX Runtime's module says of the machine, for programs that ask before they choose."""

from shoal.base.settings import check_device
from shoal.errors import UnsupportedError
from shoal.runtime.devices import CPU_PROVIDER, CUDA_PROVIDER


def get_available_providers() -> list[str]:
    """The fastest first."""
    try:
        check_device("cuda")
    except UnsupportedError:
        return [CPU_PROVIDER]
    return [CUDA_PROVIDER, CPU_PROVIDER]


def get_device() -> str:
    return "GPU" if CUDA_PROVIDER in get_available_providers() else "CPU"
