"""Every candidate of every kernel, at every vector width, against NumPy in float64."""

import re

import numpy as np
import pytest
from backends.cpu.programs import load, run
from encoders import Builder, assert_close, encoder, on_ort, tokens
from onnx import TensorProto

from shoal.backends.cpu import kernels
from shoal.backends.cpu.execution.program import Choices
from shoal.backends.cpu.language import Cpu, compile_module
from shoal.backends.cpu.threads.runtime import functions
from shoal.backends.cpu.tuning.workload import RegionWorkload
from shoal.base.cache import digest
from shoal.ir import steps
from shoal.plan.planner import make_plan
from shoal.runtime.boundary.feeds import bind


def check_candidates(model, kind, cpu, cases, some=slice(None)):
    """`cases` are pairs of a feed and the right answer. The model is one kernel."""
    default = load(model, cpu)
    (operation,) = default.region.operations
    assert type(operation) is kind
    for config in kernels.candidates(operation, cpu)[some]:
        program = default.under(Choices((config,), chunk=0))
        for feed, expected in cases:
            for alone in (False, True):
                assert_close(run(program, feed, alone), expected.astype(np.float32))
            sizes = {}
            bind(program.region.inputs, feed, sizes)
            if config:  # The tuner's own check finds writes outside the buffers.
                assert RegionWorkload(program, feed, sizes).verify(program, 0).failure is None


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("depth", "columns", "some"),
    [(1030, 67, slice(None)), (1, 1, slice(1)), (7, 192, slice(0, None, 3)), (4100, 5, slice(1))],
)
def test_linear(cpu, depth, columns, some):
    b = Builder()
    weights, bias = b.normal(depth, columns), b.normal(columns)
    x, residual = b.input("x", ["rows", depth]), b.input("residual", ["rows", columns])
    model = b.model(y=b.Add(b.Relu(b.Add(b.MatMul(x, weights), bias)), residual))
    cases = []
    for rows in (*range(1, 14), 97, 271, 541):
        x, residual = normal(b.random, rows, depth), normal(b.random, rows, columns)
        product = np.einsum("ik,kj->ij", x.astype(np.float64), weights)
        cases.append(({"x": x, "residual": residual}, np.maximum(product + bias, 0) + residual))
    check_candidates(model, steps.Linear, cpu, cases, some)


@pytest.mark.parametrize("gathers", [False, True])
def test_a_long_epilogue_takes_rows_side_by_side(cpu, gathers):
    b = Builder()
    x, ids = b.input("x", ["rows", 20]), b.input("ids", ["rows"], TensorProto.INT64)
    weights, table = b.normal(20, 37), b.normal(9, 37)
    addend = b.Gather(table, ids) if gathers else table[0]
    program = load(b.model(y=b.Tanh(b.Add(b.MatMul(x, weights), addend))), cpu)
    assert program.choices.configs[-1].together
    for rows in (1, 5, 6, 40):
        feed = {"x": normal(b.random, rows, 20), "ids": b.random.integers(9, size=rows) * gathers}
        expected = np.tanh(feed["x"] @ weights + table[feed["ids"]])
        assert_close(run(program, feed), expected.astype(np.float32))


@pytest.mark.parametrize("turned", [False, True])
def test_matmul(cpu, turned):
    b = Builder()
    left = b.input("a", ["n", "rows", 32 if turned else "depth"])
    right = b.input("b", ["n", "columns", 32] if turned else ["n", "depth", "columns"])
    model = b.model(
        y=b.Neg(b.MatMul(left, b.Transpose(right, perm=[0, 2, 1]) if turned else right))
    )
    cases = []
    for n, rows, depth, columns in [
        (1, 1, 1, 1),
        (2, 401, 3, 65),
        *b.random.integers(1, 40, (8, 4)),
    ]:
        depth = 32 if turned else depth
        x, y = normal(b.random, n, rows, depth), normal(b.random, n, depth, columns)
        feed = {"a": x, "b": y.swapaxes(1, 2).copy() if turned else y}
        cases.append((feed, -x.astype(np.float64) @ y))
    check_candidates(model, steps.MatMul, cpu, cases)


def test_matmul_of_one_row(cpu):
    b, random = Builder(), np.random.default_rng(0)
    model = b.model(y=b.MatMul(b.input("a", [2, 1, "k"]), b.input("b", [2, "k", "n"])))
    feeds = [{"a": normal(random, 2, 1, 9), "b": normal(random, 2, 9, n)} for n in (3, 128, 150)]
    check_candidates(model, steps.MatMul, cpu, [(x, x["a"] @ x["b"]) for x in feeds], slice(0, 1))


