"""Decides which tokens of which sequences share each step. It does no I/O and reads no clock.

A sequence waits until there is room, and then runs until it ends. In each step, every running
sequence brings the tokens that its cache lacks: one that it has just chosen, or a piece of its
prompt. If the caches outgrow their bound, the youngest sequence gives up its own and waits again.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal.errors import InputError
from shoal.runtime.decoding.roles import Array
from shoal.runtime.decoding.stepper import Piece, Stepper
from shoal.runtime.feeds import Feed

# Given the logits for the next token, it answers with that token, with several that are to follow
# whatever the model thinks, or with None to end. The logits are its own to change, but not to keep.
Choose = Callable[[Array], int | Sequence[int] | None]

# A sequence is let in if the cache has room for this many new tokens.
_EXPECTED_TOKENS = 256


@dataclass(eq=False)
class Generation:
    """One sequence. It ends when `choose` says so, or when it has `most_new_tokens` in `tokens`.

    For an encoder-decoder, `prompt` has the decoder's first tokens, and `encoder_feed` one row.
    """

    prompt: Sequence[int]
    most_new_tokens: int
    choose: Choose
    encoder_feed: Feed | None = None
    tokens: list[int] = field(default_factory=list, init=False)


@dataclass(eq=False)
class _Running:
    """The `state` has the first `cached` of its `tokens`, which include the prompt."""

    generation: Generation
    state: Any
    tokens: list[int]
    cached: int = 0

    @property
    def left(self) -> int:
        return self.generation.most_new_tokens - len(self.generation.tokens)


class Scheduler:
    """For one thread. If a step raises, as it does for a token that the model lacks, drop it."""

    def __init__(self, stepper: Stepper, cache_bytes: int) -> None:
        self._stepper, self._cache_bytes = stepper, cache_bytes
        self._waiting: deque[Generation] = deque()
        self._running: list[_Running] = []

    def __len__(self) -> int:
        """The sequences that have not ended."""
        return len(self._waiting) + len(self._running)

    @property
    def has_room(self) -> bool:
        """Whether it could use another sequence. More may be added all the same, and will wait."""
        return len(self) < self._stepper.most_sequences

    def add(self, generation: Generation) -> None:
        if not len(generation.prompt) or generation.most_new_tokens < 1:
            raise InputError(
                "generating takes a prompt of at least one token, and room for a new one",
                hint="give a prompt that is not empty",
            )
        self._waiting.append(generation)

    def withdraw(self, generation: Generation) -> None:
        """Forget it, unless it has ended already."""
        self._waiting = deque(each for each in self._waiting if each is not generation)
        self._running = [each for each in self._running if each.generation is not generation]

    def step(self) -> list[Generation]:
        """Run the model once, let sequences choose their next tokens, and give those that ended."""
        self._make_room()
        self._admit()
        running = list(self._running)
        pieces = [Piece(x.state, x.cached, x.tokens[x.cached :], 1) for x in running]
        ended = []
        for each, logits in zip(running, self._stepper.step(pieces) if pieces else (), strict=True):
            each.cached = len(each.tokens)
            if not self._extend(each, logits):
                ended.append(each.generation)
                self._running.remove(each)
        return ended

    def _extend(self, running: _Running, logits: Array) -> bool:
        """Whether it goes on."""
        chosen = running.generation.choose(logits)
        if chosen is None:
            return False
        tokens = list(map(int, chosen if isinstance(chosen, Sequence) else [chosen]))
        assert tokens
        tokens = tokens[: running.left]
        running.generation.tokens += tokens
        running.tokens += tokens
        return running.left > 0

    def _bytes_in_use(self, growth: int = 0) -> int:
        size = self._stepper.cache_bytes
        return sum(size(x.state, len(x.tokens) + min(growth, x.left)) for x in self._running)

    def _make_room(self) -> None:
        while self._bytes_in_use() > self._cache_bytes:
            youngest = self._running.pop()
            if not self._running:
                raise self._too_long(len(youngest.tokens))
            self._waiting.appendleft(youngest.generation)

    def _admit(self) -> None:
        stepper = self._stepper
        while self._waiting and len(self._running) < stepper.most_sequences:
            generation = self._waiting[0]
            tokens = [*map(int, generation.prompt), *generation.tokens]
            capacity = len(generation.prompt) + generation.most_new_tokens
            if stepper.cache_bytes(None, len(tokens)) > self._cache_bytes:
                raise self._too_long(len(tokens))
            if self._running:
                # Its encoder has not run, so it is taken to be like its neighbour's.
                like = self._running[-1].state
                needs = stepper.cache_bytes(like, min(capacity, len(tokens) + _EXPECTED_TOKENS))
                if self._bytes_in_use(_EXPECTED_TOKENS) + needs > self._cache_bytes:
                    return
            state = stepper.open(capacity, generation.encoder_feed)
            self._running.append(_Running(self._waiting.popleft(), state, tokens))

    def _too_long(self, tokens: int) -> InputError:
        return InputError(
            f"the cache for a sequence of {tokens:,} tokens is larger than the "
            f"{self._cache_bytes / 1e6:,.0f} MB that all caches may take",
            hint="shorten the prompt or the answer, or run it with more memory",
        )
