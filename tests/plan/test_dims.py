"""The algebra of symbolic sizes agrees with arithmetic on the sizes themselves."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.plan import codec
from shoal.plan.dims import at_most, divide, evaluate, floor_divide, name_of, symbol, symbols_of

a, b = symbol("a"), symbol("b")
atoms = st.sampled_from([a, b, symbol("c"), floor_divide(a + 1, 2)]) | st.integers(-4, 6)
dims = st.recursive(
    atoms,
    lambda dim: st.builds(lambda x, y: x + y, dim, dim) | st.builds(lambda x, y: x * y, dim, dim),
    max_leaves=6,
)
sizes = st.fixed_dictionaries({name: st.integers(1, 9) for name in "abc"})
many = settings(max_examples=100)


@many
@given(dims, dims, sizes)
def test_arithmetic_commutes_with_evaluation(x, y, at):
    left, right = evaluate(x, at), evaluate(y, at)
    assert evaluate(x + y, at) == left + right
    assert evaluate(x - y, at) == left - right
    assert evaluate(x * y, at) == left * right
    assert evaluate(floor_divide(x, 3), at) == left // 3


@many
@given(dims, dims, dims)
def test_equal_polynomials_have_one_form(x, y, z):
    assert x * (y + z) == z * x + x * y
    assert (x + y) - y == x


@many
@given(dims, dims)
def test_division_is_exact_or_refused(x, y):
    assert divide(x * y, y) == (None if y == 0 else x)
    quotient = divide(x, y)
    assert quotient is None or quotient * y == x


@many
@given(dims, dims, sizes)
def test_a_certain_order_holds_at_any_size(x, y, at):
    assert not at_most(x, y) or evaluate(x, at) <= evaluate(y, at)


def test_what_is_certain():
    assert at_most(1, a) and at_most(a + 1, 2 * a) and at_most(2 * a, 2 * a + b - 1)
    assert not at_most(2, a) and not at_most(a, b) and not at_most(a, 2**40)


def test_names():
    assert [name_of(dim) for dim in (a, 2 * a, a + 1, 3)] == ["a", None, None, None]
    assert symbols_of(floor_divide(a, 2) * b) == {"a", "b"}


@given(dims)
def test_a_size_survives_json(x):
    assert codec.decode(json.loads(json.dumps(codec.encode(x)))) == x
