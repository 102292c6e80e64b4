"""Decodes on generated kernels: all sequences in one native call, with caches that stay put."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.execution.program import Program
from shoal.backends.cpu.execution.sequences import SequenceProgram, SequenceRunner
from shoal.backends.cpu.kernels.products import pairs
from shoal.backends.cpu.kernels.products.blocking import Blocking
from shoal.base.memory import address_of, reserve
from shoal.base.sizes import evaluate
from shoal.errors import InputError
from shoal.ir.regions import CompiledRegion
from shoal.ir.steps import GaveUp, Tensor
from shoal.plan.explain import compiled_lines
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.decoding import roles
from shoal.runtime.decoding.roles import Array, CacheTensor
from shoal.runtime.decoding.stepper import Piece, Stepper
from shoal.runtime.model import Model

_NEW, _PAST, _WANTED = map(str, (roles.NEW, roles.PAST, roles.WANTED))
_CAPACITY, _ENCODER_LENGTH = map(str, (roles.CAPACITY, roles.ENCODER_LENGTH))
_LINE = 64
# Beyond so many, reading the weights is a small part of a step.
_MOST_SEQUENCES = 36
# Each of these brings a long cache of its own to read.
_MOST_WITH_ENCODER = 18
# A plain product takes so many rows in one pass over its weights.
_TILE_ROWS = 6


class CompiledDecoder:
    """What all steppers share. `cross` makes cross-attention's cache from the `encoder`'s output.

    `pieces` says how its step takes several tokens of a sequence: "any" number after any others,
    only a "whole" prompt, or "singly", each as a piece of its own in the same step.
    """

    def __init__(
        self,
        cache: Sequence[CacheTensor],
        step: Program,
        cross: Program | None,
        encoder: Model | None,
    ) -> None:
        self.cross, self.encoder, self.pieces = cross, encoder, "any"
        is_paired = any(isinstance(x, Blocking) and x.pairs for x in step.choices.configs)
        self.tile_rows = pairs.ROWS if is_paired else _TILE_ROWS
        most = _MOST_WITH_ENCODER if encoder else _MOST_SEQUENCES
        self.most_sequences = -(-most // self.tile_rows) * self.tile_rows
        self.growing = [each for each in cache if not each.is_cross]
        self.token_bytes = sum(each.bytes_at(1) for each in self.growing)
        by_token = {*roles.TOKENS, *roles.POSITIONS, *(each.past for each in self.growing)}
        self.fixed = [tensor for tensor in step.region.inputs if tensor.name not in by_token]
        self._states = [*(each.past for each in self.growing), *(each.name for each in self.fixed)]
        self.step = SequenceProgram(step, (_NEW, _WANTED), self._states)
        self.vocabulary: int = evaluate(step.region.outputs[0].shape[-1], {})

    def with_step(self, step: Program) -> "CompiledDecoder":
        """The same in another arithmetic. Either can go on from the other's states."""
        other = copy.copy(self)
        other.step = SequenceProgram(step, self.step.counts, self._states)
        return other

    def explain(self) -> Iterator[str]:
        shared = self.step.is_shared
        yield f"the decoder's step: sequences share {sum(shared)} of its {len(shared)} steps"
        yield f"  the cache takes {self.token_bytes:,} bytes a token; pieces: {self.pieces}"
        yield from compiled_lines(self.step.program.region)


@dataclass(frozen=True)
class CacheState:
    """`addresses` are those of the `growing` tensors, and then of the `fixed` ones."""

    growing: list[Array]
    fixed: list[Array]
    addresses: NDArray[np.int64]
    capacity: int
    encoder_length: int


