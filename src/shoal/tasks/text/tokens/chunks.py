"""Chooses where the overlapping pieces of a long text start and stop.

A piece stops at the last end of a sentence that fits, or else of a word, or else of a token. The
next starts with its last sentences, or with its last words if those are too long.
"""

import re
from bisect import bisect_left, bisect_right

import numpy as np
from numpy.typing import NDArray

# Scripts that have marks of their own need no space after them.
_SENTENCE_END = re.compile(r"""[.!?…]["'”’»)\]]*\s|[。！？؟۔।]+[」』”’）]*|\n\s*\n""")
_WORD_END = re.compile(r"\s+")


class Cutter:
    """`offsets` has each token's start and end. A piece has `room` for so many tokens.

    Places within are counted in tokens. The pieces so far cover those before `_covered`.
    """

    def __init__(self, text: str, offsets: NDArray[np.int64], room: int) -> None:
        self._text, self._room, self._count = text, room, len(offsets)
        self._starts = [0, *offsets[1:, 0].tolist(), len(text)]
        self._sentences = self._tokens_after(_SENTENCE_END, offsets)
        self._words = self._tokens_after(_WORD_END, offsets)
        self._first = self._stop = self._covered = 0
        self._most = room

    def _tokens_after(self, pattern: re.Pattern[str], offsets: NDArray[np.int64]) -> list[int]:
        """The tokens that follow the pattern, and the end of the text."""
        places = [each.end() for each in pattern.finditer(self._text)]
        return [*offsets[:, 1].searchsorted(places, "right").tolist(), self._count]

    @property
    def is_done(self) -> bool:
        return self._covered == self._count

    def propose(self) -> tuple[int, int]:
        """The next piece's start and end, in characters, without blanks around it."""
        low, high = self._covered + 1, min(self._first + self._most, self._count)
        self._stop = (
            _within(self._sentences, low, high) or _within(self._words, low, high) or [high]
        )[-1]
        start, end = self._starts[self._first], self._starts[self._stop]
        piece = self._text[start:end]
        if not piece.strip():
            return start, max(end, start + 1)
        return end - len(piece.lstrip()), start + len(piece.rstrip())

    def shorten(self, excess: int) -> bool:
        """Whether there is any `excess` of tokens, and the piece will now be proposed shorter."""
        if excess <= 0 or self._stop - self._first == 1:
            return False
        if self._stop == self._covered + 1:  # Only the overlap is left to give up.
            self._first += 1
        self._most = max(self._stop - excess, self._covered + 1) - self._first
        return True

    def accept(self) -> None:
        stop, room = self._stop, self._room
        earliest = max(self._first + 1, stop - room // 2)
        # The overlap makes way for a sentence that would otherwise just fit.
        needed = _within(self._sentences, stop + 1, stop + room - 1)
        earliest = max(earliest, needed[0] - room) if needed else earliest
        few_words = max(earliest, stop - max(room // 8, 1))
        choices = [
            *_within(self._sentences, max(earliest, stop - room // 4), stop - 1),
            *reversed(_within(self._sentences, earliest, stop - 1)),
            *_within(self._words, few_words, stop - 1),
            *reversed(_within(self._words, earliest, stop - 1)),
            few_words,
        ]
        self._first, self._covered, self._most = choices[0], stop, room


def _within(places: list[int], low: int, high: int) -> list[int]:
    return places[bisect_left(places, low) : bisect_right(places, high)]
