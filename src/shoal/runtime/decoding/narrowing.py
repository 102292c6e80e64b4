"""Computes a decoder's products in narrower numbers, as far as a tolerance on its logits allows.

The error is measured on text that the model writes itself, since that needs no tokenizer, and is
the same for every job and worker. Its size hardly varies from token to token, but that of the
logits does. So a token whose logits are small is doubtful, and is computed exactly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from shoal.backends.cpu.execution.program import Choices
from shoal.backends.cpu.kernels.products.number_formats import MOST_NARROW_DEPTH
from shoal.backends.cpu.loading.objects import cache_key
from shoal.ir.regions import CompiledRegion, Plan
from shoal.ir.steps import Linear
from shoal.plan.narrowed import float_products, with_arithmetics
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.decoding.compiled import CacheState, CompiledDecoder, CompiledStepper
from shoal.runtime.decoding.roles import Array
from shoal.runtime.decoding.stepper import Piece, Stepper
from shoal.runtime.model import RunReport
from shoal.runtime.tolerance.precision import worst_error

# The arithmetics of the inner layers and of the output layer, from the most accurate down.
_LADDER = (("int16", "int16"), ("int16", "int8"), ("int8", "int8"))
_SAMPLES, _SAMPLE_TOKENS = 6, 48
# The shares of the tolerance that the samples may use up, and that a check may.
_ON_SAMPLES, _ON_CHECKS = 0.5, 0.85
# For each token that is computed exactly as well, so many are not.
_TOKENS_PER_CHECKED = 32
# Real text has shown up to 1.1 times the largest error of the samples.
_MARGIN = 1.5
# Beyond a first few, narrowing does not pay if more than one token in so many is computed again.
_FIRST_REDONE, _TOKENS_PER_REDONE = 1024, 4
_LEAST_COLUMNS = 16


@dataclass
class Narrowed:
    """`noise` is the largest norm that the error of a token's logits is expected to have.

    All steppers give `decoder` up for good once it `has_failed`.
    """

    decoder: CompiledDecoder
    tolerance: float
    noise: float
    description: str
    has_failed: bool = False
    tokens_to_check: int = 0
    tokens_to_redo: float = _FIRST_REDONE


def narrowed(exact: CompiledDecoder, digests: Sequence[str], tolerance: float) -> Narrowed | None:
    """None if no arithmetic keeps within the tolerance."""
    program = exact.step.program
    if exact.pieces != "any" or not _layers(program.region):
        return None
    cache, key = program.machine.cache, cache_key(program.machine.cpu, digests, "logits", tolerance)
    if (entry := cache.get_json("tuning", key)) is None:
        cache.put_json("tuning", key, entry := {"errors": list(_errors(exact, tolerance))})
    if not (errors := entry["errors"]):
        return None
    (inner, last), (error, noise) = _LADDER[len(errors) - 1], errors[-1]
    words = f"layers in {inner}, the output layer in {last}, worst error {error:.1e}"
    return Narrowed(_computed_in(exact, inner, last), tolerance, _MARGIN * noise, words)


def _layers(region: CompiledRegion) -> list[tuple[int, int]]:
    products = float_products(Plan((), (region,), ())).items()
    return [
        layer
        for layer, op in products
        if isinstance(op, Linear) and op.columns >= _LEAST_COLUMNS and op.depth <= MOST_NARROW_DEPTH
    ]


def _computed_in(exact: CompiledDecoder, inner: str, last: str) -> CompiledDecoder:
    program = exact.step.program
    *others, output = _layers(program.region)
    arithmetics = dict.fromkeys(others, inner) | {output: last}
    [region] = with_arithmetics(Plan((), (program.region,), ()), arithmetics).regions
    assert isinstance(region, CompiledRegion)
    return exact.with_step(program.under(Choices.default(region, program.machine.cpu), region))


def _errors(exact: CompiledDecoder, tolerance: float) -> Iterator[tuple[float, float]]:
    """The worst relative and absolute one for each rung of the ladder, while the former fits."""
    stepper, random = CompiledStepper(exact), np.random.default_rng(0)
    states = [stepper.open(_SAMPLE_TOKENS, None) for _ in range(_SAMPLES)]
    texts = random.integers(exact.vocabulary, size=(_SAMPLES, 1)).tolist()
    for past in range(_SAMPLE_TOKENS - 1):
        pieces = [Piece(x, past, text[past:], 1) for x, text in zip(states, texts, strict=True)]
        for text, logits in zip(texts, stepper.step(pieces), strict=True):
            text.append(int((logits + random.gumbel(size=len(logits))).argmax()))
    pieces = [Piece(states[0], 0, text, len(text)) for text in texts]

    def compared(trial: Stepper, piece: Piece) -> tuple[Array, Array]:
        found, expected = trial.step([piece]), stepper.step([piece])
        return _norms(found - expected), _norms(expected)

    for inner, last in _LADDER:
        trial = CompiledStepper(_computed_in(exact, inner, last))
        noises, sizes = np.concatenate([compared(trial, piece) for piece in pieces], axis=1)
        if not (noises < _ON_SAMPLES * tolerance * sizes).all():
            return
        yield float((noises / sizes).max()), float(noises.max())


@dataclass
class _State:
    """It `is_exact` unless narrowed steps have written to its cache."""

    cache: CacheState
    tokens: list[int] = field(default_factory=list)
    is_exact: bool = True


class CheckedStepper(Stepper):
    """Runs narrowed, but computes doubtful tokens exactly, and now and then another as a check.

    That takes the whole sequence. If doubts are too many or a check fails, that step and all later
    ones are exact, with their caches made anew.
    """

    def __init__(self, exact: CompiledDecoder, narrowed: Narrowed, report: RunReport) -> None:
        self._exact, self._fast = CompiledStepper(exact), CompiledStepper(narrowed.decoder)
        self._narrowed, self._report = narrowed, report
        self.most_sequences, self.cheap_tokens = exact.most_sequences, self._fast.cheap_tokens
        self.can_resume = True
        self._checks = 0

    def open(self, capacity: int, encoder_feed: Feed | None) -> _State:
        return _State(self._exact.open(capacity, encoder_feed))

    def cache_bytes(self, state: _State | None, tokens: int) -> int:
        return self._exact.cache_bytes(state.cache if state else None, tokens)

    def copy(self, target: _State, source: _State, tokens: int) -> None:
        self._exact.copy(target.cache, source.cache, tokens)
        target.tokens, target.is_exact = source.tokens[:tokens], source.is_exact

    def step(self, pieces: Sequence[Piece]) -> Array:
        for state, past, tokens, _ in pieces:
            state.tokens[past:] = tokens
        plain = [piece._replace(state=piece.state.cache) for piece in pieces]
        if not self._narrowed.has_failed:
            for piece in pieces:
                piece.state.is_exact = False
            logits = self._fast.step(plain)
            if self._passes(pieces, logits):
                return logits
        for state, past, _, _ in pieces:
            if not state.is_exact and past:
                self._exact.step([Piece(state.cache, 0, state.tokens[:past], 0)])
            state.is_exact = True
        return self._exact.step(plain)

    def _passes(self, pieces: Sequence[Piece], logits: Array) -> bool:
        """Doubtful rows are replaced."""
        narrowed, tokens = self._narrowed, sum(len(piece.tokens) for piece in pieces)
        narrowed.tokens_to_check -= tokens
        narrowed.tokens_to_redo += tokens / _TOKENS_PER_REDONE
        ends = [
            (x.state, x.past + len(x.tokens) - i) for x in pieces for i in reversed(range(x.wanted))
        ]
        is_sure = narrowed.noise <= narrowed.tolerance * _norms(logits)
        for row in np.flatnonzero(~is_sure).tolist():
            narrowed.tokens_to_redo -= ends[row][1]
            if narrowed.tokens_to_redo < 0:
                return self._give_up("too many tokens were doubtful, so the rest is exact")
            logits[row] = self._exactly(*ends[row])
        if narrowed.tokens_to_check > 0 or not ends:
            return True
        row, self._checks = self._checks % len(ends), self._checks + 1
        error = worst_error([logits[row : row + 1]], [self._exactly(*ends[row])])
        narrowed.tokens_to_check = _TOKENS_PER_CHECKED * ends[row][1]
        if error <= _ON_CHECKS * narrowed.tolerance:
            self._report.error_seen = max(error, self._report.error_seen or 0.0)
            return True
        return self._give_up(
            f"a check found an error of {error:.1e} in the logits, so the rest is exact; "
            "tokens since the check before it may have been chosen past the tolerance"
        )

    def _exactly(self, state: _State, length: int) -> Array:
        return self._exact.step(
            [Piece(self._exact.open(length, None), 0, state.tokens[:length], 1)]
        )

    def _give_up(self, note: str) -> bool:
        self._narrowed.has_failed = True
        self._report.notes.append(note)
        return False


def _norms(rows: Array) -> Array:
    norms: Array = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return norms
