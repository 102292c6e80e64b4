"""Decides which tokens of which sequences share each step. It does no I/O and reads no clock.

A sequence waits until there is room, and then runs until it ends. In each step, every running
sequence brings the tokens that its cache lacks: one that it has just chosen, or a piece of its
prompt. If the caches outgrow their bound, the youngest sequence gives up its own and waits again.

A prompt's beginning is copied from a cache that has it, or soon will. A step with few tokens also
takes guesses at the next ones, and keeps those that the sequence then chooses. Each token of an
answer is a piece of its own, so it is computed in one way whatever else happens.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.errors import InputError
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.decoding.guessing import Guesser
from shoal.runtime.decoding.roles import Array
from shoal.runtime.decoding.stepper import Piece, Stepper

# Given the logits for the next token, it answers with that token, with several that are to follow
# whatever the model thinks, or with None to end. The logits are its own to change, but not to keep.
Choose = Callable[[Array], int | Sequence[int] | None]

# A sequence is let in if the cache has room for this many new tokens.
_EXPECTED_TOKENS = 256
# So many tokens of prompts fill a step's products, and hold the answers up for no longer.
_PROMPT_TOKENS = 256
# Attention treats fewer queries as it does an answer's, which rounds differently.
_LEAST_PIECE = 9
# The caches of so many sequences that have ended stay for later prompts, while there is room.
_KEPT_PROMPTS = 2
# Asking how much memory is free takes a millisecond, and is not worth it for a small part of it.
_STEPS_PER_LOOK, _SMALL_SHARE = 16, 1 / 32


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
    """The `state` has the first `cached` of its `tokens`, which begin with the `prompt`."""

    generation: Generation
    state: Any
    prompt: NDArray[np.int64]
    tokens: list[int]
    cached: int = 0
    guesser: Guesser = field(default_factory=Guesser)
    guessed: Sequence[int] = ()

    @property
    def left(self) -> int:
        return self.generation.most_new_tokens - len(self.generation.tokens)

    def shares_with(self, other: "_Running") -> int:
        """How many of its first tokens it could take from the other's cache."""
        most = min(len(self.prompt) - _LEAST_PIECE, len(other.prompt))
        if most < _LEAST_PIECE:
            return 0
        differ = np.flatnonzero(self.prompt[:most] != other.prompt[:most])
        return int(differ[0]) if differ.size else most


