import numpy as np
import pytest

from shoal.tasks.generate.decoding.sampling import Sampler
from shoal.tasks.generate.decoding.settings import Decoding

DRAWS = 2000


def chances(scores, decoding):
    order = np.argsort(-scores)[: decoding.top_k or None]
    weights = np.exp((scores[order].astype(float) - scores.max()) / decoding.temperature)
    before = (weights.cumsum() - weights) / weights.sum()
    weights *= (before < max(decoding.top_p, 1e-9)) & (weights >= decoding.min_p)
    return np.bincount(order, weights / weights.sum(), len(scores))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 0, "temperature": 0.7},
        {"top_k": 0, "top_p": 0.4},
        {"top_k": 0, "top_p": 0.9, "temperature": 2},
        {"top_k": 9, "top_p": 0.7},
        {"top_k": 900, "min_p": 0.2},
        {"top_p": 0},
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(settings):
    scores = np.random.default_rng(0).normal(0, 2, 1001).astype(np.float32)
    scores[::3] = -np.inf
    decoding = Decoding(**settings)
    expected, sampler = chances(scores, decoding), Sampler(decoding, seed=0, row=1)
    drawn = [sampler.draw(scores, scores.max()) for _ in range(DRAWS)]
    found = np.bincount(drawn, minlength=len(scores)) / DRAWS
    assert not found[expected == 0].any()
    for order in (np.argsort(expected), np.arange(len(scores))):
        assert np.abs((found - expected)[order].cumsum()).max() < 2 / np.sqrt(DRAWS)


@pytest.mark.parametrize("settings", [{"temperature": 1e-300}, {"temperature": 1e300, "top_k": 0}])
def test_a_banned_token_is_never_drawn_at_any_temperature(settings):
    scores = np.full(1000, -np.inf, np.float32)
    scores[[3, 999]] = 1, 2
    sampler = Sampler(Decoding(**settings), seed=0, row=1)
    assert {sampler.draw(scores, 2) for _ in range(20)} <= {3, 999}


def test_rounding_in_the_logits_changes_no_draw():
    random, decoding = np.random.default_rng(0), Decoding(top_k=0)
    scores = random.normal(size=50_000).astype(np.float32)
    scores[0] = 11
    rounded = scores + random.normal(0, 1e-4, len(scores)).astype(np.float32)
    one, other = Sampler(decoding, 0, 1), Sampler(decoding, 0, 1)
    assert all(one.draw(scores, 11) == other.draw(rounded, rounded.max()) for _ in range(100))
