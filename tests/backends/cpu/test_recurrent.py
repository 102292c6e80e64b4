"""LSTM, GRU and RNN against ONNX Runtime."""

import numpy as np
import pytest
from backends.cpu.programs import load
from onnx.reference import ReferenceEvaluator
from plan.support import Case, assert_same, kinds, plan_of, unoptimised

import shoal
from shoal.runtime.boundary.feeds import bind

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, hidden=20, *, states=True, lengths=None, batch="batch", **attributes):
    case, directions = Case(), 1 + (attributes.get("direction") == "bidirectional")
    rows = GATES[op] * hidden
    order = -1 if attributes.get("layout") else 1
    x = case.given(*("times", batch)[::order], 7)
    shapes = (directions, rows, 7), (directions, rows, hidden), (directions, 2 * rows)
    weights = [case.random.standard_normal(s, np.float32) / hidden**0.5 for s in shapes]
    given = case.given(batch, dtype="int32", values=lengths) if lengths else ""
    count = 1 + (op == "LSTM")
    initial = [case.given(*(directions, batch)[::order], hidden) for _ in range(count * states)]
    arguments = (x, *weights, given, *initial)
    return case, case.giving(
        *case.several(op, count + 1, *arguments, hidden_size=hidden, **attributes)
    )


def check(case, model, cpu, sizes, reference=unoptimised):
    program, peer = load(model, cpu), reference(model)
    for batch, times in sizes:
        feed, bound = case.feed(batch=batch, times=times), {}
        bind(program.region.inputs, feed, bound)
        for alone in (False, True):
            results = program.run(feed, bound, alone=alone)
            assert_same([results[y.name] for y in model.graph.output], peer.run(None, feed))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LSTM", {"direction": "bidirectional", "lengths": [0, 1, 2, 3]}),
        ("LSTM", {"hidden": 32, "states": False, "activations": ["HardSigmoid", "Tanh", "Relu"]}),
        ("GRU", {"direction": "reverse", "lengths": [0, 1, 3]}),
        ("GRU", {"hidden": 33, "linear_before_reset": 1, "direction": "bidirectional"}),
        ("RNN", {"hidden": 1, "lengths": [0, 2, 3], "activations": ["Relu"]}),
    ],
)
def test_every_tile_of_rows(cpu, op, attributes):
    sizes = [(batch, 3 + batch % 2) for batch in (*range(1, 8), 25, 80)]
    check(*layer(op, **attributes), cpu, sizes)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [("LSTM", {}), ("GRU", {"linear_before_reset": 1, "direction": "reverse"})],
)
def test_threads_share_each_time_of_a_wide_layer(cpu, op, attributes):
    case, model = layer(op, hidden=216, batch=1, **attributes)
    assert any(getattr(each, "progress", None) for each in plan_of(model).regions[0].operations)
    check(case, model, cpu, [(1, 1), (1, 2), (1, 41)])


def test_batch_first_layout_has_independent_rows(cpu):
    case, model = layer("LSTM", layout=1, batch=3)
    check(case, model, cpu, [(3, 5)], ReferenceEvaluator)
    assert plan_of(layer("GRU", layout=1)[1]).rows_independent


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_past_the_sequence_is_refused(length):
    case, model = layer("RNN", lengths=[length])
    with pytest.raises(shoal.ShoalError, match="sequence_lens"):
        shoal.InferenceSession(model).run(None, case.feed(batch=2, times=3))


def test_nan_stays_in_its_row(cpu):
    case, model = layer("LSTM", states=False)
    feed, sizes = case.feed(batch=3, times=4), {"batch": 3, "times": 4}
    feed["x0"][2, 1, 0] = np.nan
    y = load(model, cpu).run(feed, sizes)["y0"]
    assert np.isnan(y[2:, :, 1]).all() and np.isnan(y).sum() == y[2:, :, 1].size


@pytest.mark.parametrize(
    "attributes",
    [{"clip": 1.0}, {"input_forget": 1}, {"activations": ["Softsign", "Tanh", "Tanh"]}],
)
def test_other_forms_are_declined(attributes):
    assert "Recurrent" not in kinds(plan_of(layer("LSTM", **attributes)[1]))
