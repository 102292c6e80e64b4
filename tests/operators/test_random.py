"""Random numbers. They cannot be seeded, so each bound is passed in all but 1 run in 10⁹."""

import math

import numpy as np
import pytest
from plan.support import Case, on_plan, plan_of, unoptimised

from shoal.runtime.engine import Engine

COUNT = 200_003


@pytest.mark.parametrize(
    ("op_type", "attributes", "distribution"),
    [
        (
            "RandomNormalLike",
            {"mean": 2.0, "scale": 3.0},
            lambda x: math.erfc((2 - x) / 3 / math.sqrt(2)) / 2,
        ),
        ("RandomUniformLike", {"low": -1.0, "high": 4.0}, lambda x: np.clip((x + 1) / 5, 0, 1)),
        ("Bernoulli", {}, lambda x: 0 if x < 0 else 0.75 if x < 1 else 1),
    ],
)
def test_distribution(op_type, attributes, distribution):
    c = Case()
    x = c.given("n", values=[0.25])
    model = c.giving(*(getattr(c, op_type)(x, **attributes) for _ in range(2)))
    first, second = on_plan(Engine(model, threads=2), c.feed(n=COUNT))
    for limit in np.linspace(-8, 12, 81):
        assert abs((first <= limit).mean() - distribution(limit)) < 0.008
    for a, b in [(first, second), *((first[lag:], first[:-lag]) for lag in (1, 8, 8192))]:
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.016


def test_every_call_and_row_gets_new_numbers_but_one_draw_serves_a_whole_batch():
    c = Case()
    x = c.MatMul(c.given("n", 8, values=[0]), c.normal(8, 8))
    noisy = c.Add(x, c.RandomNormalLike(x)), c.Add(x, c.RandomUniform(shape=[8]))
    engine = Engine(c.giving(*noisy), threads=2)
    runs = [engine.run(c.feed(n=rows)) for rows in (2, 2, 2, 2, 5000)]
    assert not engine.plan.notes and not engine.report.calls.off_plan
    own, shared = (np.concatenate(each) for each in zip(*runs, strict=True))
    assert len(np.unique(own, axis=0)) == len(own)
    assert len(np.unique(shared, axis=0)) == len(runs)


def test_tuning_keeps_the_numbers_new():
    c = Case()
    x = c.MatMul(c.given("n", 8), c.normal(8, 8))
    engine, feed = Engine(c.giving(c.Add(x, c.RandomNormalLike(x))), threads=1), c.feed(n=9)
    engine.tune([feed], 0.5)
    assert not np.array_equal(engine.run(feed)[0], engine.run(feed)[0])


def test_a_seed_keeps_the_numbers_of_onnx_runtime():
    c = Case()
    model = c.giving(c.RandomNormalLike(c.MatMul(c.given("n", 64), c.normal(64, 64)), seed=3.0))
    assert "seed" in plan_of(model).notes[0]
    engine, reference, feed = Engine(model, threads=1), unoptimised(model), c.feed(n=2)
    for _ in range(3):
        np.testing.assert_array_equal(engine.run(feed)[0], reference.run(None, feed)[0])
