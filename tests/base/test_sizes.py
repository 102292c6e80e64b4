"""The algebra of symbolic sizes agrees with arithmetic on the sizes themselves."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.base.sizes import (
    at_most,
    bounds,
    ceiling,
    divide,
    evaluate,
    floor,
    floor_divide,
    fraction,
    greatest,
    least,
    name_of,
    symbol,
    symbols_of,
    unknown,
)
from shoal.ir import codec

a, b = symbol("a", low=1), symbol("b", low=1)
# This one may be 0.
c = symbol("c")
atoms = st.sampled_from([a, b, c, floor_divide(a + 1, 2, low=1), floor_divide(c, 2)]) | st.integers(
    -4, 6
)
dims = st.recursive(
    atoms,
    lambda dim: st.builds(lambda x, y: x + y, dim, dim) | st.builds(lambda x, y: x * y, dim, dim),
    max_leaves=6,
)
sizes = st.fixed_dictionaries(
    {"a": st.integers(1, 9), "b": st.integers(1, 9), "c": st.integers(0, 9)}
)
many = settings(max_examples=100)


@many
@given(dims, dims, sizes)
def test_arithmetic_commutes_with_evaluation(x, y, at):
    left, right = evaluate(x, at), evaluate(y, at)
    assert evaluate(x + y, at) == left + right
    assert evaluate(x - y, at) == left - right
    assert evaluate(x * y, at) == left * right
    assert evaluate(floor_divide(x, 3), at) == left // 3
    assert evaluate(floor(fraction(x, 3)), at) == left // 3
    assert evaluate(ceiling(fraction(x, 3)), at) == -(-left // 3)
    assert evaluate(least(x, y), at) == min(left, right)
    assert evaluate(greatest(x, y), at) == max(left, right)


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


def test_a_symbol_may_be_zero_unless_its_maker_says_otherwise():
    assert at_most(0, c) and not at_most(1, c) and not at_most(a, a * c)
    assert (least(a, 1), greatest(a, 1)) == (1, a)
    assert [evaluate(size, {"c": 0}) for size in (least(c, 1), greatest(c, 1))] == [0, 1]
    assert not at_most(1, floor_divide(a, 2)) and at_most(1, floor_divide(a, 2, low=1))


def test_a_bound_is_no_part_of_what_a_size_is():
    assert symbol("a") == a and repr(symbol("a")) == repr(a)
    assert unknown() != unknown()


def test_huge_numbers_are_compared_exactly():
    assert at_most(2**62, 2**62 * a) and not at_most(2**62 + 1, 2**62 * a)
    assert not at_most(10**400 * a, a)


def test_names():
    assert [name_of(dim) for dim in (a, 2 * a, a + 1, 3)] == ["a", None, None, None]
    assert symbols_of(floor_divide(a, 2) * b) == {"a", "b"}


@given(dims)
def test_a_size_survives_json(x):
    decoded = codec.decode(json.loads(json.dumps(codec.encode(x))))
    assert decoded == x and bounds(decoded) == bounds(x)
