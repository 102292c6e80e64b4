"""Which device a model runs on, and the engine for that device."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from shoal.base.settings import check_device
from shoal.errors import UnsupportedError
from shoal.runtime.engine import Engine

T = TypeVar("T")

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
# ONNX Runtime always lists it, and it runs no operator.
IDLE_PROVIDER = "AzureExecutionProvider"


def load_engine(model: Any, *, device: str, **settings: Any) -> Engine:
    """`settings` are those of `Engine`."""
    check_device(device)
    if device == "cpu":
        return Engine(model, **settings)
    from shoal.runtime.gpu.engine import GpuEngine

    return GpuEngine(model, device=device, **settings)


def devices_of(providers: Any, provider_options: Any) -> list[str]:
    """Those to try, in order. As in ONNX Runtime, the CPU takes all that comes after it."""
    entries = [providers] if isinstance(providers, str) else providers or [CPU_PROVIDER]
    given = iter(provider_options or ())
    devices, missing = [], []
    for entry in entries:
        options = next(given, None)
        name, options = (entry, options) if isinstance(entry, str) else entry
        if name == CUDA_PROVIDER:
            devices.append(f"cuda:{(options or {}).get('device_id', 0)}")
        elif name == CPU_PROVIDER:
            devices.append("cpu")
        elif name != IDLE_PROVIDER:
            missing.append(name)
    if missing and not devices:
        raise UnsupportedError(
            f"cannot use {', '.join(missing)}: shoal has only {CPU_PROVIDER} and {CUDA_PROVIDER}",
            hint=f"leave out `providers`, or add {CPU_PROVIDER!r} to them",
        )
    if missing:
        warnings.warn(f"shoal has no {', '.join(missing)}, and will do without", stacklevel=4)
    return devices[: devices.index("cpu") + 1] if "cpu" in devices else devices or ["cpu"]


def on_first_usable(devices: list[str], load: Callable[[str], T]) -> T:
    """Leaves `devices` starting with the one that is in use."""
    while len(devices) > 1:
        try:
            return load(devices[0])
        except UnsupportedError as refusal:
            del devices[0]
            message = f"{CUDA_PROVIDER} is not usable, so shoal falls back: {refusal.message}"
            warnings.warn(message, stacklevel=4)
    return load(devices[0])
