"""Whisper's timestamps, which are tokens: `<0.00> some words <2.40><2.40> more words <5.00>`.

They are the last tokens of the vocabulary, one for each of the encoder's positions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Passage:
    """Tokens between two of the encoder's positions. One that is not closed has no `end`."""

    start: int
    end: int | None
    tokens: Sequence[int]


@dataclass(frozen=True)
class Timestamps:
    """`first` is the token for position 0. Before it come words, the `end` token and others."""

    first: int
    end: int
    latest_start: int | None

    def choose(self, tokens: Sequence[int], scores: NDArray[np.float32]) -> int:
        """The best token that keeps timestamps in pairs and in order. It changes the `scores`."""
        others, times = scores[: self.first], scores[self.first :]
        if not tokens:
            stop = None if self.latest_start is None else self.latest_start + 1
            return self.first + int(times[:stop].argmax())
        others[-1] = -np.inf  # The token that says that there are no timestamps.
        latest = next(token for token in reversed(tokens) if token >= self.first) - self.first
        if tokens[-1] < self.first:
            times[: latest + 1] = -np.inf
        elif len(tokens) == 1 or tokens[-2] >= self.first:
            times[:] = -np.inf
        else:
            others[: self.end] = times[:latest] = -np.inf
        other, time = int(others.argmax()), int(times.argmax())
        if times[time] == -np.inf:
            return other
        # Timestamps share their probability among neighbours, so they count together.
        together = times[time] + np.log(np.exp(times - times[time]).sum())
        return self.first + time if together > others[other] else other

    def passages(self, tokens: Sequence[int]) -> tuple[list[Passage], int | None]:
        """What one window has said, and the position to go on from, or None for its end.

        Words after the last pair may have been cut by the window's end, and are left for the next.
        """
        is_time = [token >= self.first for token in tokens]
        cuts = [at + 1 for at, pair in enumerate(pairwise(is_time)) if all(pair)]
        if not cuts:
            times = [token - self.first for token in tokens if token >= self.first]
            return [Passage(0, (times[-1] or None) if times else None, tokens)], None
        is_closed = is_time[-2:] == [False, True]
        edges = [0, *cuts, len(tokens)] if is_closed else [0, *cuts]
        found = [
            Passage(max(tokens[a] - self.first, 0), tokens[b - 1] - self.first, tokens[a:b])
            for a, b in pairwise(edges)
        ]
        # To go on from position 0 would never end.
        return found, None if is_closed else found[-1].end or None
