"""The protobuf messages of ONNX, of TensorFlow's and XLA's autotuning and of REEF, in four forms.

version = wire.CudnnVersion(major=9, minor=10)
assert wire.from_json(wire.CudnnVersion, wire.to_json(version)) == version
"""

import importlib
from typing import TYPE_CHECKING, Any

from shoal.wire.autotuning import (
    AlgorithmProto,
    AutotuneResult,
    AutotuneResults,
    AutotuningLog,
    AutotuningLogs,
    ComputeCapability,
    ConvolutionDescriptorProto,
    ConvolutionProto,
    CudnnVersion,
    MatmulProto,
    TensorDescriptorProto,
    TritonGemmConfigsProto,
)
from shoal.wire.forms import (
    from_binary,
    from_delimited,
    from_json,
    from_text,
    to_binary,
    to_delimited,
    to_json,
    to_text,
)
from shoal.wire.group import GroupCommMessage, GroupMessageBody

if TYPE_CHECKING:
    from onnx import OperatorSetIdProto, TensorShapeProto, TypeProto

__all__ = [
    "AlgorithmProto",
    "AutotuneResult",
    "AutotuneResults",
    "AutotuningLog",
    "AutotuningLogs",
    "ComputeCapability",
    "ConvolutionDescriptorProto",
    "ConvolutionProto",
    "CudnnVersion",
    "GroupCommMessage",
    "GroupMessageBody",
    "MatmulProto",
    "OperatorSetIdProto",
    "TensorDescriptorProto",
    "TensorShapeProto",
    "TritonGemmConfigsProto",
    "TypeProto",
    "from_binary",
    "from_delimited",
    "from_json",
    "from_text",
    "to_binary",
    "to_delimited",
    "to_json",
    "to_text",
]


def __getattr__(name: str) -> Any:
    """ONNX's classes load on first use, since importing onnx takes most of a second."""
    if name in __all__:
        return getattr(importlib.import_module("onnx"), name)
    raise AttributeError(f"module 'shoal.wire' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
