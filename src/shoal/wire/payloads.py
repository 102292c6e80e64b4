"""Carry an `Any` through text and JSON, even where its schema is missing or known only in part."""

import re
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError

from shoal.wire import text
from shoal.wire.schema import declare, message_class, parts_of

declare("shoal", {"SealedPayload": ["string type_url=1", "bytes value=2"]})
SealedPayload = message_class("shoal.SealedPayload")

_ANY = "google.protobuf.Any"
_TYPE_URL = re.compile(r"[-+\w./]*/[-+\w./]*")


def as_spelled(message: Any) -> str | None:
    """The text that an `Any` was read from, if that is all it holds."""
    if message.DESCRIPTOR.full_name == _ANY and message.Is(text.SpelledPayload.DESCRIPTOR):
        with suppress(DecodeError, text.TextError):
            payload = text.SpelledPayload.FromString(message.value)
            # Parsed again, so that a stray brace cannot reach into the message around it.
            body = text.spell(text.parse(payload.text))
            if body == payload.text and _TYPE_URL.fullmatch(payload.type_url):
                return f"[{payload.type_url}] {{ {body} }}"
    return None


def seal(message: Any) -> None:
    """Wrap as bytes each payload that JSON, which must spell out every field, would not keep."""
    for holder in _holders(message):
        if holder.ByteSize() and not _is_understood(holder):
            holder.Pack(SealedPayload(type_url=holder.type_url, value=holder.value))


def unseal(message: Any) -> None:
    for holder in _holders(message):
        if holder.Is(SealedPayload.DESCRIPTOR):
            sealed = SealedPayload.FromString(holder.value)
            holder.type_url, holder.value = sealed.type_url, sealed.value


def _is_understood(holder: Any) -> bool:
    try:
        payload = message_class(holder.TypeName()).FromString(holder.value)
    except (KeyError, DecodeError):
        return False
    if isinstance(payload, SealedPayload) or not payload.IsInitialized() or _holders(payload):
        return False
    payload.DiscardUnknownFields()
    return bool(payload.SerializeToString() == holder.value)


def _holders(message: Any) -> list[Any]:
    return [part for part in parts_of(message) if part.DESCRIPTOR.full_name == _ANY]
