"""Any text file as blocks of whole lines in UTF-8, and the line on which a row stands."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shoal.errors import DataError
from shoal.tables.readers.encoding import TextDecoder
from shoal.tables.source import Source, brief
from shoal.tables.storage.files import File

# Bounds what an unclosed quote or a file without line breaks can pull into memory.
MAX_RECORD_BYTES = 64 << 20


class TextSource(Source):
    unit = "line"

    def __init__(self, file: File, encoding: str | None) -> None:
        super().__init__(file.name)
        self.file = file
        self._encoding = encoding
        # How many of the file's bytes a plain letter takes, once a block has been read.
        self.letter_bytes = 1
        self.files = file.paths
        # The table's parts of this class, if this is one of several.
        self.siblings: Sequence[Self] = ()
        self.estimated_bytes = file.estimate_size()
        # The walk behind `place`: what is left of it, the lines in hand, and their first row.
        self._walk: Iterator[NDArray[np.int64]] | None = None
        self._lines: NDArray[np.int64] = np.zeros(0, np.int64)
        self._first_row = 1

    @abstractmethod
    def row_lines(self) -> Iterator[NDArray[np.int64]]:
        """The line on which each row starts, for run after run of rows."""

    def fingerprint(self) -> str:
        return self.file.stamp()

    def place(self, row: int) -> str:
        # Counting lines would slow every job for the sake of the few that name one.
        if self._walk is None or row < self._first_row:
            self._walk, self._lines, self._first_row = self.row_lines(), self._lines[:0], 1
        while row >= self._first_row + len(self._lines):
            lines = next(self._walk, None)
            if lines is None:
                return super().place(row)
            self._first_row += len(self._lines)
            self._lines = lines
        return f"{self.unit} {self._lines[row - self._first_row]} of {self.path}"

    def blocks(self, size: int, ends: bytes = b"\n\r") -> Iterator[bytes]:
        """UTF-8 in blocks of about this size, each but the last ending in one of `ends`."""
        decoder = TextDecoder(self.path, self.file.head(4096), self._encoding, self.note)
        self.letter_bytes = decoder.letter_bytes
        return decoder.decoded(self.file.blocks(size), lambda blocks: self._cut(blocks, ends))

    def _cut(self, blocks: Iterator[bytes], ends: bytes) -> Iterator[bytes]:
        held: list[bytes | memoryview] = []
        for block in blocks:
            # A carriage return at the very end may be half of a line break.
            cuts = (block.rfind(end, 0, len(block) - (end == ord("\r"))) + 1 for end in ends)
            cut = next(filter(None, cuts), 0)
            if cut:
                yield b"".join([*held, memoryview(block)[:cut]])
                held = []
            held.append(block[cut:])
            if sum(map(len, held)) > MAX_RECORD_BYTES:
                raise DataError(
                    f"{self.path} has a line longer than {MAX_RECORD_BYTES >> 20} MiB, "
                    f"which starts {brief(bytes(held[0][:40]))}",
                    hint="check that it is a table with a row on each line",
                )
        if rest := b"".join(held):
            yield rest
