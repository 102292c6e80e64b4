"""The generated kernels and cuDNN's graphs give ONNX Runtime's answers."""

from contextlib import suppress

import numpy as np
import pytest
from backends.cuda.models import STRICT, convolutional, on_gpu, relative_error, transformer
from plan.random_graphs import SIZES, RandomGraph
from plan.support import MS, Case, assert_same, plan_of, unoptimised

import shoal
from shoal.ir.steps import OutsidePlan

pytestmark = pytest.mark.filterwarnings(STRICT)
SPECIAL = [0.0, -0.0, 1.5, -2.5, 3e-39, 90.0, -200.0, np.inf, -np.inf, np.nan]


def unchecked(session, feed):
    """With no CPU behind it to fall back on."""
    engine = session._engine
    assert len(engine.runner.on_gpu) == len(engine.plan.regions) == 1
    values = engine.runner.unchecked().run(engine.info.boundary.feed(feed))
    return [values[output.name] for output in engine.signature.outputs]


def elementwise(c):
    x, n = c.given("n", 37, values=SPECIAL), c.given("n", 37, dtype="int64")
    unary = ("Exp", "Log", "Sqrt", "Tanh", "Erf", "Sigmoid", "Floor", "Ceil", "Abs", "Neg", "IsNaN")
    unary += ("Round", "Atan", "Softplus", "Elu")
    tame = c.given("n", 37)
    return [
        *(getattr(c, name)(x) for name in unary),
        c.Max(x, tame),
        c.Mod(tame, 0.75, fmod=1),
        c.Add(c.Gelu(tame), c.Mul(c.Gelu(c.Sin(tame), approximate="tanh"), c.Cos(tame))),
        c.Where(c.Not(c.Less(tame, 0.0)), c.Div(n, np.int64(3)), c.Cast(c.Mul(tame, 9.0), to=7)),
    ]


def halves(c):
    x, table = c.given("n", 9, dtype="float16"), c.normal(20, 9).astype(np.float16)
    y = c.Add(c.Gather(table, c.given("n", dtype="int64")), c.Cast(c.given("n", 9), to=10))
    return [c.MatMul(y, table.T.copy()), c.Concat(x, np.full((1, 9), 1.5, np.float16), axis=0)]


def rows(c):
    x, n = c.given("n", 3, 45), c.given("n", 45, dtype="int64")
    return [
        c.ReduceSum(x, [2]),
        c.ReduceMax(x, [1]),
        c.ReduceMin(x, [2]),
        c.CumSum(n, np.int64(1)),
        c.LayerNormalization(c.Add(x, 10.0), c.normal(45), c.normal(45)),
        c.Softmax(c.given("n", 2, values=[-np.inf, 1.0, 1e30])),
        c.Gather(x, c.given(4, dtype="int64", values=[-45, -1, 0, 44]), axis=2),
    ]


def windows(c):
    x = c.given("n", 4, 9, 11)
    return [
        c.Conv(
            x, c.normal(6, 2, 2, 3), group=2, strides=[2, 1], dilations=[1, 2], pads=[0, 2, 1, 1]
        ),
        c.Conv(x, c.normal(70, 4, 3, 3), c.normal(70), strides=[3, 3]),
        c.Conv(x, c.normal(4, 1, 3, 3), group=4, pads=[1] * 4),
        c.ConvTranspose(x, c.normal(4, 3, 3, 2), strides=[2, 1], pads=[1, 0, 1, 1]),
        c.AveragePool(x, kernel_shape=[2, 3], strides=[2, 2], pads=[1] * 4),
    ]


def products(c):
    q, k, v = c.given("n", 3, 5), c.given("n", 5, 40), c.given("n", 40, 130)
    return [
        c.Sub(0.5, c.Tanh(c.MatMul(c.given("n", 33, 19), c.normal(19, 67)))),
        c.Mul(c.MatMul(c.given("n", 3, 5), k), 0.25),
        c.MatMul(c.Softmax(c.MatMul(q, k)), v),
    ]


