"""Where ONNX Runtime accepts a node, but does not run it as the specification says.

Each rule goes by operator, version, attributes and types. shoal runs these nodes on its own
kernels or on ONNX's reference evaluator, and `shoal check` warns of them.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

import onnx
from onnx import TensorProto

from shoal.model import trees
from shoal.model.graph.opsets import domain_of
from shoal.model.graph.value_types import value_types
from shoal.model.graph.wiring import Site
from shoal.model.reading.proto import all_nodes
from shoal.model.trees.quirks import quirk_of

ONLY_ROUNDING = ("DFT", "STFT", "LogSoftmax", "SoftmaxCrossEntropyLoss")
_SAME = (b"SAME_UPPER", b"SAME_LOWER")


@dataclass(frozen=True)
class Departure:
    node: onnx.NodeProto
    cause: str


@dataclass
class _Use(Site):
    """A node. Types are inferred only if a rule asks, and known only in the main graph."""

    types: Callable[[], Mapping[str, onnx.TypeProto]]

    def tensor(self, position: int) -> onnx.TypeProto.Tensor:
        name = self.proto.input[position] if self.has(position) else ""
        return self.types().get(name, onnx.TypeProto()).tensor_type


def _dilated_average(use: _Use) -> bool:
    """ONNX's own example counts the taps that `ceil_mode` adds, if the window is dilated."""
    is_padded = use.get("auto_pad") in _SAME or (
        use.get("ceil_mode") and use.get("count_include_pad")
    )
    return bool(is_padded and any(step != 1 for step in use.get("dilations") or ()))


def _dilated_and_same(use: _Use) -> bool:
    return use.get("auto_pad") in _SAME and any(step != 1 for step in use.get("dilations") or ())


def _causal_with_past(use: _Use) -> bool:
    return bool(use.get("is_causal")) and use.has(4)


def _several_zero_points(use: _Use) -> bool:
    return use.has(3) and any(dim.dim_value != 1 for dim in use.tensor(3).shape.dim)


_PACKED_INTEGERS = (TensorProto.INT4, TensorProto.UINT4, TensorProto.INT2, TensorProto.UINT2)
_RULES: list[tuple[tuple[str, ...], Callable[[_Use], object], str]] = [
    (
        ("Attention",),
        _causal_with_past,
        "aligns the causal mask differently when there are past keys",
    ),
    (
        ("Attention",),
        lambda use: use.has(3) and use.has(6),
        "refuses a mask that is shorter than the padded keys",
    ),
    (
        ("LSTM", "GRU"),
        lambda use: use.tensor(0).elem_type == TensorProto.DOUBLE,
        "refuses doubles",
    ),
    (("MaxPool",), _dilated_and_same, "pads a dilated window too little"),
    (("AveragePool",), _dilated_average, "pads a dilated window wrongly"),
    (
        ("Cast",),
        lambda use: use.get("to") in _PACKED_INTEGERS,
        "rounds and overflows to 4 or 2 bits otherwise than ONNX does",
    ),
    (("ConvInteger",), _several_zero_points, "refuses a zero point for each channel"),
    (
        ("DFT", "STFT"),
        lambda use: True,
        "loses digits, most at lengths that are no power of two",
    ),
    (
        ("LogSoftmax",),
        lambda use: use.tensor(0).elem_type == TensorProto.DOUBLE,
        "rounds a log-probability that is near 0 to 0",
    ),
    (("SoftmaxCrossEntropyLoss",), lambda use: True, "rounds a small loss to 0"),
    (
        ("MaxUnpool",),
        lambda use: len(use.get("kernel_shape") or ()) > 3,
        "refuses more than three spatial axes",
    ),
    (
        ("Resize",),
        lambda use: use.get("coordinate_transformation_mode") == b"tf_crop_and_resize",
        "does not crop an axis that keeps its size",
    ),
    (
        ("ReduceMax", "ReduceMin"),
        lambda use: use.tensor(0).elem_type == TensorProto.BOOL,
        "refuses to reduce an empty set of booleans",
    ),
]


def value_for_nan(node: onnx.NodeProto) -> object:
    """What a LabelEncoder has learned for a missing number, or None."""
    own = {a.name: a for a in node.attribute} if node.op_type == "LabelEncoder" else {}
    if "keys_floats" not in own:
        return None
    lists = (a for name, a in own.items() if name.startswith("values_"))
    values = (x for a in lists for x in (*a.floats, *a.ints, *map(bytes.decode, a.strings)))
    pairs = zip(own["keys_floats"].floats, values, strict=False)
    return next((value for key, value in pairs if math.isnan(key)), None)


def departures(model: onnx.ModelProto) -> Iterator[Departure]:
    """Those in subgraphs and functions too."""
    types = cache(partial(value_types, model))
    for node in all_nodes(model):
        if cause := departure_of(node, types):
            yield Departure(node, cause)


def departure_of(
    node: onnx.NodeProto, types: Callable[[], Mapping[str, onnx.TypeProto]]
) -> str | None:
    cause = None
    with suppress(TypeError, ValueError, IndexError):  # A malformed node is a fault instead.
        if node.domain == "ai.onnx.ml" and node.op_type in trees.OPERATORS:
            cause = quirk_of(node)
        elif node.domain == "ai.onnx.ml" and value_for_nan(node) is not None:
            cause = "does not find a NaN among the keys"
        elif not domain_of(node.domain):
            use = _Use(node, [], types)
            rules = (rule for rule in _RULES if node.op_type in rule[0])
            cause = next((cause for _, applies, cause in rules if applies(use)), None)
    return cause and f"ONNX Runtime {cause}"
