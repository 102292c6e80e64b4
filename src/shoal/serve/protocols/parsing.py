"""Reads a body's parameters. Its size, values and nesting are checked before any of it is built."""

import json
import logging
import re
from collections.abc import AsyncGenerator, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from starlette.datastructures import FormData, Headers
from starlette.formparsers import MultiPartException, MultiPartParser

from shoal.serve.exchange import Invocation, Refused
from shoal.serve.settings import MOST_VALUES
from shoal.tables.readers.json.json_source import MAX_NESTING
from shoal.tables.source import brief

Parameters = TypeVar("Parameters", bound=msgspec.Struct)
Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

# In a table of parameters that are not implemented: no value of this one changes an answer.
ANY = object()

_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = np.array([(x in b"[{") - (x in b"]}") for x in range(256)], np.int8)
_MOST_FIELDS = 32
# As msgspec ends its message: with a path, or with the name of a field that is missing.
_FIELD_AT_FAULT = re.compile(r"`(?:\$\.)?(\w+)[^`]*`$")

# It warns of each malformed form, and quotes its bytes.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


def check_json(body: bytes) -> None:
    if len(body) <= MOST_VALUES and body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
    codes = np.frombuffer(marks, np.uint8)
    is_quote = codes == ord('"')
    codes = codes[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    check_values(len(codes))
    if _DEPTH_CHANGES[codes].cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise Refused(400, f"the nesting is too deep: more than {MAX_NESTING} levels")


def check_values(count: int) -> None:
    if count > MOST_VALUES:
        raise Refused(413, f"the request has more than {MOST_VALUES:,} values")


def read_object(body: bytes, *, allow_nan: bool = False) -> dict[str, Any]:
    """Python's clients write NaN and Infinity, which only Python's slower parser reads."""
    try:
        is_loose = allow_nan and (b"NaN" in body or b"Infinity" in body)
        # From bytes it would read UTF-16 too, whose nesting has not been checked.
        given = json.loads(body.decode()) if is_loose else msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError) as error:
        raise Refused(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise Refused(400, "the body is not a JSON object")
    return given


def parameters(
    given: Mapping[str, Any],
    kind: type[Parameters],
    inert: Mapping[str, object],
    *,
    strict: bool = True,
) -> Parameters:
    """`inert` has those that are not implemented, with the values at which each does nothing."""
    own = {}
    for name, value in given.items():
        if value is None:
            continue
        if name in kind.__struct_fields__:
            own[name] = value
        elif name not in inert or not _is_inert(value, inert[name]):
            raise not_implemented(name)
    try:
        return msgspec.convert(own, kind, strict=strict)
    except msgspec.ValidationError as error:
        named = _FIELD_AT_FAULT.search(str(error))
        raise Refused(400, str(error), named and named[1]) from None


def _is_inert(value: object, inert: object) -> bool:
    return inert is ANY or value in (inert if isinstance(inert, tuple) else (inert,))


def not_implemented(name: str, what: str = "") -> Refused:
    message = f"{what or f'the parameter {brief(name)}'} is not implemented"
    return Refused(400, message, name, "unsupported_parameter")


async def read_form(call: Invocation) -> FormData:
    async def stream() -> AsyncGenerator[bytes, None]:
        yield call.body

    if not call.headers.get("content-type", "").startswith("multipart/form-data"):
        raise Refused(400, "the body is not multipart/form-data")
    parser = MultiPartParser(Headers(call.headers), stream(), max_files=1, max_fields=_MOST_FIELDS)
    parser.spool_max_size = len(call.body)  # It is in memory already.
    try:
        return await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise Refused(400, f"cannot read the form: {error}") from None
