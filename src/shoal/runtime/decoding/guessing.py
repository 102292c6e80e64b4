"""Guesses that a sequence will go on as it did when its last tokens came up before."""

from collections.abc import Sequence

# Shorter runs recur by chance too often.
_RUN = 3


class Guesser:
    """For one sequence, whose tokens only grow."""

    def __init__(self) -> None:
        # Where the token lies that last followed each run.
        self._after: dict[tuple[int, ...], int] = {}
        self._seen = _RUN

    def guess(self, tokens: Sequence[int], most: int) -> Sequence[int]:
        """The longer the run that has come up before, the further it goes."""
        for i in range(self._seen, len(tokens)):
            self._after[tuple(tokens[i - _RUN : i])] = i
        self._seen = max(self._seen, len(tokens))
        place = self._after.get(tuple(tokens[-_RUN:]))
        if place is None:
            return ()
        length = _RUN
        while (
            length < min(place, most + _RUN) and tokens[place - length - 1] == tokens[-length - 1]
        ):
            length += 1
        return tokens[place : place + min(most, length - _RUN + 1)]
