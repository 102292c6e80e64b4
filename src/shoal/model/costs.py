"""What a rule that counts multiply-adds may ask. It yields them as products of sizes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx

from shoal.base.sizes import Dim
from shoal.model.inference.values import Value

Factors = tuple[Dim | None, ...]
Products = Iterator[Factors]

PRODUCTS, CONVOLUTIONS, ATTENTION = "matrix products", "convolutions", "attention"
RECURRENT, TREES = "recurrent layers", "trees"


class NoCount(Exception):
    """shoal has no count for this form of the operator."""


@dataclass(frozen=True)
class Operands:
    """A node's shapes and attributes. Asking for one that is not known raises LookupError."""

    node: onnx.NodeProto
    values: Mapping[str, Value]

    def has(self, position: int) -> bool:
        return position < len(self.node.input) and bool(self.node.input[position])

    def __getitem__(self, position: int) -> Factors:
        return self._shape(self.node.input[position])

    @property
    def result(self) -> Factors:
        return self._shape(self.node.output[0])

    def attribute(self, name: str) -> onnx.AttributeProto:
        """An absent attribute reads as zero or empty."""
        return next((a for a in self.node.attribute if a.name == name), onnx.AttributeProto())

    def _shape(self, name: str) -> Factors:
        shape = self.values[name].shape
        if shape is None:
            raise LookupError(name)
        return shape
