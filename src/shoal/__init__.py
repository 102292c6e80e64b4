"""Run ONNX models over your data, on kernels compiled and tuned for your machine."""

import os

from shoal.errors import ShoalError

# ONNX Runtime reads this once, when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["ShoalError"]
