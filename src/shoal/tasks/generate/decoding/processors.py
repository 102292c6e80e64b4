"""transformers' logits processors, for one sequence.

Each is given the decoder's tokens so far, with its prompt, and changes the scores in place. None
makes a pass over the vocabulary unless it forces a token.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shoal.tasks.generate.decoding.settings import Decoding, Tokens

Ids = NDArray[np.int64]
Scores = NDArray[np.float32]
Processor = Callable[[Ids, Scores], None]


def processors(decoding: Decoding, start: int, stop: int, source: Ids) -> Iterator[Processor]:
    """In transformers' order, for a sequence that grows from `start` tokens to at most `stop`.

    `source` is what the encoder reads, or a decoder's own prompt.
    """
    d = decoding
    if d.sequence_bias:
        yield _biased(d.sequence_bias)
    if d.encoder_repetition_penalty != 1:
        yield lambda _, scores: _penalise(1 / d.encoder_repetition_penalty, source, scores)
    if d.repetition_penalty != 1:
        yield partial(_penalise, d.repetition_penalty)
    if d.no_repeat_ngram_size:
        yield lambda tokens, scores: _ban_ngrams(d.no_repeat_ngram_size, tokens, tokens, scores)
    if d.encoder_no_repeat_ngram_size:
        yield partial(_ban_ngrams, d.encoder_no_repeat_ngram_size, source)
    if bad := [x for x in d.bad_words_ids if len(x) > 1 or x[0] not in d.eos_token_id]:
        yield _biased([(words, -np.inf) for words in bad])
    if least := d.min_length if d.min_new_tokens is None else start + d.min_new_tokens:
        yield _suppressed(d.eos_token_id, range(least))
    if d.forced_bos_token_id:
        yield partial(_force, d.forced_bos_token_id, 1)
    if d.forced_eos_token_id:
        yield partial(_force, d.forced_eos_token_id, stop - 1)
    if d.remove_invalid_values:
        yield _make_finite
    if d.suppress_tokens:
        yield _suppressed(d.suppress_tokens, range(stop))
    if d.begin_suppress_tokens:
        begin = start + (start == 1 and bool(d.forced_bos_token_id))
        yield _suppressed(d.begin_suppress_tokens, range(begin, begin + 1))


def _penalise(penalty: float, tokens: Ids, scores: Scores) -> None:
    seen = scores[tokens]
    scores[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)


def _ban_ngrams(size: int, source: Ids, tokens: Ids, scores: Scores) -> None:
    """Ban each token that would complete an n-gram which the `source` has."""
    count = len(source) - size + 1
    if count > 0 and len(tokens) >= size - 1:
        matches = np.ones(count, bool)
        for place, token in enumerate(tokens[len(tokens) - size + 1 :]):
            matches &= source[place : place + count] == token
        scores[source[size - 1 :][matches]] = -np.inf


def _biased(biases: Sequence[tuple[Tokens, float]]) -> Processor:
    """A sequence's bias goes to its last token, where the others have just come."""
    following: dict[Tokens, dict[int, float]] = {}
    for (*before, last), bias in biases:
        following.setdefault(tuple(before), {})[last] = bias
    lengths = set(map(len, following))

    def process(tokens: Ids, scores: Scores) -> None:
        for length in lengths:
            # transformers passes over a sequence that is longer than the tokens so far.
            if length < len(tokens):
                own = following.get(tuple(tokens[len(tokens) - length :].tolist()), {})
                scores[list(own)] += np.array(list(own.values()), np.float32)

    return process


def _suppressed(banned: Tokens, lengths: range) -> Processor:
    places = np.array(banned, np.intp)

    def process(tokens: Ids, scores: Scores) -> None:
        if len(tokens) in lengths:
            scores[places] = -np.inf

    return process


def _force(forced: Tokens, length: int, tokens: Ids, scores: Scores) -> None:
    if len(tokens) == length:
        scores.fill(-np.inf)
        scores[list(forced)] = 0


def _make_finite(tokens: Ids, scores: Scores) -> None:
    np.nan_to_num(scores, copy=False)
