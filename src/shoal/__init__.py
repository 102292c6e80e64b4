"""Run ONNX models over your data, on kernels compiled and tuned for your machine."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from shoal.errors import ShoalError

if TYPE_CHECKING:
    from shoal.job.api import run
    from shoal.model.signature import NodeArg
    from shoal.pipeline.api import Pipeline, load
    from shoal.pipeline.predictor import Predictor
    from shoal.runtime.loading.seed import set_seed
    from shoal.session.binding import IOBinding
    from shoal.session.inference import InferenceSession
    from shoal.session.patching import patch, unpatch
    from shoal.session.providers import get_available_providers, get_device

# ONNX Runtime reads this once, when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "IOBinding",
    "InferenceSession",
    "NodeArg",
    "Pipeline",
    "Predictor",
    "ShoalError",
    "get_available_providers",
    "get_device",
    "load",
    "patch",
    "run",
    "set_seed",
    "unpatch",
]

_HOMES = {
    "IOBinding": "shoal.session.binding",
    "InferenceSession": "shoal.session.inference",
    "NodeArg": "shoal.model.signature",
    "Pipeline": "shoal.pipeline.api",
    "Predictor": "shoal.pipeline.predictor",
    "get_available_providers": "shoal.session.providers",
    "get_device": "shoal.session.providers",
    "load": "shoal.pipeline.api",
    "patch": "shoal.session.patching",
    "run": "shoal.job.api",
    "set_seed": "shoal.runtime.loading.seed",
    "unpatch": "shoal.session.patching",
}

# ONNX Runtime's own, so that `import shoal as ort` is the only change that a program needs.
_FROM_ORT = (
    *("SessionOptions", "RunOptions", "GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"),
    *("OrtValue", "set_default_logger_severity", "disable_telemetry_events"),
    *("OrtDevice", "SparseTensor", "LoraAdapter", "get_all_providers", "capi"),
)


def __getattr__(name: str) -> Any:
    """Everything loads on first use, so that importing shoal costs nothing."""
    if name in __all__:
        importlib.import_module("shoal.base.settings").check_platform()
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in ("backend", "group", "wire"):
        return importlib.import_module(f"shoal.{name}")
    if name in _FROM_ORT:
        return getattr(importlib.import_module("onnxruntime"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("shoal")
    raise AttributeError(f"module 'shoal' has no attribute {name!r}")
