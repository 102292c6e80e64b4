"""The type, shape and denotations of every value in a model."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
import onnx_shape_inference as library

from shoal.model.faults import Fault
from shoal.model.opsets import normalise

Size = int | str | None


@dataclass(frozen=True)
class Value:
    """A size that is a str is an input's symbol, or an expression over those."""

    type: str
    shape: tuple[Size, ...] | None
    denotations: tuple[str, ...]
    contents: tuple[Size, ...] | None


@dataclass(frozen=True)
class Analysis:
    values: Mapping[str, Value]
    faults: list[Fault]


def analyse(model: onnx.ModelProto) -> Analysis:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    normalise(copy)
    del copy.graph.value_info[:]
    for output in copy.graph.output:
        output.ClearField("type")
    converted = ir.from_proto(copy)
    with suppress(ValueError):
        library.infer_symbolic_shapes(converted, warn_on_missing=False)
    graph = converted.graph
    found = [*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)]
    return Analysis({value.name: _value(value) for value in found if value.name}, [])


def _value(value: ir.Value) -> Value:
    shape = None if value.shape is None else tuple(map(_size, value.shape))
    data = json.loads(value.metadata_props.get(library.SYM_DATA_KEY, "null"))
    constant = ir.convenience.get_const_tensor(value)
    if constant is not None and constant.size <= 64 and constant.dtype.is_integer():
        data = constant.numpy().ravel().tolist()
    element = "" if value.dtype is None else f"tensor({value.dtype.name.lower()})"
    contents = None if data is None else tuple(map(_size, data))
    return Value(element, shape, ("",) * len(shape or ()), contents)


def _size(dim: Any) -> Size:
    return dim if isinstance(dim, int) else None if re.search(r"_d\d|None", str(dim)) else str(dim)
