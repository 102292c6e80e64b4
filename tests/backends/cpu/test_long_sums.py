"""Sums of equal terms, whose roundings all fall the same way, in every kernel that accumulates."""

import numpy as np
import pytest
from backends.cpu.programs import load, run
from encoders import Builder
from onnx import helper

from shoal.backends.cpu import kernels
from shoal.backends.cpu.execution.program import Choices
from shoal.backends.cpu.language import host

TENTH = float(np.float32(0.1))


def tenths(*shape):
    return np.full(shape, TENTH, np.float32)


def check(model, feed, expected, some=slice(1), cpu=None):
    """For `some` of the candidates of each operation."""
    cpu = cpu or host()
    default = load(model, cpu)
    for i, operation in enumerate(default.region.operations):
        for config in kernels.candidates(operation, cpu)[some]:
            configs = list(default.choices.configs)
            configs[i] = config
            actual = run(default.under(Choices(tuple(configs))), feed)
            np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), rtol=5e-5)


@pytest.mark.parametrize(
    ("depth", "some"), [(50_000, slice(None)), (50_021, slice(1)), (1_000_000, slice(1))]
)
@pytest.mark.long
def test_constant_weights(depth, some):
    b = Builder()
    model = b.model(y=b.MatMul(b.input("x", ["rows", depth]), tenths(depth, 3)))
    rows = np.arange(1, 8, dtype=np.float32)[:, None]
    check(model, {"x": rows.repeat(depth, 1)}, rows * depth * TENTH, some)


def test_long_products_of_varied_numbers(cpu):
    b = Builder()
    weights = b.random.random((6000, 70), np.float32)
    model = b.model(y=b.MatMul(b.input("x", ["rows", 6000]), weights))
    for rows in (1, 29):
        x = b.random.random((rows, 6000), np.float32)
        check(model, {"x": x}, x.astype(float) @ weights, cpu=cpu)


@pytest.mark.parametrize("depth", [4096, 4097, 300_001])
def test_computed_matrices(depth):
    b = Builder()
    model = b.model(y=b.MatMul(b.input("a", ["rows", "depth"]), b.input("b", ["depth", 2])))
    rows = np.arange(1, 8, dtype=np.float32)[:, None] / 8
    feed = {"a": rows.repeat(depth, 1), "b": tenths(depth, 2)}
    check(model, feed, rows * depth * TENTH)


@pytest.mark.parametrize(("level", "rows"), [(0, 1), (0, 5), (4, 5)])
def test_packed_weights(level, rows):
    b, blocks = Builder(), 20_000
    y = b.MatMulNBits(
        *(b.input("x", ["n", 16 * blocks]), np.full((1, blocks, 8), 0x99, np.uint8)),
        tenths(1, blocks),
        K=16 * blocks,
        N=1,
        bits=4,
        block_size=16,
        accuracy_level=level,
        domain="com.microsoft",
    )
    model = b.model(y=y)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    check(model, {"x": np.ones((rows, 16 * blocks), np.float32)}, 16 * blocks * TENTH)


def test_attention_over_many_keys():
    b, keys = Builder(), 200_000
    q, k, v = b.input("q", [1, 2, 1]), b.input("k", [1, 1, "keys"]), b.input("v", [1, "keys", 3])
    model = b.model(y=b.MatMul(b.Softmax(b.MatMul(q, k)), v))
    feed = {"q": tenths(1, 2, 1), "k": tenths(1, 1, keys), "v": tenths(1, keys, 3)}
    feed["k"][..., 0] = 20
    check(model, feed, TENTH)


WINDOWS = {
    "many channels": ((6000, 3, 3), lambda b, x: b.Conv(x, np.ones((1, 6000, 3, 3))), 54_000),
    "depthwise": (
        (2, 250, 200),
        lambda b, x: b.Conv(x, np.ones((2, 1, 250, 200)), group=2),
        50_000,
    ),
    "pool": ((2, 250, 200), lambda b, x: b.AveragePool(x, kernel_shape=[250, 200]), 1),
    "global pool": ((2, 1, 500_000), lambda b, x: b.GlobalAveragePool(x), 1),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_large_windows(name):
    (shape, spell, terms), b = WINDOWS[name], Builder()
    model = b.model(y=spell(b, b.input("x", [1, *shape])))
    check(model, {"x": tenths(1, *shape)}, terms * TENTH)


def standardised(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


ROWS = {
    "sum": (lambda b, x: b.ReduceSum(x), np.sum),
    "columns": (lambda b, x: b.ReduceSum(b.Reshape(x, [-1, 1]), [0]), np.sum),
    "squares": (lambda b, x: b.ReduceSumSquare(x), lambda x: np.square(x).sum()),
    "log of powers": (lambda b, x: b.ReduceLogSumExp(x), lambda x: np.log(np.exp(x).sum())),
    "running": (lambda b, x: b.CumSum(x, 0), np.cumsum),
    "softmax": (lambda b, x: b.Softmax(x), lambda x: np.exp(x) / np.exp(x).sum()),
    "norm": (lambda b, x: b.LayerNormalization(x, [1.0]), standardised),
}


@pytest.mark.parametrize("name", ROWS)
def test_long_rows(name):
    (spell, reference), b = ROWS[name], Builder()
    x = tenths(6_000_003 if name == "columns" else 1_000_003)
    x[0] = 2
    check(b.model(y=spell(b, b.input("x", ["n"]))), {"x": x}, reference(x.astype(float)))


def test_a_forest_of_very_many_trees():
    b, trees = Builder(), 20_000
    numbers = np.arange(trees)
    y = b.TreeEnsembleRegressor(
        b.input("x", ["rows", 1]),
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_treeids=numbers.repeat(3),
        nodes_nodeids=[0, 1, 2] * trees,
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"] * trees,
        nodes_featureids=[0] * 3 * trees,
        nodes_values=[0.0] * 3 * trees,
        nodes_truenodeids=[1, 0, 0] * trees,
        nodes_falsenodeids=[2, 0, 0] * trees,
        target_treeids=numbers.repeat(2),
        target_nodeids=[1, 2] * trees,
        target_ids=[0] * 2 * trees,
        target_weights=[-TENTH, TENTH] * trees,
    )
    model = b.model(y=y)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    x = np.resize(np.float32([-1, 1, 1]), (19, 1))
    check(model, {"x": x}, x * trees * TENTH, slice(3))
