"""`infer` of the Open Inference Protocol, with Triton's binary tensor extension."""

import asyncio
import json
import math
import re
import struct
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from shoal.model.signature import NodeArg, numpy_dtype
from shoal.serve.exchange import Emit, Invocation, Refused, Reply
from shoal.serve.models.cards import datatype_of
from shoal.serve.models.served import ServedModel
from shoal.serve.models.tensors import run_tensors
from shoal.serve.protocols.parsing import (
    TokenId,
    check_json,
    check_values,
    not_implemented,
    parameters,
    read_object,
)
from shoal.tables.source import brief, listed
from shoal.tasks.feeder import Tensors

HEADER_LENGTH = "inference-header-content-length"

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_LENGTH = struct.Struct("<I")
_TYPES: dict[str, set[type]] = {"f": {float, int}, "i": {int}, "u": {int}, "b": {bool}, "O": {str}}
# More than this is read or spelled on a thread.
_LONG_BYTES = 64 << 10
_MOST_AXES = 32


class InputTensor(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    shape: list[TokenId]
    datatype: str
    parameters: dict[str, Any] | None = None
    data: Any = None


class WantedOutput(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    parameters: dict[str, Any] | None = None


class InferenceRequest(msgspec.Struct):
    inputs: list[InputTensor]
    outputs: list[WantedOutput] = []
    id: str | None = None
    parameters: dict[str, Any] = {}


async def infer(model: ServedModel, call: Invocation, emit: Emit) -> Reply:
    if not model.is_one_pass:
        raise Refused(400, f"{model.name!r} has no single pass; serve its graph with --task raw")
    is_long = len(call.body) > _LONG_BYTES
    asked, feed = await asyncio.to_thread(_read, model, call) if is_long else _read(model, call)
    is_binary = _wanted(model, asked)
    tensors = await run_tensors(model, feed, tuple(is_binary), len(call.body))
    if (size := sum(tensor.nbytes for tensor in tensors)) > model.limits.reply:
        raise Refused(413, "the answer is too large; send fewer rows at a time")
    if size > _LONG_BYTES:
        return await asyncio.to_thread(_reply, model.name, asked.id, is_binary, tensors)
    return _reply(model.name, asked.id, is_binary, tensors)


def _read(model: ServedModel, call: Invocation) -> tuple[InferenceRequest, Tensors]:
    body, length = call.body, call.headers.get(HEADER_LENGTH, str(len(call.body)))
    if not (length.isdecimal() and len(length) < 19 and int(length) <= len(body)):
        raise Refused(400, "Inference-Header-Content-Length is not a length within the body")
    head, rest = body[: int(length)], memoryview(body)[int(length) :]
    check_json(head)
    asked = parameters(read_object(head, allow_nan=True), InferenceRequest, {})
    _check_parameters(asked.parameters, "binary_data_output", "priority", "timeout")
    if asked.id and _SURROGATE.search(asked.id):
        raise Refused(400, "the id is not valid Unicode")
    inputs, feed = {arg.name: arg for arg in model.engine.signature.inputs}, {}
    if sorted(each.name for each in asked.inputs) != sorted(inputs):
        raise Refused(400, f"the model's inputs are {listed(list(inputs), 20)}; give each once")
    for given in asked.inputs:
        _check_parameters(given.parameters, "binary_data_size")
        dtype, size = (
            _dtype(given, inputs[given.name]),
            (given.parameters or {}).get("binary_data_size"),
        )
        if size is None:
            flat = _from_json(given, dtype)
        elif type(size) is int and 0 <= size <= len(rest) and given.data is None:
            flat, rest = _from_binary(given, dtype, rest[:size]), rest[size:]
        else:
            raise _wrong(given, "has a binary_data_size that does not fit the body")
        if len(given.shape) > _MOST_AXES or len(flat) != math.prod(given.shape):
            raise _wrong(given, f"has {len(flat):,} values, and the shape {brief(given.shape)}")
        if not len(flat):  # Its other axes cost the client nothing.
            check_values(math.prod(filter(None, given.shape)))
        feed[given.name] = flat.reshape(given.shape)
    if rest:
        raise Refused(400, f"the body has {len(rest):,} bytes that belong to no input")
    return asked, feed


def _check_parameters(given: Mapping[str, Any] | None, *known: str) -> None:
    for name, value in (given or {}).items():
        if name not in known and value and (name, value) != ("content_type", "np"):
            raise not_implemented(name)


def _dtype(given: InputTensor, arg: NodeArg) -> np.dtype[Any]:
    if (dtype := numpy_dtype(arg)) is None:
        raise _wrong(given, f"is {arg.type}, which this protocol cannot carry; use predict")
    if given.datatype != datatype_of(dtype):
        raise _wrong(given, f"is {brief(given.datatype)}, but the model takes {datatype_of(dtype)}")
    return dtype


def _from_json(given: InputTensor, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Arrays may be nested, but no value is converted to another type."""
    cells = given.data if isinstance(given.data, list) else [given.data]
    while (kinds := set(map(type, cells))) == {list}:
        if len(set(map(len, cells))) > 1:
            raise _wrong(given, "has arrays of unequal lengths")
        cells = [cell for inner in cells for cell in inner]
    try:
        if kinds <= _TYPES[dtype.kind]:
            if kinds == {str}:
                "".join(cells).encode()  # Fails on half of a surrogate pair.
            with np.errstate(over="raise"):
                return np.array(cells, dtype)
    except (ArithmeticError, UnicodeError):
        pass
    raise _wrong(given, f"has data that are not all {given.datatype}")


def _from_binary(given: InputTensor, dtype: np.dtype[Any], raw: memoryview) -> NDArray[Any]:
    if dtype.kind == "b":
        return np.asarray(np.frombuffer(raw, np.uint8) != 0)
    if dtype.kind != "O":
        if len(raw) % dtype.itemsize:
            raise _wrong(given, f"has {len(raw):,} bytes, which are no whole number of values")
        return np.frombuffer(raw, dtype).copy()  # After the header, it would not be aligned.
    texts: list[str] = []
    try:
        while raw:
            end = _LENGTH.size + _LENGTH.unpack_from(raw)[0]
            if end > len(raw):
                raise ValueError
            texts.append(str(raw[_LENGTH.size : end], "utf-8"))
            raw = raw[end:]
            check_values(len(texts))
    except (ValueError, struct.error):
        raise _wrong(given, "is not strings of UTF-8, each after its length") from None
    return np.array(texts, object)


def _wrong(given: InputTensor, fault: str) -> Refused:
    return Refused(400, f"input {brief(given.name)} {fault}")


def _wanted(model: ServedModel, asked: InferenceRequest) -> dict[str, bool]:
    """For each output, whether it goes as binary data."""
    usual, wanted = asked.parameters.get("binary_data_output", False), {}
    outputs, edges = {x.name: x for x in model.engine.signature.outputs}, model.engine.info.edges
    for each in asked.outputs or map(WantedOutput, outputs):
        _check_parameters(each.parameters, "binary_data")
        if each.name not in outputs:
            raise Refused(400, f"the model's outputs are {listed(list(outputs), 20)}")
        arg, edge = outputs[each.name], edges.outputs.get(each.name)
        if numpy_dtype(arg) is None and not (edge and edge.kind == "ZipMap"):
            message = f"output {arg.name!r} is {arg.type}, which this protocol cannot carry"
            raise Refused(400, f"{message}; name the other outputs")
        wanted[each.name] = bool((each.parameters or {}).get("binary_data", usual))
    return wanted


def _reply(
    name: str, id: str | None, is_binary: Mapping[str, bool], tensors: list[NDArray[Any]]
) -> Reply:
    outputs: list[dict[str, Any]] = []
    raws = []
    for (output, as_binary), tensor in zip(is_binary.items(), tensors, strict=True):
        described = {"name": output, "datatype": datatype_of(tensor.dtype), "shape": tensor.shape}
        if as_binary:
            raws.append(_as_binary(tensor))
            outputs.append(described | {"parameters": {"binary_data_size": len(raws[-1])}})
        else:
            outputs.append(described | {"data": _as_json(tensor)})
    content = {"model_name": name, "model_version": "1", "outputs": outputs}
    head = msgspec.json.encode(content | ({} if id is None else {"id": id}))
    if not raws:
        return Reply(head)
    headers = {HEADER_LENGTH: str(len(head))}
    return Reply(b"".join([head, *raws]), "application/octet-stream", headers=headers)


def _as_binary(tensor: NDArray[Any]) -> bytes:
    if tensor.dtype.kind not in "OUT":
        return tensor.tobytes()
    texts = (text.encode() for text in tensor.reshape(-1).tolist())
    return b"".join(_LENGTH.pack(len(text)) + text for text in texts)


def _as_json(tensor: NDArray[Any]) -> object:
    """An infinity must not pass for a NaN, so both are spelled as the protocol's clients do."""
    values = tensor.reshape(-1).tolist()
    is_plain = tensor.dtype.kind != "f" or np.isfinite(tensor).all()
    return values if is_plain else msgspec.Raw(json.dumps(values))
