"""Follows each input column through a graph, to the operators that give its values a meaning.

A column handles missing values if a NaN in it can reach nothing but operators that expect one. An
operator that is not known here is taken to expect none, so doubt rejects a row and never scores it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper

from shoal.model.proto import names_read

# An input and one of its columns.
Origin = tuple[str, int]

_MOST_COLUMNS = 1 << 16
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_FORESTS = ("TreeEnsembleClassifier", "TreeEnsembleRegressor", "TreeEnsemble")
_CLASSICAL = (*_FORESTS, "LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor")
_ENCODERS = {
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
    "LabelEncoder": ("keys_strings", "keys_int64s", "classes_strings"),
    "CategoryMapper": ("cats_strings",),
}
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_SELECTIONS = ("ArrayFeatureExtractor", "Gather", "Slice", "Split")
# These give a NaN for a NaN, and leave it in its place.
_ARITHMETIC = ("Scaler", "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Log", "Exp", "Sqrt")


@dataclass(frozen=True)
class _Value:
    """The origins of a value's columns; if not `exact`, in no particular order.

    It is `unchanged` while it holds the input's own values, which an encoder's can be matched to.
    """

    columns: tuple[frozenset[Origin], ...]
    exact: bool = False
    unchanged: bool = True

    @property
    def origins(self) -> frozenset[Origin]:
        return frozenset().union(*self.columns)


def trace(model: onnx.ModelProto) -> dict[str, Any]:
    """As JSON: a `Use` for each column of each input, and whether the model is classical."""
    tracer, infinity = _Tracer(model, of_nan=True), _Tracer(model, of_nan=False)
    for each in (tracer, infinity):
        for node in model.graph.node:
            each.follow(node)
        for output in model.graph.output:
            each.lose(output.name)
    classical = any(node.op_type in _CLASSICAL for node in model.graph.node)
    # skl2onnx also writes linear models and networks as plain arithmetic, followed by an ArgMax.
    unhandled = "misread" if classical or model.producer_name == "skl2onnx" else "spread"

    def use(origin: Origin) -> dict[str, Any]:
        known = tracer.categories[origin] if origin in tracer.encoded else []
        is_one_type = len(set(map(type, known))) == 1
        return {
            "nan": unhandled if origin in tracer.lost else "handled",
            "categories": known if is_one_type else None,
            "misreads_infinity": unhandled == "misread" and origin in infinity.lost,
        }

    inputs = {name: [use((name, i)) for i in range(n)] for name, n in tracer.widths.items()}
    return {"classical": classical, "inputs": inputs}


class _Tracer:
    """`lost` are the origins whose NaN reaches something that expects none.

    Unless `of_nan`, an infinity is followed instead, which no imputer or test for NaN replaces.
    """

    def __init__(self, model: onnx.ModelProto, *, of_nan: bool) -> None:
        self._of_nan = of_nan
        self.widths: dict[str, int] = {}
        self.lost: set[Origin] = set()
        self.encoded: set[Origin] = set()
        self.categories: defaultdict[Origin, list[Any]] = defaultdict(list)
        self._producer = model.producer_name
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._values: dict[str, _Value] = {}
        # The value that each condition tests, and the branch of a Where that a NaN in it avoids.
        self._tests: dict[str, tuple[str, int]] = {}
        for value in model.graph.input:
            if value.name not in self._constants:
                dims = value.type.tensor_type.shape.dim
                exact = len(dims) == 2 and 0 < dims[1].dim_value <= _MOST_COLUMNS
                width = self.widths[value.name] = dims[1].dim_value if exact else 1
                columns = tuple(frozenset({(value.name, i)}) for i in range(width))
                self._values[value.name] = _Value(columns, exact)

    def lose(self, name: str) -> None:
        if name in self._values:
            self.lost |= self._values[name].origins

    def follow(self, node: onnx.NodeProto) -> None:
        op, attributes = node.op_type, {a.name: a for a in node.attribute}
        if op == "Constant" and "value" in attributes and node.output:
            self._constants[node.output[0]] = attributes["value"].t
        elif op == "Not" and node.input and node.input[0] in self._tests:
            tested, branch = self._tests[node.input[0]]
            self._tests[node.output[0]] = tested, 3 - branch
        traced = [name for name in names_read(node) if name in self._values]
        if not traced:
            return
        result = self._result(node, attributes, traced) if node.input[:1] and node.output else None
        if result is None:
            for name in traced:
                self.lose(name)
        else:
            self._values.update(dict.fromkeys(node.output, result))

    def _result(
        self, node: onnx.NodeProto, attributes: dict[str, onnx.AttributeProto], traced: list[str]
    ) -> _Value | None:
        """What the node's outputs still hold of the inputs, or None if a NaN is lost in it."""
        op, values = node.op_type, [self._values[name] for name in traced]
        first, unchanged = values[0], all(value.unchanged for value in values)
        mixed = _Value((frozenset().union(*(value.origins for value in values)),), False, unchanged)
        cleared = _Value((frozenset(),) * len(first.columns), first.exact)
        is_unary = traced == [node.input[0]]

        def attribute(name: str, default: Any = None) -> Any:
            return helper.get_attribute_value(attributes[name]) if name in attributes else default

        if op == "Identity" or (op == "Cast" and attribute("to") in _FLOATS):
            return _Value(first.columns, first.exact, unchanged and op == "Identity")
        if op == "Cast" and attribute("to") == TensorProto.INT64:  # On its way to an encoder.
            self.lose(traced[0])
            return first
        if op in _ARITHMETIC:
            # A single column may be broadcast to any number.
            in_place = len(values) == 1 and (op == "Scaler" or len(first.columns) > 1)
            return _Value(
                first.columns if in_place else mixed.columns, in_place and first.exact, False
            )
        if op == "Concat":
            exact = attribute("axis") in (1, -1) and len(values) == len(node.input)
            if exact and all(value.exact for value in values):
                return _Value(tuple(c for value in values for c in value.columns), True, unchanged)
            return mixed
        if op in _SELECTIONS and is_unary:
            by_column = op == "ArrayFeatureExtractor" or (
                op == "Gather" and attribute("axis") in (1, -1)
            )
            return (by_column and self._selected(first, node)) or mixed
        if op in _RESHAPES and is_unary:
            return mixed
        if op == "Where" and len(node.input) == 3:
            tested, branch = self._tests.get(node.input[0], ("", 0))
            at_risk = [name for at, name in enumerate(node.input) if (at, name) != (branch, tested)]
            held = [self._values[name].origins for name in at_risk if name in self._values]
            if node.input[0] not in traced or not held[0]:
                return _Value((frozenset().union(*held),), False, unchanged)
        if op == "IsNaN":
            if self._of_nan:
                self._tests[node.output[0]] = traced[0], 2
            return cleared
        if op == "Imputer" and "imputed_value_floats" in attributes:
            replaces_nan = self._of_nan and math.isnan(attribute("replaced_value_float", 0.0))
            return cleared if replaces_nan else _Value(first.columns, first.exact, False)
        if op in _ENCODERS:
            known = [key for name in _ENCODERS[op] for key in attribute(name, [])]
            self._note_encoder(first, known, is_test=op == "LabelEncoder" and len(known) == 1)
            return cleared if any(map(math.isnan, attribute("keys_floats", []))) else None
        if op in ("Shape", "Size") or (op in _FORESTS and self._routes_missing(attributes)):
            return _Value((frozenset(),))
        return None

    def _selected(self, value: _Value, node: onnx.NodeProto) -> _Value | None:
        indices = self._constants.get(node.input[-1])
        if not value.exact or indices is None or indices.data_location == TensorProto.EXTERNAL:
            return None
        places, width = numpy_helper.to_array(indices), len(value.columns)
        if places.dtype.kind != "i" or not ((places >= -width) & (places < width)).all():
            return None
        columns = tuple(value.columns[place] for place in places.reshape(-1).tolist())
        is_matrix = places.ndim == 1 or node.op_type == "ArrayFeatureExtractor"
        return _Value(columns, is_matrix, value.unchanged)

    def _note_encoder(self, value: _Value, known: list[Any], *, is_test: bool) -> None:
        """An encoder of one key is how an imputer of text tests for its marker."""
        if value.unchanged and len(value.origins) == 1:
            (origin,) = value.origins
            self.categories[origin] += [
                key.decode(errors="replace") if isinstance(key, bytes) else key for key in known
            ]
            self.encoded |= set() if is_test else {origin}

    def _routes_missing(self, attributes: dict[str, onnx.AttributeProto]) -> bool:
        """Flags that are all 0 are real from a booster, but filler from scikit-learn's trees."""
        flags = attributes.get("nodes_missing_value_tracks_true")
        if flags is None:
            return False
        modes = set(attributes["nodes_modes"].strings) if "nodes_modes" in attributes else set()
        is_booster = self._producer == "OnnxMLTools" or modes & {b"BRANCH_LT", b"BRANCH_GT"}
        return bool(is_booster or any(flags.ints))
