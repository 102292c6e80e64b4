"""Any text file as blocks of whole lines in UTF-8, and the line on which a row stands."""

import codecs
from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shoal.data.readers.files import File
from shoal.data.source import Source, brief
from shoal.errors import DataError

# Bounds what an unclosed quote or a file without line breaks can pull into memory.
MAX_RECORD_BYTES = 64 << 20

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_SAVE_AS_UTF8 = "save it as UTF-8 (in Excel, 'CSV UTF-8'), or convert it with `iconv`"


class TextSource(Source):
    unit = "line"

    def __init__(self, file: File) -> None:
        super().__init__(file.name)
        self.file = file
        self.files = file.paths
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
        head = self.file.head(1024)
        encoding = wide_encoding(head)
        blocks = self.file.blocks(size)
        if encoding:
            blocks = self._transcoded(blocks, encoding)
        for block in self._cut(blocks, ends):
            if not block.isascii() and encoding in (None, "utf-8", "cp1252"):
                encoding, block = self._from_narrow(block, encoding)
            yield block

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

    def _transcoded(self, blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(encoding)()
        if encoding != "utf-8-sig":
            self.note(f"{self.path} is read as {encoding[:6].upper()}")
        try:
            for block in blocks:
                yield decoder.decode(block).encode()
            yield decoder.decode(b"", final=True).encode()
        except UnicodeDecodeError as error:
            raise self._undecodable(f"is not {error.encoding.upper()} throughout", error) from error

    def _from_narrow(self, block: bytes, known: str | None) -> tuple[str, bytes]:
        """The first letters outside ASCII, however late they come, settle the encoding."""
        try:
            block.decode()
        except UnicodeDecodeError as error:
            valid = block.decode(errors="ignore")
            strays = len(block) - len(valid.encode())
            letters = len(valid) - len(valid.encode("ascii", "ignore"))
            # Windows-1252 spells a valid sequence only by rare accident.
            if known == "utf-8" or letters * 10 >= strays:
                raise self._undecodable("mixes UTF-8 with other bytes", error) from error
        else:
            if known == "cp1252":
                raise DataError(f"{self.path} mixes Windows-1252 with UTF-8", hint=_SAVE_AS_UTF8)
            return "utf-8", block
        self.note(f"{self.path} is not UTF-8, and is read as Windows-1252")
        try:
            return "cp1252", block.decode("cp1252").encode()
        except UnicodeDecodeError as error:
            raise self._undecodable("is neither UTF-8 nor Windows-1252", error) from error

    def _undecodable(self, problem: str, error: UnicodeDecodeError) -> DataError:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        return DataError(f"{self.path} {problem}, near {brief(near)}", hint=_SAVE_AS_UTF8)


def wide_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark names, or that zeros in every other byte betray."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4 and min(even, odd) <= len(head) // 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
