"""How an operator says where its attributes list strings, so that numbers can stand for them."""

from typing import NamedTuple

import onnx
from onnx import AttributeProto, TensorProto


class Words(NamedTuple):
    """An `attribute` with strings that a `value` may hold, and the one that would hold numbers.

    A node without the attribute has the `default` for it, if there is one.
    """

    value: str
    attribute: str
    coded: str
    default: bytes | None = None

    def in_node(self, node: onnx.NodeProto) -> AttributeProto | None:
        """None unless it holds strings."""
        found = next((a for a in node.attribute if a.name == self.attribute), None)
        if found is None and self.default is not None:
            return onnx.helper.make_attribute(self.attribute, self.default)
        return found if found is not None and strings_in(found) else None


def strings_in(attribute: AttributeProto) -> list[bytes]:
    if attribute.t.data_type == TensorProto.STRING:
        return list(attribute.t.string_data)
    return [attribute.s] if attribute.type == AttributeProto.STRING else list(attribute.strings)
