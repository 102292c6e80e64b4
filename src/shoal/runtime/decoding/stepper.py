"""What the scheduler asks of whatever runs a decoder."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.decoding.roles import Array


class Piece(NamedTuple):
    """Tokens that follow the first `past` in a sequence's `state`, and replace any others there.

    The logits after the last `wanted` of them are needed.
    """

    state: Any
    past: int
    tokens: Sequence[int]
    wanted: int

    def singly(self) -> list["Piece"]:
        unwanted = len(self.tokens) - self.wanted
        return [
            Piece(self.state, self.past + i, [token], int(i >= unwanted))
            for i, token in enumerate(self.tokens)
        ]


class Stepper(Protocol):
    """`most_sequences` are worth running together.

    If it `can_resume`, a sequence may go on from any of its tokens, by any number of others.
    Prompts can then be read in pieces, and share their beginnings. A step of up to `cheap_tokens`
    takes little longer than a step of one.
    """

    most_sequences: int
    can_resume: bool
    cheap_tokens: int

    def open(self, capacity: int, encoder_feed: Feed | None) -> Any:
        """The state of a new sequence, which will have at most `capacity` tokens."""

    def cache_bytes(self, state: Any, tokens: int) -> int:
        """Its memory with so many tokens. Without a state, the encoder has no part in it."""

    def copy(self, target: Any, source: Any, tokens: int) -> None:
        """Give one state the first tokens of another."""

    def step(self, pieces: Sequence[Piece]) -> Array:
        """A row of float32 logits for each that is wanted, in order, valid until the next step."""
