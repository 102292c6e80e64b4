"""Where ONNX Runtime accepts a node, but does not run it as the specification says.

Each rule goes by operator, version, attributes and types. shoal runs these nodes on its own
kernels or on ONNX's reference evaluator, and `shoal check` warns of them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

import onnx

from shoal import operators
from shoal.model.graph.typed import TypedNode
from shoal.model.graph.value_types import value_types
from shoal.model.reading.proto import all_nodes


@dataclass(frozen=True)
class Departure:
    node: onnx.NodeProto
    cause: str


def departures(model: onnx.ModelProto) -> Iterator[Departure]:
    """Those in subgraphs and functions too."""
    types = cache(partial(value_types, model))
    for node in all_nodes(model):
        if cause := departure_of(node, types):
            yield Departure(node, cause)


def departure_of(
    node: onnx.NodeProto, types: Callable[[], Mapping[str, onnx.TypeProto]]
) -> str | None:
    rule, cause = operators.of(node).departure, None
    with suppress(TypeError, ValueError, IndexError):  # A malformed node is a fault instead.
        cause = rule(TypedNode(node, types)) if rule else None
    return cause and f"ONNX Runtime {cause}"
