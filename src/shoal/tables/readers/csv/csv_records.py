"""Finds the records in a block of CSV, without a loop over them.

Arrow's parser is fast but lenient: it takes an unclosed quote as the rest of the file, and knows
no line numbers. So it is only given blocks of whole records whose quotes were checked here.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Places = NDArray[np.int64]
_LF, _CR, _QUOTE = b'\n\r"'
_MAX_CELLS = 1 << 21


@dataclass
class RecordBlock:
    """A block that starts at a record's start and ends with a line break."""

    text: bytes
    delimiter: bytes
    # Whether a record of only delimiters is a row, rather than a blank.
    has_empty_rows: bool = False
    # Whether any quotes are characters like the others.
    is_unquoted: bool = False

    @cached_property
    def _bytes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.text, np.uint8)

    @cached_property
    def quotes(self) -> Places:
        """Where quoted text opens and closes, by turns. An odd number leaves a cell open."""
        if self.is_unquoted or _QUOTE not in self.text:
            return np.zeros(0, np.int64)
        quotes = np.flatnonzero(self._bytes == _QUOTE)
        # Before the first byte comes the last, which is a line break.
        if self._is_edge(quotes[::2] - 1).all():
            return quotes
        # A quote in the middle of a cell, as in 5" disk, is a character like any other.
        cell = rb'"(?<![^%b\r\n]")(?:[^"]++|"")*+("?)' % re.escape(self.delimiter)
        found = []
        for match in re.finditer(cell, self.text):
            found += [match.start(), match.end() - 1] if match[1] else [match.start()]
        return np.array(found, np.int64)

    @cached_property
    def broken_quotes(self) -> Places:
        """Those of `quotes`, by index, that close a cell and are followed by more of it."""
        return np.flatnonzero(~self._is_edge(self.quotes[1::2] + 1)) * 2 + 1

    @cached_property
    def breaks(self) -> Places:
        """The last byte of every line break, inside quotes too."""
        is_break = self._bytes == _LF
        if _CR in self.text:
            is_break |= (self._bytes == _CR) & ~np.append(is_break[1:], False)
        return np.flatnonzero(is_break)

    @cached_property
    def edges(self) -> Places:
        """Where each whole record starts, and where the last one ends."""
        return np.append(0, self._unquoted(self.breaks) + 1)

    @cached_property
    def is_void(self) -> bool:
        """Whether the block is all line breaks and spaces."""
        return not self.text.strip(b" \r\n")

    @cached_property
    def may_have_hex(self) -> bool:
        """Arrow would read a cell such as 0x10 as an integer."""
        # A search for one byte is by far the quicker.
        return any(x in self.text and b"0" + x in self.text for x in (b"x", b"X"))

    @cached_property
    def is_blank(self) -> NDArray[np.bool_]:
        """Which records hold nothing."""
        if self.is_void:
            return np.ones(len(self.edges) - 1, bool)
        is_content = np.ones(256, bool)
        is_content[list(b" \t\r\n")] = False
        is_content[self.delimiter[0]] = self.has_empty_rows
        starts, ends = self.edges[:-1], self.edges[1:]
        suspects = np.arange(len(starts))
        for step in range(8):
            places = np.minimum(starts[suspects] + step, ends[suspects] - 1)
            suspects = suspects[~is_content[self._bytes[places]]]
        if not len(suspects):
            return np.zeros(len(starts), bool)
        return ~np.logical_or.reduceat(is_content[self._bytes[: ends[-1]]], starts)

    def runaway_quotes(self) -> list[int]:
        """How many lines come before each record in which a broken quote spans lines."""
        if not len(self.broken_quotes):
            return []
        ends = self.quotes[self.broken_quotes]
        lines = self.lines_before(self.edges[np.searchsorted(self.edges, ends, "right") - 1])
        return list(lines[lines < self.lines_before(ends)].tolist())

    def in_pieces(self, width: int) -> list["RecordBlock"]:
        """The block, cut up if its lines are so short that at this width they would fill memory."""
        lines = max(np.count_nonzero(self._bytes == end) for end in (_LF, _CR) if end in self.text)
        if lines * width <= max(_MAX_CELLS, len(self.text) // 2) or self.is_void:
            return [self]
        cuts = {*self.edges[:: max(1, _MAX_CELLS // width)].tolist(), len(self.text)}
        if len(cuts) == 2:
            return [self]
        return [replace(self, text=self.text[a:b]) for a, b in pairwise(sorted(cuts))]

    def widths(self) -> Places:
        """How many cells each record has."""
        return np.diff(np.searchsorted(self._delimiters(), self.edges)) + 1

    def between(self, first: int, last: int, width: int) -> list[bytes]:
        """Each record's cells from `first` to `last`, or nothing if one has another width."""
        delimiters = self._delimiters()
        before = np.searchsorted(delimiters, self.edges)
        if (np.diff(before) != width - 1).any():
            return []
        starts = delimiters[before[:-1] + first - 1] + 1 if first else self.edges[:-1]
        ends = delimiters[before[:-1] + last] if last < width - 1 else self.edges[1:]
        return [self.text[a:b].rstrip(b"\r\n") for a, b in zip(starts, ends, strict=True)]

    def ends_in_delimiter(self) -> NDArray[np.bool_]:
        last = self.edges[1:] - 2
        last -= self._bytes[last] == _CR
        return np.asarray(self._bytes[last] == self.delimiter[0])

    def lines_before(self, places: Places) -> Places:
        return np.searchsorted(self.breaks, places)

    def _delimiters(self) -> Places:
        return self._unquoted(np.flatnonzero(self._bytes == self.delimiter[0]))

    def _is_edge(self, places: Places) -> NDArray[np.bool_]:
        is_edge = np.zeros(256, bool)
        is_edge[[self.delimiter[0], _LF, _CR, _QUOTE]] = True
        return is_edge[self._bytes[places]]

    def _unquoted(self, places: Places) -> Places:
        if not len(self.quotes):
            return places
        return places.compress(np.searchsorted(self.quotes, places) % 2 == 0)
