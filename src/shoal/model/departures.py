"""Where ONNX Runtime runs a node, but not as the specification says."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx


@dataclass(frozen=True)
class Departure:
    node: onnx.NodeProto
    cause: str


def departures(model: onnx.ModelProto) -> Iterator[Departure]:
    yield from ()