class Scheduler:
    """For one thread. If a step raises, as it does for a token that the model lacks, drop it.

    Its caches never exceed `cache_bytes`. Several also take no more than the `free_bytes` that they
    leave, so the schedulers of one machine's workers cannot together fill its memory. A sequence
    that outgrows the graph's `short_length` is read again from its start.
    """

    def __init__(
        self,
        stepper: Stepper,
        cache_bytes: int,
        free_bytes: Callable[[], int] | None = None,
        short_length: int | None = None,
    ) -> None:
        self._stepper, self._free_bytes, self._steps = stepper, free_bytes, 0
        self._short_length = short_length or sys.maxsize
        self._cache_bytes = self._bound = cache_bytes
        self._waiting: deque[Generation] = deque()
        self._running: list[_Running] = []
        self._ended = deque[_Running](maxlen=_KEPT_PROMPTS)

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
        self._follow_memory()
        self._admit()
        self._make_room()
        turns = self._turns()
        if not turns:
            return []
        logits = self._stepper.step([piece for pieces in turns.values() for piece in pieces])
        ended, first = [], 0
        for each, pieces in turns.items():
            each.cached = pieces[-1].past + len(pieces[-1].tokens) - len(each.guessed)
            rows = logits[first : (first := first + sum(piece.wanted for piece in pieces))]
            if len(rows) and not self._extend(each, rows):
                ended.append(each.generation)
                self._running.remove(each)
                if self._may_share(each):
                    self._ended.append(each)
        return ended

    def _turns(self) -> dict[_Running, list[Piece]]:
        turns, room = {}, _PROMPT_TOKENS if self._stepper.can_resume else sys.maxsize
        for each in self._running:
            is_answering = each.cached >= len(each.prompt)
            if is_answering or (room >= _LEAST_PIECE and self._begin(each)):
                turns[each] = pieces = self._lacking(each, max(room, _LEAST_PIECE))
                room -= 0 if is_answering else len(pieces[0].tokens)
        rows = sum(len(piece.tokens) for pieces in turns.values() for piece in pieces)
        cheap = self._stepper.cheap_tokens
        spare = (cheap - rows) // max(1, len(turns))
        # Twice as many tokens take half as long again, which pays only for a guess that fills them.
        longest = spare + cheap if len(turns) == 1 and spare > 0 else spare
        for each, pieces in turns.items():
            most = min(longest, each.left - 1) if pieces[-1].wanted else 0
            guessed = each.guesser.guess(each.tokens, most) if most > 0 else ()
            each.guessed = guessed if len(guessed) == longest else guessed[:spare]
            if each.guessed:
                count = len(each.guessed)
                pieces += Piece(each.state, len(each.tokens), each.guessed, count).singly()
        return turns

    def _begin(self, running: _Running) -> bool:
        """Take what another has cached of its prompt. False if that is still on its way."""
        if running.cached or not self._may_share(running):
            return True
        older = (*self._ended, *self._running[: self._running.index(running)])
        shared = {other: running.shares_with(other) for other in older}
        ready = {other: min(count, other.cached) for other, count in shared.items()}
        source = max(ready, key=ready.__getitem__, default=None)
        if source and max(shared.values()) >= ready[source] + _LEAST_PIECE:
            return False
        if source and ready[source]:
            self._stepper.copy(running.state, source.state, ready[source])
            running.cached = ready[source]
        return True

    def _may_share(self, running: _Running) -> bool:
        return self._stepper.can_resume and running.generation.encoder_feed is None

    def _lacking(self, running: _Running, room: int) -> list[Piece]:
        """About so many of the tokens that its cache lacks."""
        state, tokens, start = running.state, running.tokens, running.cached
        stop, prompt = len(tokens), len(running.prompt)
        if stop > self._short_length:  # All up to the first token past it becomes the prompt.
            prompt = max(prompt, self._short_length + 1)
            start = start if start >= prompt else 0
        if start + room + _LEAST_PIECE <= prompt:
            return [Piece(state, start, tokens[start : start + room], 0)]
        answer = Piece(state, max(start, prompt), tokens[max(start, prompt) :], 1).singly()
        if start >= prompt:
            return answer
        return [Piece(state, start, tokens[start:prompt], int(not answer)), *answer]

    def _extend(self, running: _Running, rows: Array) -> bool:
        """Whether it goes on. A row of logits counts if the guess before it was right."""
        generation = running.generation
        for logits, guess in zip(rows, [*running.guessed, None], strict=True):
            chosen = generation.choose(logits)
            if chosen is None:
                return False
            tokens = list(map(int, chosen if isinstance(chosen, Sequence) else [chosen]))
            assert tokens
            running.tokens += tokens[: running.left]
            generation.tokens += tokens[: running.left]
            if tokens != [guess] or not running.left:
                break
            running.cached += 1
        return running.left > 0

    def _bytes_of(self, sequences: Iterable[_Running], growth: int) -> int:
        size = self._stepper.cache_bytes
        return sum(size(x.state, len(x.tokens) + min(growth, x.left - 1)) for x in sequences)

    def _follow_memory(self) -> None:
        self._steps += 1
        if self._free_bytes and not self._steps % _STEPS_PER_LOOK:
            size = self._stepper.cache_bytes
            held = sum(size(x.state, x.cached) for x in (*self._ended, *self._running))
            if held > _SMALL_SHARE * self._cache_bytes or self._bound < self._cache_bytes / 2:
                self._bound = min(self._cache_bytes, (self._free_bytes() + held) // 2)

    def _make_room(self) -> None:
        growth = 2 * self._stepper.cheap_tokens
        while (needed := self._bytes_of((*self._ended, *self._running), growth)) > self._bound:
            if self._ended:
                self._ended.popleft()
            elif len(self._running) > 1:
                self._waiting.appendleft(self._running.pop().generation)
            elif needed > self._cache_bytes:
                raise self._too_long(len(self._running[0].tokens))
            else:
                return

    def _admit(self) -> None:
        stepper = self._stepper
        while self._waiting and len(self._running) < stepper.most_sequences:
            generation = self._waiting[0]
            tokens = [*map(int, generation.prompt), *generation.tokens]
            capacity = len(generation.prompt) + generation.most_new_tokens
            if self._running:
                # Its encoder has not run, so it is taken to be like its neighbour's.
                like = self._running[-1].state
                needs = stepper.cache_bytes(like, min(capacity, len(tokens) + _EXPECTED_TOKENS))
                if self._bytes_of(self._running, _EXPECTED_TOKENS) + needs > self._bound:
                    return
            # However far off its limit is, a sequence cannot outgrow the bound.
            each = stepper.cache_bytes(None, 1) - stepper.cache_bytes(None, 0)
            capacity = min(capacity, self._cache_bytes // max(1, each) + 1)
            state = stepper.open(capacity, generation.encoder_feed)
            prompt = np.array(generation.prompt, np.int64)
            self._running.append(_Running(self._waiting.popleft(), state, prompt, tokens))

    def _too_long(self, tokens: int) -> InputError:
        return InputError(
            f"the cache for a sequence of {tokens:,} tokens is larger than the "
            f"{self._cache_bytes / 1e6:,.0f} MB that all caches may take",
            hint="shorten the prompt or the answer, or run it with more memory",
        )
