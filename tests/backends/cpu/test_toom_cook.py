"""Convolutions along one axis, in every candidate, and where their rounding would show."""

import numpy as np
import pytest
from backends.cpu.programs import load, run
from plan.support import Case, plan_of, unoptimised

from shoal.backends.cpu import kernels
from shoal.backends.cpu.execution.program import Choices
from shoal.backends.cpu.kernels.products.toom_cook import ToomCook
from shoal.backends.cpu.language import host
from shoal.ir import steps
from shoal.ir.parts import parts_of


def convolution(sizes, taps, channels=16, features=20, **attributes):
    c, groups = Case(), attributes.get("group", 1)
    filters = c.random.standard_normal((features * groups, channels, *taps))
    return c, c.giving(c.Conv(c.given("n", channels * groups, *sizes), filters, **attributes))


def programs(model, cpu):
    """One for each number of points."""
    program = load(model, cpu)
    defaults, operations = program.choices.configs, program.region.operations
    (i,) = (i for i, op in enumerate(operations) if isinstance(op, steps.Conv))
    options = [x for x in kernels.candidates(operations[i], cpu) if isinstance(x, ToomCook)]
    assert {x.points for x in options} == {6, 8, 10}
    for config in options[:3]:
        yield program.under(Choices((*defaults[:i], config, *defaults[i + 1 :])))


def worst_pixel(program, model, feed):
    (expected,) = unoptimised(model).run(None, feed)
    actual, tame = run(program, feed), np.isfinite(expected).all(1)
    np.testing.assert_array_equal(np.isfinite(actual).all(1), tame)
    with np.errstate(invalid="ignore"):
        errors, sizes = (abs(x).max(1)[tame] for x in (actual - expected, expected))
    return (errors / np.maximum(sizes, 1e-30)).max()


def test_every_vector_width(cpu):
    c, model = convolution(["t"], [11], 19, 150, pads=[15, 12], dilations=[3])
    for program in programs(model, cpu):
        for sizes in ({"n": 1, "t": 4}, {"n": 3, "t": 401}):
            assert worst_pixel(program, model, c.feed(**sizes)) < 3e-5


@pytest.mark.parametrize(
    ("sizes", "taps", "attributes"),
    [
        (["t"], [2], {}),
        (["t"], [3], {"strides": [2]}),
        (["t"], [19], {"strides": [3], "pads": [4, 2]}),
        (["t"], [32], {"group": 3, "pads": [16, 16]}),
        (["t", 5], [5, 1], {"pads": [2, 1, 0, 2], "strides": [1, 2]}),
        ([3, "t"], [1, 7], {"pads": [0, 3, 0, 3]}),
    ],
)
def test_geometry(sizes, taps, attributes):
    c, model = convolution(sizes, taps, **attributes)
    assert worst_pixel(next(programs(model, host())), model, c.feed(n=2, t=67)) < 3e-5


def test_each_output_is_as_accurate_as_its_own_window_allows():
    c, model = convolution(["t"], [7], pads=[3, 3])
    feed = c.feed(n=1, t=900)
    x = feed["x0"][0]
    x[3, [50, 101, 152, 203, 254]] = np.nan, np.inf, 3e30, 1e9, -9999
    x[:, 300:350] = 0
    x[:, 401:450] *= 1e-4
    x[:, 500:] *= np.exp(c.random.uniform(-9, 9, 40)).repeat(10)
    for program in programs(model, host()):
        assert worst_pixel(program, model, feed) < 5e-5


@pytest.mark.parametrize("is_by_hand", [False, True])
def test_it_is_the_default_unless_the_filters_are_made_by_hand(is_by_hand):
    c = Case()
    filters = c.random.standard_normal((16, 16, 7))
    y = c.Conv(c.given("n", 16, "t"), np.rint(9 * filters) if is_by_hand else filters)
    options = kernels.candidates(next(parts_of(plan_of(c.giving(y)), steps.Conv)), host())
    is_faster = [isinstance(x, ToomCook) for x in options]
    assert not any(is_faster) if is_by_hand else is_faster[0]