@pytest.mark.parametrize(("depth", "width", "some"), [(32, 32, slice(None)), (5, 70, slice(0, 2))])
def test_attention(cpu, depth, width, some):
    b = Builder()
    q, k = b.input("q", ["n", "queries", depth]), b.input("k", ["n", "keys", depth])
    v, mask = b.input("v", ["n", "keys", width]), b.input("mask", ["n", 1, "keys"])
    scores = b.Add(b.Mul(b.MatMul(q, b.Transpose(k, perm=[0, 2, 1])), 0.25), mask)
    model = b.model(y=b.MatMul(b.Softmax(scores), v))
    cases = []
    for n, queries, keys in [
        (1, 1, 1),
        (1, 131, 129),
        (13, 2, 64),
        *b.random.integers(1, 40, (8, 3)),
    ]:
        q, k = normal(b.random, n, queries, depth), normal(b.random, n, keys, depth)
        v, mask = normal(b.random, n, keys, width), normal(b.random, n, 1, keys)
        mask[..., 1::3] = -np.inf
        expected = softmax(q.astype(np.float64) @ k.swapaxes(1, 2) / 4 + mask) @ v
        cases.append(({"q": q, "k": k, "v": v, "mask": mask}, expected))
    check_candidates(model, steps.Attention, cpu, cases, some)


def test_attention_of_grouped_heads_under_masks_that_hide_either_end(cpu):
    b = Builder()
    q, mask = b.input("q", ["n", 3, "queries", 24]), b.input("mask", ["n", 1, "queries", "keys"])
    k, v = b.input("k", ["n", 1, "keys", 24]), b.input("v", ["n", 1, "keys", 136])
    scores = b.Add(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), mask)
    model, cases = b.model(y=b.MatMul(b.Softmax(scores), v)), []
    for queries, keys, window in [(1, 150, 9), (2, 70, 70), (90, 90, 90), (37, 500, 20)]:
        q, k, v = (
            normal(b.random, 2, *s) for s in [(3, queries, 24), (1, keys, 24), (1, keys, 136)]
        )
        before = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        hidden = np.stack([(before < 0) | (before >= window)] * 2)[:, None]
        hidden[1, ..., : keys // 3] = True  # Padding, which leaves some rows nothing to see.
        mask = np.where(hidden, np.finfo("float32").min, 0).astype("float32")
        expected = softmax(q.astype(np.float64) @ k.swapaxes(2, 3) + mask) @ v
        cases.append(({"q": q, "k": k, "v": v, "mask": mask}, expected))
    check_candidates(model, steps.Attention, cpu, cases, slice(0, 2))


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


ROWWISE = {
    "map": (steps.Map, lambda b, x: b.Tanh(b.Transpose(x)), lambda x: np.tanh(x.T)),
    "max": (steps.Reduce, lambda b, x: b.ReduceMax(x, [1]), lambda x: x.max(1, keepdims=True)),
    "sum": (steps.ReduceColumns, lambda b, x: b.ReduceSum(x, [0]), lambda x: x.sum(0)[None]),
    "cumsum": (steps.CumSum, lambda b, x: b.CumSum(b.Abs(x), 1), lambda x: abs(x).cumsum(1)),
    "softmax": (steps.Softmax, lambda b, x: b.Softmax(x), softmax),
    "norm": (steps.Norm, lambda b, x: b.LayerNormalization(x, [1.0]), layer_norm),
}


@pytest.mark.parametrize("name", ROWWISE)
def test_rowwise(cpu, name):
    kind, spell, reference = ROWWISE[name]
    b = Builder()
    model = b.model(y=spell(b, b.input("x", ["rows", "width"])))
    shapes = [(1, 1), (3, 4099), (600, 17), (2, 64), *b.random.integers(1, 40, (8, 2))]
    arrays = [normal(b.random, *shape) for shape in shapes]
    check_candidates(model, kind, cpu, [({"x": x}, reference(x.astype(float))) for x in arrays])


def test_a_whole_encoder(cpu):
    model = encoder("decomposed")
    program = load(model, cpu)
    for feed in (tokens(1, 1), tokens(3, 19), tokens(24, 50)):
        assert_close(run(program, feed), on_ort(model, feed)[0])


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Cpu("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 4, 32), r"fmla\s+v\d+\.4s"),
        (Cpu("x86_64-unknown-linux-gnu", "haswell", "", 8, 16), r"vfmadd\w+\s.*%ymm"),
        (Cpu("x86_64-unknown-linux-gnu", "icelake-server", "", 16, 32), r"vfmadd\w+\s.*%zmm"),
    ],
    ids=["neon", "avx2", "avx512"],
)
@pytest.mark.long
def test_compiles_for_other_processors(target, instruction):
    (region,) = make_plan(encoder(width=64), digest).regions
    assert b"pthread_cond_wait" in compile_module(functions(target), target, assembly=True)
    for operation in region.operations:
        kernel = kernels.build(operation, kernels.candidates(operation, target)[0], target)
        listing = compile_module([kernel], target, assembly=True).decode()
        if isinstance(operation, steps.Linear | steps.Attention):
            assert len(re.findall(instruction, listing)) > 60
