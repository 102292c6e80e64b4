"""Reads a body of Arrow, once its own headers show that it cannot expand past the limits."""

import struct

import pyarrow as pa

from shoal.serve.exchange import Refused
from shoal.serve.protocols.parsing import check_values
from shoal.tables.sizes import spelled_bytes

FILE_MAGIC, STREAM_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"
_FILE_HEAD = 8


def read_arrow(body: bytes, most_bytes: int) -> pa.Table:
    try:
        stream = _stream_in(body) if body.startswith(FILE_MAGIC) else pa.py_buffer(body)
        size = values = 0
        for message in pa.ipc.MessageReader.open_stream(stream):
            if message.type != "schema":
                own_size, own_values = _measure(message)
                size, values = size + own_size, values + own_values
        check_values(values // 4)  # They stay as small as they are in Arrow.
        if size <= most_bytes:
            table = pa.ipc.open_stream(stream).read_all()
            table.validate(full=True)
            # Dictionaries, runs and views hold a value once, however many rows have it.
            batches = (batch.columns for batch in table.to_batches() if batch.num_columns)
            if sum(map(spelled_bytes, batches)) <= 2 * most_bytes:
                return table
    except (pa.ArrowException, OSError, ValueError, struct.error) as error:
        raise Refused(400, f"cannot read the body as Arrow: {error}") from None
    raise Refused(413, f"the body expands past the limit of {most_bytes:,} bytes")


def _stream_in(file: bytes) -> pa.Buffer:
    """The footer's list of batches is left alone, as it may name one any number of times."""
    start = file.index(STREAM_MAGIC, _FILE_HEAD)
    if start == _FILE_HEAD:
        return pa.py_buffer(file)[start:]
    # Polars does not frame its schema as a message, and writes its dictionaries last.
    found = pa.ipc.MessageReader.open_stream(pa.py_buffer(file)[start:])
    messages = [pa.ipc.open_file(file).schema, *sorted(found, key=lambda x: x.type != "dictionary")]
    return pa.py_buffer(b"".join(each.serialize() for each in messages))


def _measure(message: pa.ipc.Message) -> tuple[int, int]:
    """A batch's bytes once decompressed, and its values. The layout is that of Message.fbs."""
    data = message.metadata.to_pybytes()

    def number(layout: str, at: int) -> int:
        return int(struct.unpack_from(layout, data, at)[0])

    def member(table: int, index: int) -> int:
        """Where the table or vector in this field is, or 0 if it is absent."""
        slots = table - number("<i", table)
        place = number("<H", slots + 4 + 2 * index) if 4 + 2 * index < number("<H", slots) else 0
        return table + place + number("<I", table + place) if place else 0

    def pairs(vector: int) -> list[tuple[int, int]]:
        entries = data[vector + 4 : vector + 4 + 16 * number("<I", vector)] if vector else b""
        return list(struct.iter_unpack("<qq", entries))

    batch = member(number("<I", 0), 2)
    batch = member(batch, 1) if message.type == "dictionary" else batch
    if message.metadata_version < pa.ipc.MetadataVersion.V5 and b"experimental_compr" in data:
        raise ValueError("its compression is from before Arrow 1.0")
    nodes, buffers = pairs(member(batch, 1)), pairs(member(batch, 2))
    sizes = [size for _, size in buffers]
    if member(batch, 3):  # Each compressed buffer starts with its full length.
        sizes += [struct.unpack_from("<q", message.body, at)[0] for at, size in buffers if size]
    return sum(map(abs, sizes)), sum(abs(length) for length, _ in nodes)
