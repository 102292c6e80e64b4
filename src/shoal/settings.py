"""Checks of the settings that the commands, sessions and jobs share."""

import re
from numbers import Real

from shoal.errors import InputError


def check_device(device: object) -> None:
    """Raises `UnsupportedError` for a GPU that this machine cannot use."""
    if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda(:\d{1,4})?", device):
        raise InputError(f"there is no device {device!r}", hint='give "cpu", "cuda" or "cuda:N"')
    if device != "cpu":
        from shoal.gpus import find_gpu

        find_gpu(device)


def check_tolerance(tolerance: object) -> None:
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= float(tolerance) < 1):
        raise InputError(
            f"the tolerance is {tolerance!r}",
            hint="give a relative error from 0 up to 1, such as 1e-2",
        )
