"""ONNX operators as primitives. Importing this package registers all of them."""

from shoal.plan.lowering import (
    arithmetic,
    classical,
    layers,
    microsoft,
    movement,
    quantised,
    resampling,
    windows,
)
from shoal.plan.lowering.registry import lower

__all__ = [
    "arithmetic",
    "classical",
    "layers",
    "lower",
    "microsoft",
    "movement",
    "quantised",
    "resampling",
    "windows",
]
