"""Decodes on any `Model`, a sequence at a time: the past goes in, and the present comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from shoal.model.signature import numpy_dtype
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.decoding.roles import (
    ENCODED,
    LOGITS,
    Array,
    CacheTensor,
    from_encoder,
    token_feed,
)
from shoal.runtime.decoding.stepper import Piece, Stepper
from shoal.runtime.model import Model


@dataclass
class _State:
    """Inputs of the decoder by name: those from the encoder, and the cache."""

    inputs: dict[str, Array] = field(default_factory=dict)


class PlainStepper(Stepper):
    """`first` runs a sequence's first step, and may be the same model as `step`."""

    # They gain nothing from each other, but a short answer need not wait for a long one.
    most_sequences = 4
    can_resume = False
    cheap_tokens = 1

    def __init__(
        self, cache: Sequence[CacheTensor], step: Model, first: Model, encoder: Model | None
    ) -> None:
        self._cache, self._step, self._first, self._encoder = cache, step, first, encoder

    def open(self, capacity: int, encoder_feed: Feed | None) -> _State:
        state = _State()
        if self._encoder and encoder_feed:
            state.inputs |= from_encoder(encoder_feed, self._encoder.run(encoder_feed)[0])
        return state

    def cache_bytes(self, state: _State | None, tokens: int) -> int:
        encoded = state.inputs[ENCODED].shape[1] if state and self._encoder else 0
        return sum(each.bytes_at(encoded if each.is_cross else tokens) for each in self._cache)

    def copy(self, target: _State, source: _State, tokens: int) -> None:
        raise AssertionError("it cannot resume")

    def step(self, pieces: Sequence[Piece]) -> Array:
        rows = [self._last_logits(state, past, tokens) for state, past, tokens, _ in pieces]
        return np.array([x for x, piece in zip(rows, pieces, strict=True) if piece.wanted], "f4")

    def _last_logits(self, state: _State, past: int, tokens: Sequence[int]) -> Array:
        model = self._step if past else self._first
        if not past:
            state.inputs |= {each.past: np.zeros(each.shape, each.dtype) for each in self._cache}
        args = model.signature.inputs
        feed = token_feed(args, past, tokens)
        for arg in args:
            if arg.name not in feed:
                feed[arg.name] = state.inputs[arg.name].astype(numpy_dtype(arg), copy=False)
        changed = [each for each in self._cache if past == 0 or not each.is_cross]
        logits, *present = model.run(feed, [LOGITS, *(each.present for each in changed)])
        state.inputs.update(zip((each.past for each in changed), present, strict=True))
        last: Array = logits.reshape(-1, logits.shape[-1])[-1]
        return last
