"""Planning neither recurses along a graph nor repeats its work for each path through one."""

import sys

import pytest
from plan.support import Case, kinds, plan_of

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
def test_work_grows_in_step_with_the_graph(link):
    assert calls_to_plan(chain(link, 120)) < 3 * calls_to_plan(chain(link, 60))


@pytest.mark.parametrize("link", ["elementwise", "reciprocals", "views"])
def test_a_chain_longer_than_the_stack_is_deep(link):
    assert kinds(plan_of(chain(link, 1100)))
