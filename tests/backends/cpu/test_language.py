"""What the kernel language works out, shares and moves while a function is built."""

import ctypes
import itertools
import math
import operator

import pytest

from shoal.backends.cpu.language import Function, compile_module, host, link


def compiled(k):
    address = link(compile_module([k], host()), ["f"])["f"]
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(k.arguments))(address)


def test_known_numbers_give_what_the_processor_does():
    numbers = (-7, 0, 1, 3, 2**40)
    operations = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
    cases = list(itertools.product((*operations, operator.lt), numbers, filter(None, numbers)))
    k = Function("f", 3, host())
    which, x, y = k.arguments
    for i in k.cases(which, range(len(cases))):
        operation, a, b = cases[i]
        results = [operation(p, q) for p in (k.value(a), x) for q in (k.value(b), y)]
        k.leave(sum(each.equals(results[-1]).cast("int64") for each in results))
    run = compiled(k)
    assert {run(i, a, b) for i, (_, a, b) in enumerate(cases)} == {4}


@pytest.mark.parametrize(("start", "stop"), [(0, 0), (5, 2), (0, 3), (0, 4), (-2, 9)])
def test_a_loop_takes_the_turns_of_a_range(start, stop):
    k = Function("f", 2, host())
    total = k.variable(0)
    for first, last in ((start, stop), k.arguments):
        with k.loop(last, start=first, step=3) as i:
            total.value += i + 100
    k.leave(total.value)
    assert compiled(k)(start, stop) == 2 * sum(i + 100 for i in range(start, stop, 3))


def test_what_a_loop_does_not_change_is_computed_once_before_it():
    k = Function("f", 2, host())
    (x, y), total = k.arguments, k.variable(0)
    with k.loop(4) as i, k.loop(3):
        total.value += x * y + x * y * i
    k.leave(total.value)
    before, _ = str(k).split("br ", 1)
    assert before.count("mul") == 1 and str(k).count("mul") == 2
    assert compiled(k)(5, 7) == 3 * 35 * (4 + math.comb(4, 2))


def test_a_division_stays_behind_its_test_and_nothing_is_shared_out_of_a_branch():
    k = Function("f", 2, host())
    (x, y), total = k.arguments, k.variable(0)
    with k.loop(4), k.when(y > 0):
        total.value += x // y
    with k.when(x > 100):
        total.value += x * x
    k.leave(total.value + x * x)
    run = compiled(k)
    assert (run(6, 0), run(6, 2)) == (36, 48)
