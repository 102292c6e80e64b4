"""The settings that the commands, sessions and jobs share, and their checks."""

import gc
import os
import re
import sys
from numbers import Real

from shoal.errors import InputError, UnsupportedError

ENVIRONMENT = {
    # NumPy's BLAS is never used, yet would start a spinning thread on each core.
    "OPENBLAS_NUM_THREADS": "1",
    # Arrow's own allocators hold on to tens of megabytes that they have freed.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


def configure_process() -> None:
    """Only for a process that runs nothing but shoal, and before it imports NumPy or Arrow."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # Importing makes many objects and no garbage, so the default looks for it far too often.
    gc.set_threshold(50_000)


def check_platform() -> None:
    if sys.platform == "win32":
        raise UnsupportedError(
            "Windows is unsupported", hint="run shoal on Linux, such as under WSL 2"
        )


def check_device(device: object) -> None:
    """Raises `UnsupportedError` for a GPU that this machine cannot use."""
    if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda(:\d{1,4})?", device):
        raise InputError(f"there is no device {device!r}", hint='give "cpu", "cuda" or "cuda:N"')
    if device != "cpu":
        from shoal.base.gpus import find_gpu

        find_gpu(device)


def check_tolerance(tolerance: object) -> None:
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < 1):
        raise InputError(
            f"the tolerance is {tolerance!r}",
            hint="give a relative error from 0 up to 1, such as 1e-2",
        )
