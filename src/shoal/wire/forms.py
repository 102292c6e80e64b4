"""A message to and from protobuf's binary, length-delimited, text and JSON forms."""

import copy
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from google.protobuf import descriptor_pool, json_format, text_format
from google.protobuf.message import DecodeError, Message

from shoal.errors import DataError
from shoal.wire import binary, payloads, text
from shoal.wire.schema import POOL, parts_of

M = TypeVar("M", bound=Message)


def to_binary(message: Message) -> bytes:
    """Unknown fields are kept, and maps are always written in the same order."""
    return _complete(message).SerializeToString(deterministic=True)


def from_binary(kind: type[M], data: bytes) -> M:
    with _reading(kind, "binary"):
        return _complete(kind.FromString(data))


def to_delimited(messages: Iterable[Message]) -> bytes:
    """Each message after its length, as Java's `writeDelimitedTo` has it."""
    return binary.join_delimited(map(_complete, messages))


def from_delimited(kind: type[M], data: bytes) -> list[M]:
    with _reading(kind, "length-delimited"):
        return [_complete(kind.FromString(body)) for body in binary.split_delimited(data)]


def to_text(message: Message) -> str:
    """ASCII text, without unknown fields."""
    # A pool that knows no payload leaves each Any as bytes, which any parser can read.
    return text_format.MessageToString(
        _legible(message),
        as_utf8=False,
        descriptor_pool=descriptor_pool.DescriptorPool(),
        message_formatter=lambda part, _indent, _as_one_line: payloads.as_spelled(part),
    )


def from_text(kind: type[M], source: str | bytes) -> M:
    with _reading(kind, "text"):
        message, source = kind(), _decoded(source)
        try:
            text.fill(message, text.parse(source), strict=True)
        except text.TextError as error:
            line = source.count("\n", 0, error.at) + 1
            raise DecodeError(f"at line {line}, {error}") from None
        return _complete(message)


def to_json(message: Message) -> str:
    """Protobuf's canonical JSON, without unknown fields."""
    message = copy.deepcopy(_legible(message))
    payloads.seal(message)
    try:
        return json.dumps(json_format.MessageToDict(message, descriptor_pool=POOL), indent=2)
    except (json_format.Error, ValueError, TypeError) as error:
        raise DataError(
            f"this {message.DESCRIPTOR.name} has no JSON form: {error}",
            hint="correct that field, or use the binary form",
        ) from error


def from_json(kind: type[M], source: str | bytes) -> M:
    with _reading(kind, "JSON"):
        source = _decoded(source)
        # Protobuf takes `[]` and `""` for a message with no fields.
        if not source.lstrip().startswith("{"):
            raise DecodeError("it is not a JSON object")
        message = json_format.Parse(source, kind(), descriptor_pool=POOL)
        payloads.unseal(message)
        return _complete(message)


def _complete(message: M) -> M:
    if not message.IsInitialized():
        missing = ", ".join(message.FindInitializationErrors())  # type: ignore[attr-defined]
        raise DataError(
            f"the {message.DESCRIPTOR.name} lacks required fields: {missing}",
            hint="its writer must set each of them; an enum's unknown number counts as missing",
        )
    return message


def _legible(message: M) -> M:
    """A proto2 string may hold any bytes, which protobuf would print as Python's `b'...'`."""
    for part in parts_of(message):
        for field, value in part.ListFields():
            if field.type == field.TYPE_STRING and isinstance(value, bytes):
                raise DataError(
                    f"{field.full_name} is not UTF-8, so it cannot be written as text or JSON",
                    hint="correct that field, or use the binary form",
                )
    return _complete(message)


def _decoded(source: str | bytes) -> str:
    return (source if isinstance(source, str) else source.decode()).removeprefix("\ufeff")


@contextmanager
def _reading(kind: type[Message], form: str) -> Iterator[None]:
    try:
        yield
    except (DecodeError, json_format.Error, UnicodeError) as error:
        raise DataError(
            f"cannot read {kind.DESCRIPTOR.name} from the {form} form: {error}",
            hint="check that the data is whole, of that message and in that form",
        ) from error