class CompiledStepper(Stepper):
    def __init__(self, decoder: CompiledDecoder) -> None:
        self._decoder, self._runner = decoder, SequenceRunner(decoder.step)
        self.most_sequences, self.can_resume = decoder.most_sequences, decoder.pieces != "whole"
        self.cheap_tokens = decoder.tile_rows if self.can_resume else 1

    def open(self, capacity: int, encoder_feed: Feed | None) -> CacheState:
        decoder, found, length = self._decoder, {}, 1
        if decoder.encoder and encoder_feed:
            found = roles.from_encoder(encoder_feed, decoder.encoder.run(encoder_feed)[0])
            length = found[roles.ENCODED].shape[1]
            found |= self._cross_cache(found, length)
        fixed = list(_as_inputs(decoder.fixed, found, length).values())
        # Each tensor is followed by a spare line, or all would meet in one set of the CPU's cache.
        sizes = [-(-each.bytes_at(capacity) // _LINE) * _LINE + _LINE for each in decoder.growing]
        memory, starts = reserve(sum(sizes)), np.cumsum([0, *sizes]).tolist()
        growing = [
            np.ndarray(each.shape_at(capacity), each.dtype, memory.data, start)
            for each, start in zip(decoder.growing, starts, strict=False)
        ]
        addresses = np.array(list(map(address_of, growing + fixed)), np.int64)
        return CacheState(growing, fixed, addresses, capacity, length)

    def _cross_cache(self, found: dict[str, Array], length: int) -> dict[str, Array]:
        if not (cross := self._decoder.cross):
            return {}
        sizes = {_ENCODER_LENGTH: length, _NEW: 1}
        _check(cross.region, sizes, length)
        return cross.run(_as_inputs(cross.region.inputs, found, length), sizes)

    def cache_bytes(self, state: CacheState | None, tokens: int) -> int:
        fixed = sum(each.nbytes for each in state.fixed) if state else 0
        return fixed + tokens * self._decoder.token_bytes

    def copy(self, target: CacheState, source: CacheState, tokens: int) -> None:
        for each, to, of in zip(self._decoder.growing, target.growing, source.growing, strict=True):
            first = tuple(map(slice, each.shape_at(tokens)))
            to[first] = of[first]

    def step(self, pieces: Sequence[Piece]) -> Array:
        if self._decoder.pieces == "singly":
            pieces = [single for piece in pieces for single in piece.singly()]
        sizes, tokens, positions = [], list[int](), list[int]()
        region = self._decoder.step.program.region
        for state, past, new, wanted in pieces:
            # Kernels trust these.
            assert 0 <= wanted <= len(new) and 0 <= past < past + len(new) <= state.capacity
            sizes.append(
                {
                    _NEW: len(new),
                    _PAST: past,
                    _WANTED: wanted,
                    _CAPACITY: state.capacity,
                    _ENCODER_LENGTH: state.encoder_length,
                }
            )
            _check(region, sizes[-1], past + len(new))
            tokens += new
            positions += range(past, past + len(new))
        inputs = dict.fromkeys(roles.TOKENS, tokens) | dict.fromkeys(roles.POSITIONS, positions)
        try:
            logits = self._runner.run(sizes, [piece.state.addresses for piece in pieces], inputs)
        except GaveUp as error:
            hint = "check that the tokens are from the model's own tokenizer"
            raise InputError(f"the model cannot take these tokens: {error}", hint) from error
        return logits.reshape(-1, self._decoder.vocabulary)


def _check(region: CompiledRegion, sizes: dict[str, int], tokens: int) -> None:
    for guard in region.guards:
        if not guard.holds(sizes):
            raise InputError(
                f"the model cannot take {tokens:,} tokens, as it needs that {guard}",
                hint="shorten the prompt or the answer",
            )


def _as_inputs(tensors: Sequence[Tensor], found: dict[str, Array], length: int) -> dict[str, Array]:
    """What came from the encoder, as kernels take it."""
    for tensor in tensors:
        shape = tuple(evaluate(dim, {_ENCODER_LENGTH: length}) for dim in tensor.shape)
        if found[tensor.name].shape != shape or not length:
            raise InputError(
                f"the decoder takes {tensor.name!r} of shape {shape}, "
                f"but the encoder gave {found[tensor.name].shape}",
                hint="give the encoder one row, and use files of one export",
            )
    return {each.name: np.ascontiguousarray(found[each.name], each.dtype) for each in tensors}