def caches(c):
    x, past = c.given("n", 2, 32), [c.given("n", 1, 6, 8) for _ in range(2)]
    lengths, heads = c.given("n", dtype="int32", values=[1]), {"num_heads": 2, "kv_num_heads": 1}
    x = c.ScatterND(x, np.array([[2], [-3]]), c.given(2, 2, 32))
    rows = c.ScatterND(x, np.array([[1], [0], [1]]), c.given(3, 2, 32), reduction="max")
    packed = rows, "", "", *past, lengths, np.int32(2)
    return c.several("GroupQueryAttention", 3, *packed, **heads, **MS)


@pytest.mark.parametrize("outputs", [elementwise, rows, windows, products, caches])
def test_generated_kernels(gpu, monkeypatch, outputs):
    monkeypatch.setattr("shoal.backends.cuda.program.MOST_UNTUNED_RANGES", 0)
    c = Case()
    model, feed = c.giving(*outputs(c)), c.feed(n=3)
    assert_same(unchecked(on_gpu(model), feed), unoptimised(model).run(None, feed))


def test_long_sums(gpu):
    c, terms = Case(), 8192
    x = c.given(1, 1, terms, values=[0.1])
    sums = c.MatMul(x, np.ones((terms, 2))), c.CumSum(x, 2), c.AveragePool(x, kernel_shape=[terms])
    session = on_gpu(c.giving(*sums))
    product, running, mean = unchecked(session, c.feed())
    assert "cuDNN {" not in session.explain()
    totals = [*product.flat, running.max(), mean.item() * terms]
    np.testing.assert_allclose(totals, 0.1 * terms, rtol=2e-5)


def test_a_float16_model(gpu):
    c = Case()
    model, feed = c.giving(*halves(c)), c.feed(n=3)
    on_cpu = shoal.InferenceSession(model).run(None, feed)
    assert_same(unchecked(on_gpu(model), feed), on_cpu)


def test_weights_that_the_cpu_holds_in_16_bits_with_a_table_for_pairs(gpu):
    c = Case()
    table = c.normal(192, 256).astype(np.float16).astype(np.float32)
    y = c.MatMul(c.Gather(table, c.given("n", dtype="int64")), table.T.copy())
    model, feed = c.giving(y), c.feed(n=3)
    product = plan_of(model).regions[0].operations[-1]
    assert product.pairing and product.weights.storage == "float16"
    assert_same(unchecked(on_gpu(model), feed), unoptimised(model).run(None, feed))


@pytest.mark.parametrize(("outputs", "graphs"), [(windows, 4), (products, 2)])
def test_graphs_mean_what_the_steps_do(simulated, outputs, graphs):
    c = Case()
    model, feed = c.giving(*outputs(c)), c.feed(n=3)
    session = on_gpu(model)
    assert_same(unchecked(session, feed), unoptimised(model).run(None, feed))
    assert session.explain().count("cuDNN {") == graphs


def test_random_graphs(gpu, request):
    compared = 0
    for seed in range(20 if "real" in request.node.name else 5):
        graph = RandomGraph(seed)
        if plan_of(graph.result).notes:
            continue
        session, reference = on_gpu(graph.result), unoptimised(graph.result)
        for feed in (graph.feed(**sizes) for sizes in SIZES):
            with suppress(OutsidePlan):
                assert_same(unchecked(session, feed), reference.run(None, feed), f"seed {seed}")
                compared += 1
    assert compared >= 5


@pytest.mark.parametrize("network", [convolutional, transformer])
@pytest.mark.long
def test_networks_exactly_and_within_a_tolerance(gpu, network):
    c, model = network()
    feed = c.feed(n=2, s=16)
    (expected,) = unoptimised(model).run(None, feed)
    session = on_gpu(model, tolerance=1e-2)
    assert relative_error(session.run(None, feed)[0], expected) < 1e-5
    session.tune([feed], budget=60)
    assert 1e-5 < relative_error(session.run(None, feed)[0], expected) < 1e-2
    kinds = ["conv"] if network is convolutional else ["attention"]
    assert all(f'"graph": "{kind}"' in session.explain() for kind in kinds)
    assert "layers in float16" in on_gpu(model, tolerance=1e-2).explain()
    assert relative_error(on_gpu(model).run(None, feed)[0], expected) < 1e-5
