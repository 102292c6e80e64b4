"""A file's bytes, wherever they are and however they are compressed."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

import pyarrow as pa
import xxhash

from shoal.base.notes import Omission
from shoal.base.plurals import and_more
from shoal.errors import DataError

# Data that expands further than both of these is a bomb rather than a table.
MAX_EXPANSION = 1000
FREE_EXPANSION_BYTES = 256 << 20
# A request to a server takes about as long as this much data does.
REQUEST_BYTES = 1 << 20

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".lz4")
_CODECS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # The skippable frame with which pzstd starts.
    b"\x04\x22\x4d\x18": "lz4",
    b"1AY&SY": "bz2",
}


class File:
    """A local file. `name` is what messages call it."""

    hint = "check the path and its permissions"
    is_remote = False

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.paths = [Path(name)]

    def stamp(self) -> str:
        """Changes whenever the content could have."""
        with self.explained():
            found = os.stat(self.name)
        # Unlike the time of modification, the time of change cannot be set back.
        return f"{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}:{found.st_ino}"

    def _open(self) -> pa.NativeFile:
        return pa.OSFile(os.fsencode(self.name))

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        with self.explained():
            raw = self._open()
        with raw:
            yield raw

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            raise DataError(f"cannot read {self.name}: {reason}", hint=self.hint) from error

    @cached_property
    def codec(self) -> str | None:
        with self.open() as raw, self.explained():
            head = raw.read(10)
        head = head[4:] if head.startswith(b"BZh") else head
        return next((codec for magic, codec in _CODECS.items() if head.startswith(magic)), None)

    def blocks(self, size: int) -> Iterator[bytes]:
        """The content, decompressed."""
        return (block for block, _ in self._blocks(size))

    def head(self, size: int) -> bytes:
        return self._head[:size] if size <= 4096 else next(self.blocks(size), b"")

    @cached_property
    def _head(self) -> bytes:
        return next(self.blocks(4096), b"")

    def estimate_size(self) -> int:
        """About how many bytes `blocks` gives. A bomb fails here, before work goes into it."""
        if not self.codec:
            return self.size
        total, packed = 0, 1
        for block, packed in self._blocks(1 << 20):
            total += len(block)
            if 2 << 20 <= total <= packed * MAX_EXPANSION // 4 or total > FREE_EXPANSION_BYTES:
                break
        return total * self.size // packed

    def decompressed(self) -> "File":
        """The content as a file in which a reader can seek."""
        return Spool(self.name, self.blocks(1 << 20), self) if self.codec else self

    def _blocks(self, size: int) -> Iterator[tuple[bytes, int]]:
        """Each block, and how much of the file has been read for it."""
        total = 0
        with self.open() as raw:
            stream = raw
            if self.codec:
                stream = pa.CompressedInputStream(pa.PythonFile(_Sips(raw), "r"), self.codec)
            while block := self._read(stream, size):
                total += len(block)
                check_expansion(self.name, raw.tell(), total)
                yield block, raw.tell()

    def _read(self, stream: pa.NativeFile, size: int) -> bytes:
        with self.explained():
            try:
                return bytes(stream.read(size))
            except (OSError, pa.ArrowException) as error:
                if not self.codec:
                    raise
                raise DataError(
                    f"cannot decompress {self.name}: {error}",
                    hint=f"check that it is a whole {self.codec} file, or fetch it again",
                ) from error


class Spool(File):
    """Bytes that come only once, in a temporary file that has no name and so is never left."""

    hint = "check that the temporary folder (TMPDIR) has room for the data"

    def __init__(self, name: str, blocks: Iterable[bytes], origin: File | None = None) -> None:
        super().__init__(name, 0)
        self.paths = origin.paths if origin else []
        digest = xxhash.xxh3_128()
        with self.explained():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            with open(self._file.fileno(), "wb", closefd=False) as writer:
                for block in blocks:
                    digest.update(block)
                    self.size += writer.write(block)
        self._digest = digest.hexdigest()

    def stamp(self) -> str:
        return self._digest

    def _open(self) -> pa.NativeFile:
        return pa.PythonFile(Cursor(partial(os.pread, self._file.fileno()), self.size), mode="r")


class Content(File):
    """Bytes in memory, which are taken as they are even if they look compressed."""

    def __init__(self, name: str, content: bytes) -> None:
        super().__init__(name, len(content))
        self.paths, self.codec, self._content = [], None, content

    def stamp(self) -> str:
        return xxhash.xxh3_128_hexdigest(self._content)

    def _open(self) -> pa.NativeFile:
        return pa.BufferReader(self._content)


class _Sips:
    """Keeps a decoder from reading far ahead, which would hide how much its input expands."""

    closed = False

    def __init__(self, raw: pa.NativeFile) -> None:
        self._raw = raw

    def read(self, size: int) -> bytes:
        # A bomb shows within a few kilobytes, and a table soon earns larger reads.
        return bytes(self._raw.read(min(size, 1024 + self._raw.tell() // 16)))

    def close(self) -> None:
        self.closed = True


class Cursor:
    """A position of its own in a file that several readers share. `read_at` takes a size first."""

    closed = False

    def __init__(self, read_at: Callable[[int, int], bytes], size: int) -> None:
        self._read_at, self._size, self._at = read_at, size, 0

    def read(self, size: int) -> bytes:
        size = min(size, self._size - self._at)
        block = self._read_at(size, self._at) if size > 0 else b""
        self._at += len(block)
        return block

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._at = offset + (0, self._at, self._size)[whence]

    def tell(self) -> int:
        return self._at

    def close(self) -> None:
        self.closed = True


def omitted(names: Sequence[str], reason: str) -> Omission:
    return Omission(f"left out {names[0]}{and_more(len(names))}, as {reason}")


def check_expansion(name: str, packed: int, unpacked: int) -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, packed * MAX_EXPANSION):
        raise DataError(
            f"{name} expands to more than {MAX_EXPANSION:,} times its size",
            hint="if it really is a table, decompress it first",
        )
