"""Draws a token as transformers would, with no sort of the vocabulary.

A draw is a race: the token whose weight is the largest multiple of its own exponential noise wins.
Unlike a search in running sums, this is moved by rounding in the logits only at a near tie. To need
little noise, blocks of neighbouring ids race first, and then the tokens of the block that won.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.tasks.generate.decoding.processors import Ids, Scores
from shoal.tasks.generate.decoding.settings import Decoding

_BLOCK = 256
# So many of the likeliest tokens usually hold the mass that top_p asks for.
_USUAL_NUCLEUS = 128
# Below this exponent a weight would be denormal, which is slow, and counts as 0.
_LEAST_EXPONENT = -80.0
_LOWEST = np.finfo(np.float32).min


class Sampler:
    """Its draws follow from the `seed` and the `row` alone."""

    def __init__(self, decoding: Decoding, seed: int, row: int) -> None:
        self._decoding = decoding
        # NumPy keeps a bit generator's stream the same in every release, but not a Generator's.
        self._bits = np.random.PCG64(np.random.SeedSequence(seed % 2**64, spawn_key=(row,)))

    def draw(self, scores: Scores, best: float) -> int:
        """`best` is the highest of the scores."""
        blocks = math.ceil(len(scores) / _BLOCK)
        uniform = ((self._bits.random_raw(blocks + _BLOCK) >> 12) + 0.5) * 2.0**-52
        luck = -1 / np.log(uniform)
        ids, weights = self._candidates(scores, best)
        if ids is None:
            sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
            first = int((sums * luck[:blocks]).argmax()) * _BLOCK
            own = weights[first : first + _BLOCK]
            return first + int((own * luck[blocks : blocks + len(own)]).argmax())
        block, place = np.divmod(ids, _BLOCK)
        winner = (np.bincount(block, weights, blocks) * luck[:blocks]).argmax()
        return int(ids[(weights * luck[blocks + place] * (block == winner)).argmax()])

    def _candidates(self, scores: Scores, best: float) -> tuple[Ids | None, NDArray[Any]]:
        """The tokens that race, or None for all, and their weights, of which the largest is 1."""
        d = self._decoding
        ids = _largest(scores, d.top_k) if 0 < d.top_k < len(scores) else None
        weights = _weights(scores if ids is None else scores[ids], best, d.temperature)
        if d.top_p < 1 or d.min_p:
            weights *= weights >= max(d.min_p, _nucleus_edge(weights, d.top_p))
        return ids, weights


def _weights(scores: Scores, best: float, temperature: float) -> Scores:
    with np.errstate(over="ignore"):
        exponents = (scores - best) * min(max(1 / temperature, 1e-30), 1e30)
    counts = exponents > _LEAST_EXPONENT
    weights: Scores = np.exp(exponents.clip(_LEAST_EXPONENT, 0, out=exponents), out=exponents)
    weights *= counts
    return weights


def _nucleus_edge(weights: Scores, top_p: float) -> float:
    """The least weight among the fewest tokens that have this share of the whole."""
    if top_p == 1:
        return 0.0
    needed = top_p * float(weights.sum())
    likeliest = weights[_largest(weights, _USUAL_NUCLEUS)]
    if likeliest.sum() < needed:
        # Those below this bound are too light, even all together, to be in it.
        likeliest = weights[weights >= (1 - top_p) * weights.sum() / len(weights)]
    falling = np.sort(likeliest)[::-1]
    last = int(falling.cumsum(dtype=float).searchsorted(needed))
    return float(falling[min(last, len(falling) - 1)])


def _largest(values: Scores, count: int) -> Ids:
    """The places of the `count` largest, and of any that tie with the last of them."""
    if count >= len(values):
        return np.arange(len(values))
    # The `count` largest maxima of groups are as many values, so none below them is wanted.
    groups = min(16 * count, len(values))
    maxima = values[: len(values) // groups * groups].reshape(-1, groups).max(axis=0)
    bound = max(np.partition(maxima, -count)[-count], _LOWEST)
    places = (values >= bound).nonzero()[0]
    near = values[places]
    return places[near >= np.partition(near, -count)[-count]] if len(near) > count else places
