"""A model without its large weights, which stay in the file and are never read.

Protobuf parses all of a message or none, so this walks the fields itself. Each large tensor of the
main graph becomes external data in `OWN_FILE`, at the offset where its bytes already lie.
"""

from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

from shoal.base.cache import key_of
from shoal.model.reading.source import OWN_FILE, ModelRecipe, ModelSource
from shoal.wire.binary import LENGTH, VARINT, field_header, varint

LARGE_BYTES = 64 << 10

# The fields that lead from a model to its weights and to the values of its Constant nodes.
_INNER = {
    ("model", 7): "graph",
    ("graph", 1): "node",
    ("graph", 5): "tensor",
    ("node", 5): "attribute",
    ("attribute", 5): "tensor",
}
# raw_data, float_data and double_data, which all hold the elements as they lie in memory.
_DATA = (9, 4, 10)
# An attribute's floats, ints and strings.
_LISTS = (7, 8, 9)
_EXTERNAL_DATA, _DATA_LOCATION, _EXTERNAL = 13, 14, 1
_LONGEST_HEADER = 20


class _Field(NamedTuple):
    """It lies from `start` to `stop`, and its contents begin at `body`."""

    number: int
    wire_type: int
    start: int
    body: int
    stop: int


def skeleton_of(source: ModelSource) -> ModelSource:
    def make() -> bytes:
        try:
            return _without_weights(source, "model", 0, source.size)
        except DecodeError:  # The parser has the words for what is wrong with it.
            return bytes(source.read())

    return ModelSource(ModelRecipe(source, key_of(source.digest, "skeleton"), make))


def _without_weights(source: ModelSource, kind: str, start: int, stop: int) -> bytes:
    fields = []
    for field in _fields(source, start, stop):
        if kind == "attribute" and field.number in _LISTS:  # A forest has millions of such fields.
            return source.read_range(start, stop - start)
        fields.append(field)
    data = [field for field in fields if kind == "tensor" and field.number in _DATA]
    pieces, copied = [], start
    for field in fields:
        size = field.stop - field.body
        if field.wire_type != LENGTH or size < LARGE_BYTES:
            continue
        if inner := _INNER.get((kind, field.number)):
            new = _delimited(field.number, _without_weights(source, inner, field.body, field.stop))
        elif data == [field]:
            new = _reference(field.body, size)
        else:
            continue
        pieces += [source.read_range(copied, field.start - copied), new]
        copied = field.stop
    pieces.append(source.read_range(copied, stop - copied))
    if kind == "tensor" and copied > start:  # Last, since a later field overrules an earlier one.
        pieces += [varint(_DATA_LOCATION << 3 | VARINT), varint(_EXTERNAL)]
    return b"".join(pieces)


def _fields(source: ModelSource, at: int, stop: int) -> Iterator[_Field]:
    while at < stop:
        number, wire_type, used, size = field_header(source.read_range(at, _LONGEST_HEADER), 0)
        if at + used + size > stop:
            raise DecodeError(f"the field at byte {at} has no end")
        yield _Field(number, wire_type, at, at + used, at + used + size)
        at += used + size


def _reference(offset: int, length: int) -> bytes:
    entries = {"location": OWN_FILE, "offset": str(offset), "length": str(length)}
    return b"".join(
        _delimited(_EXTERNAL_DATA, _delimited(1, key.encode()) + _delimited(2, value.encode()))
        for key, value in entries.items()
    )


def _delimited(number: int, body: bytes) -> bytes:
    return varint(number << 3 | LENGTH) + varint(len(body)) + body
