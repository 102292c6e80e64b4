"""Takes a part's finished rows from its worker to the driver, leaving the driver the least to do.

Text is spelled, and Parquet encoded, by the worker. One that can see the output's folder leaves the
bytes in a file there, and the driver has the kernel copy them into place.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from shoal.batching.answers import Finished
from shoal.cluster.messages import Message
from shoal.job.output import PackedRows, pack
from shoal.job.rejects import as_list
from shoal.job.workers.messages import columns_body, columns_in, rejects_in, span_in
from shoal.tables.formats import format_of
from shoal.tables.writers.byte_range import ByteRange
from shoal.tables.writers.sink import writing

# Fewer bytes are not worth a file, nor a row group, of their own.
LEAST_BYTES = 256 << 10


def done_message(
    windows: Sequence[Finished], schema: pa.Schema, output: Path | None, folder: Path | None
) -> Message:
    size = sum(column.nbytes for window in windows for column in window.columns)
    head: dict[str, Any] = {
        "bytes": size,
        "rows": [window.rows for window in windows],
        "splits": [window.counts for window in windows],
        "written": sum(len(window.columns[0]) for window in windows),
        "nan_rows": [window.nan_rows for window in windows],
        "rejects": [list(map(as_list, window.rejects)) for window in windows],
    }
    if not (output and format_of(output).joins) or (
        size < LEAST_BYTES and format_of(output).keeps != "verbatim"
    ):
        return Message("done", [columns_body(window.columns) for window in windows], **head)
    packing = pack(output, schema, windows)
    size = sum(map(len, packing.pieces))
    head["packed"] = [packing.guarded_cells, packing.records, packing.content, size]
    if folder and size >= LEAST_BYTES:
        path = folder / os.urandom(8).hex()
        try:
            with path.open("xb") as file:
                file.writelines(packing.pieces)
            return Message("done", file=path.name, **head)
        except OSError:
            with suppress(OSError):
                path.unlink()
    return Message("done", [b"".join(packing.pieces)], **head)


def rows_in(done: Message, folder: Path | None) -> Iterator[Finished | PackedRows]:
    """Each must be written before the next is taken."""
    rejects = list(map(rejects_in, done["rejects"]))
    if "packed" not in done.head:
        yield from map(
            Finished,
            done["rows"],
            map(columns_in, done.bodies),
            rejects,
            done["nan_rows"],
            done["splits"],
        )
        return
    guarded, records, content, size = done["packed"]
    with _opened(done, folder) as origin:
        whole, listed = ByteRange(origin, 0, size), [each for own in rejects for each in own]
        extents = whole.cut(0, records), whole.cut(content, size)
        yield PackedRows(
            span_in(done).size, done["written"], listed, sum(done["nan_rows"]), guarded, *extents
        )


def discard(done: Message, folder: Path | None) -> None:
    if folder and "file" in done.head:
        with suppress(OSError):
            (folder / Path(done["file"]).name).unlink()


@contextmanager
def _opened(done: Message, folder: Path | None) -> Iterator[memoryview | int]:
    if not (folder and "file" in done.head):
        yield memoryview(done.bodies[0])
        return
    with writing(folder):
        file = (folder / Path(done["file"]).name).open("rb")
    with file:
        yield file.fileno()
    discard(done, folder)
