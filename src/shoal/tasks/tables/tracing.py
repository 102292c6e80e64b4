"""Follows each input column through a graph, to the operators that give its values a meaning.

A column handles missing values if a NaN in it can reach nothing but operators that expect one. An
operator that is not known here is taken to expect none, so doubt rejects a row and never scores it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Literal

import onnx
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from shoal.model.graph.nodes import attribute, fed_inputs
from shoal.model.reading.proto import names_read
from shoal.model.trees import OPERATORS as _FORESTS
from shoal.model.trees.codes import codes_of, ranks_of
from shoal.tasks.feeder import EMPTY_CATEGORIES, NULL_CATEGORIES

# An input and one of its columns.
Origin = tuple[str, int]

_MOST_COLUMNS = 1 << 16
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_INTEGERS = (TensorProto.INT64, TensorProto.INT32)
# What skl2onnx makes of a NaN among integers.
_INTEGER_NAN = -(2**63)
_CLASSICAL = (*_FORESTS, "LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor")
_ENCODERS = {
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
    "LabelEncoder": ("keys_strings", "keys_int64s", "keys_floats", "classes_strings"),
    "CategoryMapper": ("cats_strings",),
}
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_SELECTIONS = ("ArrayFeatureExtractor", "Gather", "Slice", "Split")
_FORMS: dict[int, Literal["vector", "open"]] = {0: "open", 1: "vector", 2: "open"}
_MOVES = ("Identity", "Cast", "Concat", *_RESHAPES, *_SELECTIONS)
# These give a NaN for a NaN, and leave it in its place.
_ARITHMETIC = ("Scaler", "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Log", "Exp", "Sqrt")


@dataclass(frozen=True)
class _Value:
    """The origins of a value's columns; if not `exact`, in no particular order.

    Those that are not `changed` are still the input's own values, which a category's can be matched
    to. A value of one origin may have the `form` of a vector, or of a whole input of open width.
    """

    columns: tuple[frozenset[Origin], ...]
    exact: bool = False
    changed: frozenset[Origin] = frozenset()
    form: Literal["vector", "open"] | None = None

    def own(self, place: int) -> Origin | None:
        """The input's column that this column of the value simply is."""
        if self.form == "open":
            return min(self.origins)[0], place
        origins = self.columns[place] if self.exact and place < len(self.columns) else ()
        return min(origins) if len(origins) == 1 and self.changed.isdisjoint(origins) else None

    @property
    def origins(self) -> frozenset[Origin]:
        return frozenset().union(*self.columns)


def trace(model: onnx.ModelProto) -> dict[str, Any]:
    """As JSON: a `Use` for each column of each input, and what the model's forests take."""
    tracer, infinity = _Tracer(model, of_nan=True), _Tracer(model, of_nan=False)
    for each in (tracer, infinity):
        for node in model.graph.node:
            each.follow(node)
        for output in model.graph.output:
            each.lose(output.name)
            each.measure(output.name)
    classical = any(node.op_type in _CLASSICAL for node in model.graph.node)
    # skl2onnx also writes linear models and networks as plain arithmetic, followed by an ArgMax.
    unhandled = "misread" if classical or model.producer_name == "skl2onnx" else "spread"

    def use(origin: Origin) -> dict[str, Any]:
        # Like an infinity, a category passes an imputer.
        known, blank = infinity.categories_of(origin)
        return {
            "nan": unhandled if origin in tracer.lost else "handled",
            "categories": known or None,
            "misreads_infinity": unhandled == "misread" and origin in infinity.lost,
            "blank": blank,
            "null": infinity.null_of(origin),
        }

    return {
        "classical": classical,
        "inputs": {name: [use((name, i)) for i in range(n)] for name, n in tracer.widths.items()},
        "exact": tracer.exact,
        "codes": [[*origin, sorted(codes)] for origin, codes in infinity.codes.items()],
        "ranks": [[*origin, top] for origin, top in infinity.ranks.items()],
        "features": infinity.features,
    }


