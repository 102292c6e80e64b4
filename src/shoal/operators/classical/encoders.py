"""Operators that look categories up."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from shoal.ir.call import Call
from shoal.ir.graph import DTYPES, VIEWS, Graph, Node, NoKernel, require
from shoal.model import types
from shoal.model.graph.nodes import attribute
from shoal.model.graph.opsets import imports
from shoal.model.graph.typed import TypedNode
from shoal.model.graph.value_types import value_types
from shoal.model.graph.view import OnnxNode
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.reading.proto import all_nodes
from shoal.model.rows.rules import spelled
from shoal.model.strings import Words
from shoal.operators.elementwise.broadcasting import broadcast_rows
from shoal.operators.registry import ML, define, departs, infers_shapes, lowers

# Whole keys index a table if it is short, or has at most this many entries for each.
_SHORT_TABLE, _MOST_SPARSE = 4096, 16


@lowers("OneHotEncoder", domain=ML, versions=(1,))
def one_hot(g: Graph, call: Call) -> Node:
    categories = np.array(call.attribute("cats_int64s", []), np.int64)
    place = _position(g, _as_integers(g, call[0]), categories)
    if not call.attribute("zeros", 1):
        place = g.checked(g.map("lt", place, len(categories)), place)
    place = g.reshape(g.map("cast", place, dtype="int32"), (*place.shape, 1))
    is_hot = g.map("eq", place, g.const(np.arange(len(categories)), "int32"))
    return g.map("cast", is_hot, dtype="float32")


@lowers("LabelEncoder", domain=ML, versions=(2, 4))
def label_encoder(g: Graph, call: Call) -> Node:
    keys, values = _numbers(call, "keys"), _numbers(call, "values")
    defaults = {"int64": call.attribute("default_int64", -1)}
    defaults["float32"] = call.attribute("default_float", -0.0)
    call.attribute("default_string")
    default = call.attribute("default_tensor", defaults.get(values.dtype.name))
    require(default is not None and len(keys) == len(values), "the default or the values")
    x = _as_integers(g, call[0]) if call[0].dtype == "int64" else call[0]
    table = np.append(values, np.array(default, values.dtype))
    return _at(g, table, _position(g, x, keys))


def _numbers(call: Call, side: str) -> NDArray[Any]:
    for suffix, dtype in (("int64s", np.int64), ("floats", np.float32), ("tensor", None)):
        if (listed := call.attribute(f"{side}_{suffix}")) is not None:
            array = np.array(listed, dtype).ravel()
            require(array.dtype.name in DTYPES, "element type")
            return array
    raise NoKernel("strings that are computed")


def _as_integers(g: Graph, x: Node) -> Node:
    """Exporters name the missing category by what x86 makes of a NaN, so no cast may saturate."""
    if x.op in (*VIEWS, "concat") and x.dtype == "int64":
        return g.rebuild(x, [_as_integers(g, part) for part in x.inputs])
    if x.op == "cast" and x.dtype == "int64":
        x = x.inputs[0]
    whole = g.map("cast", x, dtype="int64")
    if x.dtype not in ("float32", "float64"):
        return whole
    return g.map("where", g.map("lt", g.map("abs", x), 2.0**63), whole, -(2**63))


def _position(g: Graph, x: Node, keys: NDArray[Any]) -> Node:
    """Where each element stands among the keys, or their number if it is none of them."""
    count = len(keys)
    require(x.dtype == keys.dtype.name, "element type")
    require(count and len(np.unique(keys)) == count, "no keys, or one that is repeated")
    span = int(keys.max()) - int(keys.min()) + 1 if x.dtype == "int64" else math.inf
    if span > max(_SHORT_TABLE, _MOST_SPARSE * count):
        return _searched(g, x, keys)
    inside = g.map("and", g.map("le", keys.min(), x), g.map("le", x, keys.max()))
    offset = g.map("where", inside, g.map("sub", x, keys.min()), span)
    table = np.full(int(span) + 1, count)
    table[keys - keys.min()] = np.arange(count)
    return offset if (table == np.arange(len(table))).all() else _at(g, table, offset)


def _searched(g: Graph, x: Node, keys: NDArray[Any]) -> Node:
    """A binary search without a branch. A NaN sorts last, and is found only by a NaN."""
    order = np.argsort(keys)
    levels = (len(keys) - 1).bit_length()
    order = np.pad(order, (0, 2**levels - len(keys)), "edge")
    low = g.full(x.shape, 0, "int64")
    for level in reversed(range(levels)):
        probe = g.map("add", low, 2**level)
        low = g.map("where", g.map("le", _at(g, keys[order], probe), x), probe, low)
    is_found = g.map("eq", _at(g, keys[order], low), x)
    place = g.map("where", is_found, _at(g, order, low), len(keys))
    return g.map("where", g.map("isnan", x), order[-1], place) if np.isnan(keys).any() else place


def _at(g: Graph, table: NDArray[Any], index: Node) -> Node:
    if (known := index.known()) is not None:
        return g.const(table[known])
    return g.take(g.const(table), index.shape, [index])


def _one_hot_strings(node: OnnxNode) -> Iterator[Words]:
    for name in node.inputs:
        yield Words(name, "cats_strings", "cats_int64s")


def _label_encoder_strings(node: OnnxNode) -> Iterator[Words]:
    for name in node.inputs:
        yield Words(name, "keys_strings", "keys_int64s")
        yield Words(name, "keys_tensor", "keys_tensor")
    output = node.outputs[0]
    values = [
        Words(output, "values_strings", "values_int64s"),
        Words(output, "values_tensor", "values_tensor"),
    ]
    if any(each.in_node(node.proto) for each in values):
        yield from values
        yield Words(output, "default_tensor", "default_tensor")
        yield Words(output, "default_string", "default_int64", b"_Unused")


def use_label_encoders(model: onnx.ModelProto) -> None:
    """Rewrites CategoryMappers and first-version LabelEncoders, which need strings on one side."""
    version = imports(model).get(ML, 0)
    old = ("CategoryMapper", "LabelEncoder") if version < 2 else ("CategoryMapper",)
    nodes = [node for node in all_nodes(model) if node.domain == ML and node.op_type in old]
    kinds = value_types(model) if nodes else {}
    forms = [_as_label_encoder(node, kinds) for node in nodes]
    if not nodes or None in forms or model.functions:
        return
    for node, form in zip(nodes, forms, strict=True):
        node.CopyFrom(form)  # type: ignore[arg-type]
    for opset in model.opset_import:
        if opset.domain == ML:
            opset.version = max(version, 2)


def _as_label_encoder(
    node: onnx.NodeProto, kinds: Mapping[str, onnx.TypeProto]
) -> onnx.NodeProto | None:
    words = attribute(node, "cats_strings") or attribute(node, "classes_strings", [])
    numbers = attribute(node, "cats_int64s", range(len(words)))
    elements = [kinds[name].tensor_type.elem_type for name in node.input if name in kinds]
    if not words or not len(set(words)) == len(set(numbers)) == len(words) == len(numbers):
        return None
    if elements == [onnx.TensorProto.STRING]:
        own = {"keys_strings": words, "values_int64s": numbers}
        own["default_int64"] = attribute(node, "default_int64", -1)
    elif elements == [onnx.TensorProto.INT64]:
        own = {"keys_int64s": numbers, "values_strings": words}
        own["default_string"] = attribute(node, "default_string", b"_Unused")
    else:
        return None
    return onnx.helper.make_node(
        "LabelEncoder", node.input, node.output, node.name, domain=ML, **own
    )


@infers_shapes("CategoryMapper", "LabelEncoder", domain=ML)
def _mapper_shapes(call: ShapeCall) -> Fact:
    data = call.input(0)
    if call.version == 1:
        swapped = {"tensor(string)": "tensor(int64)", "tensor(int64)": "tensor(string)"}
        return Fact(data.shape, swapped.get(data.type, ""))
    kinds = {kind: f"tensor({kind[:-1]})" for kind in ("int64s", "floats", "strings")}
    if "values_tensor" in call.attributes:
        kinds["tensor"] = types.tensor_type(call.attributes["values_tensor"].t.data_type)
    suffixes = ("int64s", "floats", "strings", "tensor")
    keys, values = (call.length(*(f"{x}_{y}" for y in suffixes)) for x in ("keys", "values"))
    if keys != values:
        call.conflict(keys, values, "there must be as many keys as values")
    return Fact(data.shape, next((kinds[k] for k in kinds if f"values_{k}" in call.attributes), ""))


@infers_shapes("OneHotEncoder", domain=ML)
def _one_hot_shapes(call: ShapeCall) -> Fact:
    return Fact((*call.shape(0), call.length("cats_strings") or call.length("cats_int64s")))


def value_for_nan(node: onnx.NodeProto) -> object:
    """What a LabelEncoder has learned for a missing number, or None."""
    own = {a.name: a for a in node.attribute} if node.op_type == "LabelEncoder" else {}
    if "keys_floats" not in own:
        return None
    lists = (a for name, a in own.items() if name.startswith("values_"))
    values = (x for a in lists for x in (*a.floats, *a.ints, *map(bytes.decode, a.strings)))
    pairs = zip(own["keys_floats"].floats, values, strict=False)
    return next((value for key, value in pairs if math.isnan(key)), None)


@departs("LabelEncoder", domain=ML)
def _nan_key_departure(node: TypedNode) -> str | None:
    return None if value_for_nan(node.proto) is None else "does not find a NaN among the keys"


define("CategoryMapper", "LabelEncoder", domain=ML, rows=broadcast_rows)
define("OneHotEncoder", domain=ML, rows=spelled("*", "*."))


define("OneHotEncoder", domain=ML, strings=_one_hot_strings)
define("LabelEncoder", domain=ML, strings=_label_encoder_strings)
