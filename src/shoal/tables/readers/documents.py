"""Plain text as a table: a row for each file of a folder, or for each line of one file."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.base.cache import digest_of_pieces
from shoal.base.plurals import counted
from shoal.errors import DataError
from shoal.tables.arrays import from_strings
from shoal.tables.readers.encoding import TextDecoder
from shoal.tables.readers.media_source import PATH, shown_paths
from shoal.tables.readers.text import MAX_RECORD_BYTES, TextSource
from shoal.tables.source import BATCH_BYTES, BATCH_ROWS, Source
from shoal.tables.storage.files import File, omitted

TEXT = "text"


class DocumentSource(Source):
    """Each file's `path`, and its `text` as it stands, line ends included."""

    def __init__(
        self, address: str, files: list[File], left_out: list[str], encoding: str | None
    ) -> None:
        super().__init__(address)
        self.names, self.always_kept = [PATH, TEXT], [PATH]
        self.files = [path for file in files for path in file.paths]
        self._files, self._encoding = files, encoding
        self._shown = shown_paths([file.name for file in files])
        if [file.name for file in files] != [address]:
            self.note(f"{address} has {counted(len(files), 'document')}")
        if left_out:
            self.note(omitted(left_out, "neither .txt nor .md"))
        self._has_told_encoding = False

    def estimate_rows(self) -> int:
        return len(self._files)

    def fingerprint(self) -> str:
        return digest_of_pieces(ascii((x.name, x.stamp())).encode() for x in self._files)

    def place(self, row: int) -> str:
        return self._shown[row - 1]

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        has_text = any(field.name == TEXT for field in fields)
        while skip < len(self._files):
            texts: list[str | None] = []
            size, stop = 0, min(skip + BATCH_ROWS, len(self._files))
            for at in range(skip, stop):
                try:
                    texts.append(text := self._read(self._files[at]) if has_text else "")
                except DataError as error:
                    if not self.tolerant:
                        if texts:  # The rows before it are finished first.
                            break
                        raise DataError(
                            error.message, f"{error.hint}, or add --rejects FILE to go on"
                        ) from error
                    self.refuse_row(at + 1, error.message, error.hint)
                    texts.append(None)
                    continue
                if (size := size + len(text)) >= BATCH_BYTES:
                    break
            paths = self._shown[skip : skip + len(texts)]
            yield [from_strings(texts if field.name == TEXT else paths) for field in fields]
            skip += len(texts)

    def _read(self, file: File) -> str:
        content = bytearray()
        for block in file.blocks(1 << 20):
            content += block
            if len(content) > MAX_RECORD_BYTES:
                raise DataError(
                    f"{file.name} is larger than {MAX_RECORD_BYTES >> 20} MiB",
                    hint="split it, or give it alone for a row for each line",
                )
        decoder = TextDecoder(file.name, bytes(content[:4096]), self._encoding, self._note_encoding)
        return b"".join(decoder.decoded(iter([bytes(content)]), _whole)).decode()

    def _note_encoding(self, note: str) -> None:
        if not self._has_told_encoding:
            self._has_told_encoding = True
            self.note(f"{note}; each document's encoding is judged by itself")


class LineSource(TextSource):
    """Every line is a `text`, so that a row's number is its line's."""

    def __init__(self, file: File, encoding: str | None) -> None:
        super().__init__(file, encoding)
        self.names = [TEXT]

    def estimate_rows(self) -> int:
        block = next(self.blocks(1 << 16), b"")
        size = max(1, len(block) * self.letter_bytes)
        return len(block.splitlines()) * max(self.estimated_bytes, size) // size

    def count_rows(self) -> int:
        return self._rows

    @cached_property
    def _rows(self) -> int:
        return sum(map(len, self._runs()))

    def row_lines(self) -> Iterator[NDArray[np.int64]]:
        first = 1
        for lines in self._runs():
            yield np.arange(first, first := first + len(lines))

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        for lines in self._runs():
            for start in range(skip, len(lines), BATCH_ROWS):
                texts = [line.decode() for line in lines[start : start + BATCH_ROWS]]
                yield [from_strings(texts)] * len(fields)
            skip = max(0, skip - len(lines))

    def _runs(self) -> Iterator[list[bytes]]:
        """Bytes break only at CR and LF, whereas text would at form feeds and others too."""
        return (block.splitlines() for block in self.blocks(BATCH_BYTES))


def _whole(blocks: Iterator[bytes]) -> Iterator[bytes]:
    yield b"".join(blocks)
