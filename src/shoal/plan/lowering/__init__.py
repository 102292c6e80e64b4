"""ONNX operators as primitives. Importing this package registers all of them."""

from shoal.plan.lowering import arithmetic, layers, movement
from shoal.plan.lowering.registry import lower

__all__ = ["arithmetic", "layers", "lower", "movement"]
