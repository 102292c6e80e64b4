"""The file in which a job keeps its finished rows, and which locks its output.

Records are only ever appended, and each carries its checksums, so whatever stops the job leaves
good records followed by at most one torn one. docs/internals/checkpoint.md gives the format,
which every later release must go on reading.
"""

import errno
import fcntl
import json
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import xxhash

from shoal.errors import DataError
from shoal.tables.writers.byte_range import ByteRange
from shoal.tables.writers.sink import hidden_beside, spelled, writing

VERSION = 1
_FIRST_LINE = re.compile(rb"shoal checkpoint ([1-9]\d{0,8})\n")
# The sizes of a record's head and body, and their checksum. A checksum of these three follows,
# so that a damaged size is never used.
_FRAME = struct.Struct("<QQQ")
_CHECKSUM = struct.Struct("<Q")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

Head = dict[str, Any]


class Checkpoint:
    """An open checkpoint. It is read to its last good record, or restarted, and then added to."""

    def __init__(self, path: Path, file: BinaryIO, output: Path) -> None:
        self.path = path
        self.is_damaged = self.has_grown = False
        self._file = file
        self._output = output
        line = file.readline(32)
        found = _FIRST_LINE.fullmatch(line)
        if found and int(found[1]) > VERSION:
            raise DataError(
                f"{path} holds an unfinished job of a newer shoal, in format {int(found[1])}",
                hint="upgrade shoal to carry on with it, or delete that file to start again",
            )
        self._is_ours = bool(found)
        self.is_worth_keeping = bool(line)

    def records(self) -> Iterator[tuple[Head, bytes]]:
        """The good records. Whatever follows the last is cut off."""
        with writing(self._output):
            size = os.fstat(self._file.fileno()).st_size
            end = self._file.tell() if self._is_ours else 0
            while self._is_ours and (record := self._read()):
                yield record
                end = self._file.tell()
            self.is_damaged = end < size
            self._file.truncate(end)

    def restart(self, head: Head, body: Any) -> None:
        """Forget everything, and write the record that says which job this is."""
        with writing(self._output):
            self.is_worth_keeping = False
            self._file.truncate(0)
            line = b"shoal checkpoint %d\n" % VERSION
            self._write(ByteRange.of(line + framed(head, body)), ByteRange.of(body))

    def append(self, head: Head, body: Any) -> None:
        self.extend(ByteRange.of(framed(head, body)), ByteRange.of(body))

    def extend(self, *records: ByteRange) -> None:
        """Add bytes that make whole records, each `framed` and followed by its body."""
        with writing(self._output):
            self._write(*records)
        self.is_worth_keeping = self.has_grown = True

    def _write(self, *pieces: ByteRange) -> None:
        # Unbuffered, as only what the system has been given outlives a killed process.
        os.lseek(self._file.fileno(), 0, os.SEEK_END)
        for piece in pieces:
            piece.copy_to(self._file.fileno())

    def _read(self) -> tuple[Head, bytes] | None:
        frame, check = self._file.read(_FRAME.size), self._file.read(_CHECKSUM.size)
        if check != _CHECKSUM.pack(_checksum(frame)):
            return None
        head_size, body_size, expected = _FRAME.unpack(frame)
        head, body = self._file.read(head_size), self._file.read(body_size)
        return (json.loads(head), body) if _checksum(head, body) == expected else None


@contextmanager
def locked_checkpoint(output: Path) -> Iterator[Checkpoint | None]:
    """The output's checkpoint, which is removed on success. None where files cannot be locked."""
    path = hidden_beside(output, "checkpoint")
    with writing(output):
        file = _open_locked(path, output)
    if file is None:
        yield None
        return
    with file:
        checkpoint = Checkpoint(path, file, output)
        try:
            yield checkpoint
            checkpoint.is_worth_keeping = False
        finally:
            if not checkpoint.is_worth_keeping:
                with suppress(OSError):
                    path.unlink()


def to_arrow(batch: pa.RecordBatch) -> pa.Buffer:
    """A record's body: one batch as an Arrow IPC stream."""
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, batch.schema) as writer:
        writer.write_batch(batch)
    return stream.getvalue()


def from_arrow(body: bytes) -> pa.RecordBatch:
    batch = pa.ipc.open_stream(body).read_next_batch()
    batch.validate(full=True)
    return batch


def _open_locked(path: Path, output: Path) -> BinaryIO | None:
    def private(name: str, flags: int) -> int:
        # The kernel does not copy from file to file in the mode of appending.
        return os.open(name, flags & ~os.O_APPEND | os.O_NOFOLLOW, 0o600)

    while True:
        file = open(path, "a+b", opener=private)  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise DataError(
                f"another job is writing {spelled(output)}",
                hint="wait for it to finish, stop it, or choose another output with -o",
            ) from None
        except OSError as error:
            file.close()
            if error.errno not in _NO_LOCKS:
                raise
            if not path.stat().st_size:
                path.unlink()
            return None
        # A job that finished between the opening and the lock has removed this file.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                file.seek(0)
                return file
        file.close()


def framed(head: Head, body: Any) -> bytes:
    """All of a record that comes before its body."""
    text = json.dumps(head, separators=(",", ":")).encode()
    frame = _FRAME.pack(len(text), len(body), _checksum(text, body))
    return frame + _CHECKSUM.pack(_checksum(frame)) + text


def _checksum(*pieces: Any) -> int:
    state = xxhash.xxh3_64()
    for piece in pieces:
        state.update(piece)
    return state.intdigest()
