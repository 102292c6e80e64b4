"""Framing in protobuf's binary form: length-delimited streams, and one message's fields."""

from collections.abc import Iterable, Iterator

from google.protobuf.message import DecodeError, Message

VARINT, FIXED64, LENGTH, FIXED32 = 0, 1, 2, 5


def join_delimited(messages: Iterable[Message]) -> bytes:
    """Each message after its length as a varint, as Java's `writeDelimitedTo` has it."""
    stream = bytearray()
    for message in messages:
        body = message.SerializeToString(deterministic=True)
        stream += varint(len(body)) + body
    return bytes(stream)


def split_delimited(data: bytes) -> Iterator[bytes]:
    """The bodies of a length-delimited stream. Raises DecodeError where it is cut short."""
    at = 0
    while at < len(data):
        size, at = read_varint(data, at)
        yield _take(data, at, size)
        at += size


def split_fields(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """The number, wire type and bytes of each outermost field, with no schema."""
    at = 0
    while at < len(data):
        number, wire_type, at, size = field_header(data, at)
        yield number, wire_type, _take(data, at, size)
        at += size


def field_header(data: bytes, at: int) -> tuple[int, int, int, int]:
    """The number and wire type of the field at this byte, and its contents' start and size."""
    tag, at = read_varint(data, at)
    number, wire_type = tag >> 3, tag & 7
    if number == 0 or wire_type not in (VARINT, FIXED64, LENGTH, FIXED32):
        raise DecodeError(f"no field begins before byte {at}")
    if wire_type == LENGTH:
        size, at = read_varint(data, at)
    elif wire_type == VARINT:
        size = read_varint(data, at)[1] - at
    else:
        size = 8 if wire_type == FIXED64 else 4
    return number, wire_type, at, size


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for i, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, at + i + 1
    raise DecodeError(f"the number at byte {at} has no end")


def _take(data: bytes, at: int, size: int) -> bytes:
    if size > len(data) - at:
        raise DecodeError(f"{size} bytes are announced at byte {at}, but {len(data) - at} remain")
    return data[at : at + size]
