"""What a rule that counts multiply-adds may ask. It yields them as products of sizes."""

from collections.abc import Iterator, Mapping

import onnx

from shoal.base.sizes import Dim
from shoal.model.graph.view import OnnxNode
from shoal.model.inference.values import InferredValue

Factors = tuple[Dim | None, ...]
Products = Iterator[Factors]

PRODUCTS, CONVOLUTIONS, ATTENTION = "matrix products", "convolutions", "attention"
RECURRENT, TREES = "recurrent layers", "trees"


class NoCount(Exception):
    """shoal has no count for this form of the operator."""


class Operands(OnnxNode):
    """A node's shapes and attributes. Asking for one that is not known raises LookupError."""

    def __init__(self, proto: onnx.NodeProto, values: Mapping[str, InferredValue]) -> None:
        super().__init__(proto)
        self.values = values

    def __getitem__(self, position: int) -> Factors:
        return self._shape(self.inputs[position])

    @property
    def result(self) -> Factors:
        return self._shape(self.outputs[0])

    def attribute(self, name: str) -> onnx.AttributeProto:
        """An absent attribute reads as zero or empty."""
        return next((a for a in self.proto.attribute if a.name == name), onnx.AttributeProto())

    def _shape(self, name: str) -> Factors:
        shape = self.values[name].shape
        if shape is None:
            raise LookupError(name)
        return shape