class _Tracer:
    """`lost` are the origins whose NaN reaches something that expects none.

    Unless `of_nan`, an infinity is followed instead, which no imputer or test for NaN replaces.
    That tracer also notes the keys of encoders and the `codes` and `ranks` of forests. An origin
    is measured if anything takes it as more than one category among others.
    """

    def __init__(self, model: onnx.ModelProto, *, of_nan: bool) -> None:
        self._of_nan = of_nan
        self.widths: dict[str, int] = {}
        self.lost: set[Origin] = set()
        self.exact: list[str] = []
        self.codes: defaultdict[Origin, set[int]] = defaultdict(set)
        self.ranks: dict[Origin, int] = {}
        self.features: list[Origin | None] = []
        self._measured: set[Origin] = set()
        self._encoded: set[Origin] = set()
        self._keys: defaultdict[Origin, list[Any]] = defaultdict(list)
        # For each origin that is a category, the keys that bear on what an empty cell is fed as.
        self._blanks: defaultdict[Origin, set[Any]] = defaultdict(set)
        self._elements: dict[str, int] = {}
        self._producer = model.producer_name
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._values: dict[str, _Value] = {}
        # The value that each condition tests, and the branch of a Where that a NaN in it avoids.
        self._tests: dict[str, tuple[str, int]] = {}
        # The text that each condition compares with an imputer's marker.
        self._marker_tests: dict[str, str] = {}
        for value in fed_inputs(model.graph):
            dims = value.type.tensor_type.shape.dim
            exact = len(dims) == 2 and 0 < dims[1].dim_value <= _MOST_COLUMNS
            width = self.widths[value.name] = dims[1].dim_value if exact else 1
            columns = tuple(frozenset({(value.name, i)}) for i in range(width))
            form = _FORMS.get(len(dims)) if not exact else None
            self._values[value.name] = _Value(columns, exact, form=form)
            self._elements[value.name] = value.type.tensor_type.elem_type
            if exact:
                self.exact.append(value.name)

    def lose(self, name: str) -> None:
        if name in self._values:
            self.lost |= self._values[name].origins

    def measure(self, name: str) -> None:
        if name in self._values and not self._of_nan:
            self._measured |= self._values[name].origins

    def categories_of(self, origin: Origin) -> tuple[list[Any], str | int | None]:
        """The categories that encoders know, and the one for an empty cell: the one that they
        learned for a missing value, or else one that they do not know.
        """
        if origin not in self._blanks:
            return [], None
        element, blanks = self._elements[origin[0]], self._blanks[origin]
        is_text = element == TensorProto.STRING
        known = [key for key in self._keys[origin] if isinstance(key, str) == is_text]
        known = known if origin in self._encoded else []
        if is_text:
            return known, next((each for each in EMPTY_CATEGORIES if each in blanks), "")
        known = list(filter(math.isfinite, known))
        if origin in self._measured or element not in (*_FLOATS, *_INTEGERS):
            return known, None
        if element == TensorProto.INT64 and _INTEGER_NAN in blanks:
            return known, _INTEGER_NAN
        return known, max(set(range(-len(blanks) - 1, 0)) - blanks)

    def null_of(self, origin: Origin) -> str | None:
        """What an encoder calls a null, if it has learned that beside the empty text."""
        blanks = self._blanks.get(origin, ())
        return next((each for each in NULL_CATEGORIES if each in blanks and "" in blanks), None)

    def follow(self, node: onnx.NodeProto) -> None:
        op, attributes = node.op_type, {a.name: a for a in node.attribute}
        if op == "Constant" and "value" in attributes and node.output:
            self._constants[node.output[0]] = attributes["value"].t
        elif op == "Not" and node.input and node.input[0] in self._tests:
            tested, branch = self._tests[node.input[0]]
            self._tests[node.output[0]] = tested, 3 - branch
        elif op == "Cast" and node.input and node.input[0] in self._marker_tests:
            self._marker_tests[node.output[0]] = self._marker_tests[node.input[0]]
        traced = [name for name in names_read(node) if name in self._values]
        if not traced:
            return
        result = self._result(node, attributes, traced) if node.input[:1] and node.output else None
        if op not in (*_MOVES, *_ENCODERS, *_FORESTS, "Shape", "Size") or (
            op in _MOVES and not result
        ):
            for name in traced:
                self.measure(name)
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
        first, changed = values[0], frozenset().union(*(value.changed for value in values))
        mixed = _Value((frozenset().union(*(value.origins for value in values)),), False, changed)
        cleared = _Value((frozenset(),) * len(first.columns), first.exact)
        is_unary = traced == [node.input[0]]

        if op == "Identity" or (op == "Cast" and attribute(node, "to") in _FLOATS):
            return first
        if op == "Cast" and attribute(node, "to") in _INTEGERS:  # On its way to an encoder.
            self.lose(traced[0])
            return first
        if op in _ARITHMETIC:
            # A single column may be broadcast to any number.
            others = [self._constants.get(name) for name in node.input if name not in traced]
            is_single = all(each and list(each.dims) in ([], [1], [1, 1]) for each in others)
            in_place = len(values) == 1 and (is_single or len(first.columns) > 1)
            return _Value(
                first.columns if in_place else mixed.columns,
                in_place and first.exact,
                mixed.origins,
            )
        if op == "Concat":
            exact = attribute(node, "axis") in (1, -1) and len(values) == len(node.input)
            if exact and all(value.exact for value in values):
                return _Value(tuple(c for value in values for c in value.columns), True, changed)
            return mixed
        if op in _SELECTIONS and is_unary:
            by_column = op == "ArrayFeatureExtractor" or (
                op == "Gather" and attribute(node, "axis") in (1, -1)
            )
            return (by_column and self._selected(first, node)) or mixed
        if op in _RESHAPES and is_unary:
            return self._reshaped(first, node) or mixed
        if op == "Where" and traced == node.input[2:] == [self._marker_tests.get(node.input[0])]:
            return first
        if op == "Where" and len(node.input) == 3:
            tested, branch = self._tests.get(node.input[0], ("", 0))
            at_risk = [name for at, name in enumerate(node.input) if (at, name) != (branch, tested)]
            held = [self._values[name].origins for name in at_risk if name in self._values]
            if node.input[0] not in traced or not held[0]:
                return _Value((frozenset().union(*held),), False, changed)
        if op == "IsNaN":
            if self._of_nan:
                self._tests[node.output[0]] = traced[0], 2
            return cleared
        if op == "Imputer" and "imputed_value_floats" in attributes:
            if math.isnan(attribute(node, "replaced_value_float", 0.0)):
                return cleared if self._of_nan else first
            return _Value(first.columns, first.exact, first.origins)
        if op in _ENCODERS:
            known = [key for name in _ENCODERS[op] for key in attribute(node, name, [])]
            # An encoder of one key is how an imputer of text tests for its marker.
            if is_test := op == "LabelEncoder" and len(known) == 1:
                self._marker_tests[node.output[0]] = traced[0]
            self._note_encoder(first, known, is_test=is_test)
            return cleared if any(map(math.isnan, attribute(node, "keys_floats", []))) else None
        if op in _FORESTS and not self._of_nan:
            self._note_forest(first, node)
        if op in ("Shape", "Size") or (op in _FORESTS and self._routes_missing(attributes)):
            return _Value((frozenset(),))
        return None

    def _integers(self, name: str) -> NDArray[Any] | None:
        tensor = self._constants.get(name)
        if tensor is None or tensor.data_location == TensorProto.EXTERNAL:
            return None
        return numpy_helper.to_array(tensor) if tensor.data_type in _INTEGERS else None

    def _reshaped(self, value: _Value, node: onnx.NodeProto) -> _Value | None:
        """If it is a matrix of the same columns."""
        given, width = self._integers(node.input[-1]), len(value.columns)
        numbers = attribute(node, "axes") if given is None else given.tolist()
        keeps_columns = {
            "Reshape": numbers in ([-1, width], [0, width], [0, -1]),
            "Flatten": attribute(node, "axis", 1) == 1,
            "Unsqueeze": value.form == "vector" and numbers in ([1], [-1]),
        }
        if keeps_columns.get(node.op_type) and (value.exact or value.form == "vector"):
            return replace(value, exact=True, form=None)
        return None

    def _selected(self, value: _Value, node: onnx.NodeProto) -> _Value | None:
        places, width = self._integers(node.input[-1]), len(value.columns)
        if not value.exact or places is None or not ((places >= -width) & (places < width)).all():
            return None
        columns = tuple(value.columns[place] for place in places.reshape(-1).tolist())
        is_matrix = places.ndim == 1 or node.op_type == "ArrayFeatureExtractor"
        return _Value(
            columns, is_matrix, value.changed, None if places.ndim or is_matrix else "vector"
        )

    def _note_encoder(self, value: _Value, known: list[Any], *, is_test: bool) -> None:
        if self._of_nan:
            return
        keys = [key.decode(errors="replace") if isinstance(key, bytes) else key for key in known]
        blanks = {k for k in keys if (k in EMPTY_CATEGORIES if isinstance(k, str) else k < 0)}
        # scikit-learn sorts the words that it has learned, and puts a missing value after them.
        words = keys[:-1] if keys[-1:] == ["nan"] else keys
        if self._producer == "skl2onnx" and "None" in words[:-1] and words == sorted(words):
            blanks.remove("None")
        self._measured |= value.changed & value.origins
        for origin in value.origins - value.changed:
            self._blanks[origin] |= blanks
        if len(value.origins) == 1 and not value.changed & value.origins:
            self._keys[min(value.origins)] += keys
            self._encoded |= set() if is_test else value.origins

    def _note_forest(self, value: _Value, node: onnx.NodeProto) -> None:
        owners = list(map(value.own, range(len(value.columns)))) if value.exact else []
        self.features = self.features or owners
        codes = codes_of(node)
        for feature, own in codes.by_feature.items() if codes else ():
            if feature >= 0 and (origin := value.own(feature)):
                self.codes[origin] |= own
        # Unlike a booster, scikit-learn takes a categorical column by its values.
        for feature, top in ranks_of(node).items() if self._producer == "OnnxMLTools" else ():
            if feature >= 0 and (origin := value.own(feature)):
                self.ranks[origin] = top
        for feature, origins in enumerate(value.columns):
            if codes and owners and owners[feature] and feature not in codes.particular:
                self._blanks.setdefault(min(origins), set())
            else:
                self._measured |= origins

    def _routes_missing(self, attributes: dict[str, onnx.AttributeProto]) -> bool:
        """Flags that are all 0 are real from a booster, but filler from scikit-learn's trees."""
        flags = attributes.get("nodes_missing_value_tracks_true")
        if flags is None:
            return False
        modes = set(attributes["nodes_modes"].strings) if "nodes_modes" in attributes else set()
        is_booster = self._producer == "OnnxMLTools" or modes & {b"BRANCH_LT", b"BRANCH_GT"}
        return bool(is_booster or any(flags.ints))
