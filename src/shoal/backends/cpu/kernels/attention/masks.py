"""Finds the keys at either end that a mask hides from a block of rows, however it is spelled.

Where a score only rises with the product of query and key, bounds on that product bound the score.
A key whose score is certain to lie far below another's has a weight of exactly 0, so leaving it
out changes nothing, provided that the queries, keys and values are finite and keep to those bounds.
"""

from collections.abc import Callable

from shoal.backends.cpu.kernels.attention.products import Packed, RowScratch
from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.language import Lanes, Operand, Pointer, Value
from shoal.ir import steps

_LARGEST_PRODUCT = 1e19
# Masks add or select −∞, or the least float32.
_HIDDEN, _SEEN = -1e37, -1e36


class Visible:
    """One task's view of the mask."""

    def __init__(self, k: Kernel, op: steps.Attention, block: RowScratch, packed: Packed) -> None:
        self._k, self._op, self._block, self._packed = k, op, block, packed
        self._keys = k.value(k.size(op.shape[-1]))
        varies = any(term.access and term.access.strides[-1] != 0 for term in op.scores)
        self.may_skip = varies and _rises_with_result(op.scores)
        # The squares of all keys and values, added up when first needed.
        self._squares = k.variable(-1.0)

    def span(
        self, rows: Value, index: Callable[[Value], list[Value]], is_packed: Value
    ) -> tuple[Value, Value]:
        """The first key that any row may see, and how many to take from there."""
        k, step = self._k, self._packed.key_step
        first, stop = k.variable(k.where(is_packed, self._keys, 0)), k.variable(0)
        stop.value = k.where(is_packed, 0, self._keys)

        def skips() -> Value:
            return (first.value >= step) | (stop.value < self._keys)

        i = k.variable(0)
        with k.while_(lambda: (i.value < rows) & skips()):
            low, high = self._of_row(index(i.value))
            first.value, stop.value = k.min(low, first.value), k.max(high, stop.value)
            i.value += 1
        with k.when(skips()), k.when(~self._is_bounded(rows)):
            first.value, stop.value = 0, self._keys
        start = first.value // step * step
        return start, stop.value - start

    def _of_row(self, row: list[Value]) -> tuple[Value, Value]:
        """All keys, unless the last that is not hidden is clearly seen."""
        k = self._k

        def count(start: Value, product: float, test: Callable[[Value], Value]) -> Value:
            mask = k.first_lanes(self._keys - start)
            result = k.constant(product, "float32").vector()
            return (
                test(k.compute(self._op.scores, row, Lanes(start, mask), result)) & mask
            ).count()

        def first_shown(start: Operand, step: int) -> Value:
            """The first vector on the way that is not wholly hidden, or else the last."""
            place = k.variable(start)

            def goes_on() -> Value:
                shown = count(place.value, _LARGEST_PRODUCT, lambda x: ~(x < _HIDDEN))
                after = place.value + step
                return shown.equals(0) & (after >= 0) & (after < self._keys)

            with k.while_(goes_on):
                place.value += step
            return place.value

        last = first_shown((self._keys - 1) // k.lanes * k.lanes, -k.lanes)
        is_seen = count(last, -_LARGEST_PRODUCT, lambda x: x > _SEEN) > 0
        first, stop = first_shown(0, k.lanes), k.min(last + k.lanes, self._keys)
        return k.where(is_seen, first, 0), k.where(is_seen, stop, self._keys)

    def _is_bounded(self, rows: Value) -> Value:
        """By Cauchy and Schwarz. A NaN or an infinity anywhere makes it false."""
        k, q = self._k, self._block.q
        with k.when(self._squares.value < 0):
            keys, values = (_squares(k, x, k.size(floats)) for x, floats in self._packed.panels)
            self._squares.value = k.sum(keys + values)
        queries = k.accumulator()
        with k.loop(rows) as i:
            queries.value += _squares(k, q.start + i * k.size(q.down), k.size(self._op.depth))
        return k.sum(queries.value) * self._squares.value < (_LARGEST_PRODUCT / 2) ** 2


def _squares(k: Kernel, x: Pointer, count: Operand) -> Value:
    """Lane by lane, over whole vectors."""
    total, step = k.accumulator(), 4 * k.lanes
    with k.loop(count // step * step, step=step) as i:
        a, b, c, d = ((x + (i + j)).load() for j in range(0, step, k.lanes))
        total.value += k.fma(a, a, b * b) + k.fma(c, c, d * d)
    with k.loop(count, start=count // step * step, step=k.lanes) as i:
        total.value += (x + i).load() * (x + i).load()
    return total.value


def _rises_with_result(formula: steps.Formula) -> bool:
    """Whether the formula never falls as its result rises."""
    rising: set[int] = set()
    for i, term in enumerate(formula):
        moving = [arg in rising for arg in term.args]
        if term.op in ("mul", "div") and any(moving):
            factor = formula[term.args[moving[0]]]
            is_kept = factor.op == "literal" and float(factor.value) > 0
            is_kept &= term.op == "mul" or moving[0]
        elif term.op in ("sub", "where"):
            is_kept = not moving[term.op == "sub"]
        else:
            is_kept = term.op in ("add", "min", "max", "tanh") or not any(moving)
        if not is_kept:
            return False
        if term.op == "result" or any(moving):
            rising.add(i)
    return True
