"""What a model takes and returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_SAME_IN_NUMPY = {"bool", "float16"} | {f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)}


@dataclass(frozen=True)
class NodeArg:
    """A model's input or output, spelled as ONNX Runtime spells it."""

    name: str
    type: str
    shape: list[int | str | None]


def numpy_dtype(arg: NodeArg) -> np.dtype[Any] | None:
    """The dtype of a tensor that NumPy can hold; None for sequences, maps and narrow types."""
    element = arg.type.removeprefix("tensor(").removesuffix(")")
    if element in _NUMPY_NAMES or element in _SAME_IN_NUMPY:
        return np.dtype(_NUMPY_NAMES.get(element, element))
    return None


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says about itself, under ONNX Runtime's names."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Signature:
    """`overridable` are the weights that a feed may replace."""

    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]
    metadata: ModelMetadata

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Signature":
        """The reverse of `dataclasses.asdict`."""
        inputs, outputs, overridable = (
            [NodeArg(**arg) for arg in data[part]] for part in ("inputs", "outputs", "overridable")
        )
        return cls(inputs, outputs, overridable, ModelMetadata(**data["metadata"]))


@dataclass(frozen=True)
class Edge:
    """An input or output of type `type` that the model's core sees as a plain tensor.

    ZipMap          the tensor has a column for each of `keys`
    DictVectorizer  likewise, and keys that are not listed are ignored
    CastMap         its columns are the keys 0 to `width`, or without one the keys given, in order
    labels          the tensor holds positions in `keys`
    strings         likewise for an input, with −1 for a string that is not among them
    """

    name: str
    kind: str
    type: str
    keys: list[Any]
    width: int | None = None

    @property
    def note(self) -> str:
        return f"{self.name!r} is converted outside the plan ({self.kind})"
