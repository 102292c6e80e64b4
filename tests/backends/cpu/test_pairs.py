"""Winograd's inner product is as accurate as the plain sum, or else is not taken."""

import numpy as np
import pytest
from backends.cpu.programs import load, run
from backends.cpu.test_products import linear, x86
from encoders import Builder
from ml_dtypes import bfloat16
from plan.support import plan_of

from shoal.backends.cpu import kernels
from shoal.backends.cpu.execution.program import Choices
from shoal.backends.cpu.language import compile_module, host
from shoal.backends.cpu.tuning.workload import RegionWorkload
from shoal.ir import steps

DEPTH, COLUMNS = 264, 203
needs_x86 = pytest.mark.skipif(not host().has("fma"), reason="the kernel is for x86")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def paired_and_plain(model, cpu):
    program = load(model, cpu)
    (op,) = program.region.operations
    paired = next(config for config in kernels.candidates(op, cpu) if config.pairs)
    return [program.under(Choices((c,), chunk=0)) for c in (paired, kernels.trusted(op, cpu))]


def row_errors(y, x, weights):
    exact = x.astype(float) @ weights
    return np.linalg.norm(y - exact, axis=1) / np.linalg.norm(exact, axis=1)


def awkward_rows(depth):
    """Those that may take the identity, and those that must not."""
    x = normal(24, depth, seed=1)
    x[0], x[1], x[2], x[3], x[4] = x[0] * 1e8, x[1] * 1e-8, abs(x[2]), x[3] + 1000, 3
    x[5, :2] = 6
    x[12], x[13], x[14], x[15] = 0, np.eye(depth)[7] * 3, x[14] * 1e25, x[15] * 1e-25
    x[16:22, 9] = np.nan, np.inf, -np.inf, 1e6, 1e30, 3e38
    x[22] = np.resize([1, 1, 1, 1, 1, -1, 1, -1], depth)  # Its corrections all have one sign.
    x[23, 3:] = 0
    return x[:12], x[12:]


@needs_x86
@pytest.mark.parametrize(
    ("depth", "dtype"),
    [
        (DEPTH, "float32"),
        (DEPTH, "float16"),
        (DEPTH, bfloat16),
        pytest.param(6200, "float32", marks=pytest.mark.long),
    ],
)
def test_each_row_is_right_whatever_its_neighbours(depth, dtype):
    weights = normal(depth, COLUMNS) * np.geomspace(0.01, 0.1, COLUMNS)
    weights = weights.astype(dtype).astype(np.float32)
    paired, plain = paired_and_plain(linear(weights), host())
    suited, unsuited = awkward_rows(depth)
    x = np.concatenate([suited, unsuited])
    y, expected = run(paired, {"x": x}), run(plain, {"x": x})
    assert row_errors(y[:12], suited, weights).max() < 3e-6
    assert (y[:12] != expected[:12]).any(1).all()
    if depth == DEPTH:  # Longer sums are cut at other places.
        assert np.array_equal(y[12:], expected[12:], equal_nan=True)
    assert np.array_equal(np.isfinite(y), np.isfinite(expected))
    random = np.random.default_rng(2)
    for rows in (1, 1, 1, 2, 3, 4, 7, 33, 250):
        picks = random.integers(len(x), size=rows)
        for alone in (False, True):
            assert np.array_equal(run(paired, {"x": x[picks]}, alone), y[picks], equal_nan=True)
    feed = {"x": x[random.choice([*range(14)], 211)]}
    assert RegionWorkload(paired, feed, {"rows": 211}).verify(paired, 0).failure is None


@needs_x86
def test_large_values_that_meet_small_weights_get_the_plain_sum():
    sizes = np.where(np.arange(DEPTH) % 8 == 0, np.float32(1e5), 1)
    weights, x = normal(DEPTH, COLUMNS) / sizes[:, None], normal(9, DEPTH, seed=1) * sizes
    paired, plain = paired_and_plain(linear(weights), host())
    assert np.array_equal(run(paired, {"x": x}), run(plain, {"x": x}))


@needs_x86
def test_terms_of_one_sign_do_not_pile_up():
    weights, x = 1 + normal(1024, COLUMNS) / 4, normal(9, 1024, seed=1)
    paired, _ = paired_and_plain(linear(weights), host())
    x -= x.mean(1, keepdims=True)
    assert row_errors(run(paired, {"x": x}), x, weights).max() < 1e-5


def has_table(model):
    operations = plan_of(model).regions[0].operations
    return any(isinstance(op, steps.Linear) and op.pairing for op in operations)


def with_column(column):
    return np.column_stack([normal(DEPTH, COLUMNS), column])


@pytest.mark.parametrize(
    "weights",
    [
        np.rint(normal(DEPTH, COLUMNS) * 300),
        np.sign(normal(DEPTH, COLUMNS)) / 3,
        with_column(normal(DEPTH, seed=1) * 1e-3),
        with_column(normal(DEPTH, seed=1) * 1e3),
        with_column(np.eye(DEPTH)[5] * 17.3),
        with_column(np.resize([0, 1.3], DEPTH)),
        with_column(-normal(DEPTH, COLUMNS)[:, 8]),
        with_column(np.full(DEPTH, np.inf)),
        normal(DEPTH, COLUMNS) * 1e-20,
    ],
    ids=["whole", "signs", "small", "large", "selector", "sparse", "twins", "infinite", "tiny"],
)
def test_unsuited_weights_get_no_table(weights):
    assert not has_table(linear(weights))


@needs_x86
def test_bfloat16_weights_keep_every_bit_or_get_no_table():
    weights = normal(DEPTH, COLUMNS).astype(bfloat16).astype(np.float32)
    weights[0, :3] = 255 / 32, -255 / 32 * 2**-32, 0
    paired, _ = paired_and_plain(linear(weights), host())
    assert np.array_equal(run(paired, {"x": np.eye(DEPTH, dtype=np.float32)}), weights)
    weights[0, 1] /= 2
    assert not has_table(linear(weights))


def test_a_result_whose_rounding_would_show_gets_no_table():
    for last, expected in (("Tanh", True), ("Floor", False)):
        b = Builder()
        x = b.input("x", ["rows", DEPTH])
        # Two projections that are only viewed become one product.
        products = (b.MatMul(x, b.normal(DEPTH, COLUMNS)) for _ in range(2))
        first, second = (b.Reshape(each, b.constant([0, 7, 29])) for each in products)
        assert has_table(b.model(y=first, z=getattr(b, last)(second))) == expected


def test_compiles_for_avx512():
    (op,) = plan_of(linear(normal(DEPTH, COLUMNS))).regions[0].operations
    target = x86("znver4", 16, "avx512f")
    kernel = kernels.build(op, kernels.candidates(op, target)[0], target)
    assert b"vfnmadd231ps\t%zmm" in compile_module([kernel], target, assembly=True)
