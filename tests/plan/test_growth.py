"""Planning neither recurses along a graph nor repeats its work for each path through one."""

import sys
from functools import reduce

import numpy as np
import pytest
from plan.support import Case, assert_same, kinds, on_plan, plan_of, unoptimised

from shoal.plan.scheduling import templates
from shoal.runtime.engine import Engine

LINKS = {
    "elementwise": lambda c, x: c.Tanh(c.Add(x, 1.0)),
    "reciprocals": lambda c, x: c.Div(1.0, x),
    "views": lambda c, x: c.Transpose(c.Reshape(x, [2, -1])),
    "diamonds": lambda c, x: c.Mul(c.Add(x, x), c.Add(x, 0.5)),
    "diamonds of views": lambda c, x: c.Add(x, c.Transpose(x)),
    "gathers": lambda c, x: c.Gather(x, c.Cast(c.Gather(x, 0), to=7)),
    "products": lambda c, x: c.Add(x, c.MatMul(x, c.normal(4, 4))),
    "halvings": lambda c, x: c.Slice(x, [0], [2**63 - 1], [0], [2]),
}


def chain(link, length):
    c = Case()
    x = first = c.given("n" if link == "halvings" else 4, 4)
    for _ in range(length):
        x = LINKS[link](c, x)
    return c.giving(c.Div(first, x) if link == "reciprocals" else x)


def calls_to_plan(model):
    """A measure of work that, unlike time, is the same on every run."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    sys.setprofile(count)
    try:
        plan_of(model)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.long
def test_work_grows_in_step_with_the_graph(link):
    assert calls_to_plan(chain(link, 120)) < 3 * calls_to_plan(chain(link, 60))


@pytest.mark.parametrize("link", ["elementwise", "reciprocals", "views"])
def test_a_chain_longer_than_the_stack_is_deep(link):
    assert kinds(plan_of(chain(link, 1100)))


def ml(c, op_type, *arguments, **attributes):
    return getattr(c, op_type)(*arguments, domain="ai.onnx.ml", **attributes)


def scaled(c, x):
    offset, scale, usual = c.random.standard_normal(3).tolist()
    x = ml(c, "Imputer", x, imputed_value_floats=[usual], replaced_value_float=np.nan)
    return ml(c, "Scaler", x, offset=[offset], scale=[scale])


def own_input(c):
    """With a batch of its own, as an unnamed one is."""
    return c.given(f"n{len(c.inputs)}", 1, values=[-1, 0, 0.5, 2, np.nan])


def code(c, x, j):
    return c.Cast(c.Min(c.Abs(c.Gather(x, j, axis=1)), 2.0), to=7)


# What exporters write for column j, of a table x or as an input of its own.
COLUMNS = {
    "inputs": lambda c, x, j: scaled(c, own_input(c)),
    "extractors": lambda c, x, j: scaled(c, ml(c, "ArrayFeatureExtractor", x, [j])),
    "pairs": lambda c, x, j: ml(c, "ArrayFeatureExtractor", x, [j, 0]),
    "slices": lambda c, x, j: c.Add(c.Mul(c.Slice(x, [j], [j + 1], [1]), j + 0.5), -j / 7),
    "embeddings": lambda c, x, j: c.Gather(c.normal(3 + j, 2), code(c, x, j)),
    "one-hot": lambda c, x, j: c.Cast(c.Equal(code(c, x, [j]), j % 3 - 2**40 * (j > 9)), to=1),
    "towers": lambda c, x, j: c.Gemm(c.Gather(x, [j], axis=1), c.normal(1, 2), c.normal(1)),
    "no kernel": lambda c, x, j: scaled(c, c.Sign(c.Gather(x, [j], axis=1))),
}


def by_column(kind, count):
    c = Case()
    x = None if kind == "inputs" else c.given("n", count)
    if kind == "sum":
        functions = enumerate(c.random.choice([c.Abs, c.Tanh, c.Neg], count))
        return c, c.giving(c.Sum(*(f(COLUMNS["slices"](c, x, j)) for j, f in functions)))
    if kind == "growing":
        columns = (COLUMNS["slices"](c, x, j) for j in range(count))
        row = reduce(lambda row, column: c.Concat(row, column, axis=1), columns)
    else:
        row = c.Concat(*(COLUMNS[kind](c, x, j) for j in range(count)), axis=1)
    width = count * (2 if kind in ("pairs", "embeddings", "towers") else 1)
    model = c.giving(c.MatMul(row, c.normal(width, 40)))
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    return c, model


@pytest.mark.parametrize("kind", [*COLUMNS, "growing", "sum"])
def test_alike_columns_share_their_kernels(kind):
    c, model = by_column(kind, 200 if kind == "sum" else 40)
    engine = Engine(model, threads=2)
    *_, region = engine.plan.regions
    assert len(region.operations) <= 8
    assert len(region.inputs) == (40 if kind == "inputs" else 1)
    assert region.batch
    for rows in (1, 1000):
        feed = c.feed(n=rows, **{f"n{j}": rows for j in range(40)})
        assert_same(on_plan(engine, feed), unoptimised(model).run(None, feed))


@pytest.mark.parametrize("kind", ["inputs", "slices", "towers", "no kernel"])
@pytest.mark.long
def test_work_grows_in_step_with_the_columns(kind):
    few, many = (calls_to_plan(by_column(kind, count)[1]) for count in (40, 160))
    assert many < 4.2 * few


def test_a_shared_kernel_stands_for_the_very_operation(monkeypatch):
    _, model = by_column("inputs", 40)
    (shared,) = plan_of(model).regions
    monkeypatch.setattr(templates, "_LEAST_SAVED", 1000)
    (own,) = plan_of(model).regions
    filled = [templates.filled(shared.operations[s.operation], s.sizes) for s in shared.steps]
    assert filled == [own.operations[step.operation] for step in own.steps]


def test_batches_that_are_assumed_equal_may_still_broadcast():
    c = Case()
    model = c.giving(c.Sum(*(c.given(f"n{j}", 3) for j in range(20))))
    feed = c.feed(**{f"n{j}": 4 if j % 2 else 1 for j in range(20)})
    assert_same(Engine(model, threads=1).run(feed), [sum(feed.values())])
