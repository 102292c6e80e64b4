"""Operators that look categories up."""

import math

import onnx

from shoal.model import types
from shoal.model.graph.typed import TypedNode
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.rows.rules import spelled
from shoal.operators.elementwise.broadcasting import broadcast_rows
from shoal.operators.registry import ML, define, departs, infers_shapes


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
