"""Skipping the zeros after a ReLU changes no bit of the result."""

from dataclasses import replace

import numpy as np
import pytest
from backends.cpu.programs import load, run
from backends.cpu.test_storage import rounded
from encoders import Builder, assert_close, on_ort

from shoal.backends.cpu.execution.program import Choices
from shoal.backends.cpu.tuning.workload import RegionWorkload


def after_relu(weights):
    b = Builder()
    rows, residual = (
        b.Relu(b.input("x", ["n", len(weights)])),
        b.input("r", ["n", weights.shape[1]]),
    )
    return b.model(y=b.Add(b.MatMul(rows, weights), residual))


def skipping(program, per_cent):
    *others, last = program.choices.configs
    assert last.sparse
    return program.under(Choices((*others, replace(last, sparse=per_cent)), chunk=0))


@pytest.mark.parametrize(
    ("depth", "columns", "storage"),
    [
        (323, 147, ""),
        (256, 64, "bfloat16"),
        pytest.param(128, 160, "float16", marks=pytest.mark.long),
        pytest.param(4610, 70, "", marks=pytest.mark.long),
    ],
)
def test_linear(cpu, depth, columns, storage):
    random = np.random.default_rng(0)
    weights = random.standard_normal((depth, columns), np.float32) / 16
    model = after_relu(rounded(weights, storage) if storage else weights)
    program = load(model, cpu)
    never, always = skipping(program, 0), skipping(program, 101)
    for rows, shift in [(1, 2), (3, -9), (5, 9), (230, 0), (41, 1.5)]:
        x = random.standard_normal((rows, depth), np.float32) - np.float32(shift)
        feed = {"x": x, "r": random.standard_normal((rows, columns), np.float32)}
        assert_close(run(program, feed), on_ort(model, feed)[0])
        if rows == 41:
            assert RegionWorkload(always, feed, {"n": rows}).verify(always, 1).failure is None
            x[3, -1], x[4, 0], x[5], x[6] = np.nan, np.inf, 1, 0
        for alone in (False, True):
            assert np.array_equal(run(always, feed, alone), run(never, feed), equal_nan=True)


def test_convolution(cpu):
    b = Builder()
    x = b.Relu(b.Transpose(b.input("x", ["n", 9, 7, 64]), perm=[0, 3, 1, 2]))
    y = b.Conv(x, b.normal(128, 32, 2, 2), group=2, strides=[2, 1], pads=[1, 0, 0, 1])
    model = b.model(y=b.Transpose(y, perm=[0, 2, 3, 1]))
    program, feed = load(model, cpu), {"x": b.random.standard_normal((2, 9, 7, 64), np.float32) - 1}
    assert_close(run(program, feed), on_ort(model, feed)[0])
    assert np.array_equal(run(skipping(program, 101), feed), run(skipping(program, 0), feed))


def test_a_zero_times_an_infinite_weight_stays_nan(cpu):
    weights = np.ones((128, 64), np.float32)
    weights[5, 7] = np.inf
    feed = {"x": -np.ones((4, 128), np.float32), "r": np.zeros((4, 64), np.float32)}
    y = run(load(after_relu(weights), cpu), feed)
    assert np.array_equal(np.isnan(y), np.tile(np.arange(64) == 7, (4, 1)))
