"""The positions of a row's largest or smallest elements, best first.

An element and its position become one int64 that is greater for the better element, and for the
earlier of two equal ones. A heap keeps the best so far with its worst on top, so that most vectors
of a long row are turned down by one comparison.
"""

from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.language import Operand, Pointer, Value
from shoal.ir import steps

_LOW_HALF = 2**32 - 1
_GREATEST = 2**63 - 1


def top(k: Kernel, op: steps.Top, _: None) -> None:
    width, count = k.size(op.shape[-1]), k.size(op.count)
    heap = k.scratch(2 * op.count + 2).view("int64")
    ranks = k.scratch(k.lanes).view("int32")
    with k.parallel(op.shape[:-1], width) as row:
        for j in k.vectors(width):
            rank = _rank(k, k.compute(op.formula, row, j).vector(), op.largest)
            has_better = (rank > (heap[0] >> 32).cast("int32")).count() > 0
            with k.when((j.start < count) | has_better):
                ranks.store(rank)
                with k.loop(k.min(width - j.start, k.lanes)) as lane:
                    _offer(k, heap, count, ranks[lane], j.start + lane)
        with k.loop(count) as i:
            left = count - 1 - i
            k.pointer(op.out, [*row, left], "int64")[0] = _LOW_HALF - (heap[0] & _LOW_HALF)
            _sink(k, heap, left, 0, heap[left])


def _offer(k: Kernel, heap: Pointer, count: Operand, rank: Value, position: Value) -> None:
    """The first `count` elements are only collected, and then made a heap at once."""
    key = (rank.cast("int64") << 32) + (_LOW_HALF - position)
    with k.when(position < count):
        heap[position] = key
    with k.when((position + 1).equals(count)), k.loop(count // 2) as i:
        _sink(k, heap, count, parent := count // 2 - 1 - i, heap[parent])
    with k.when((position >= count) & (key > heap[0])):
        _sink(k, heap, count, 0, key)


def _rank(k: Kernel, x: Value, largest: bool) -> Value:
    """An int32 that is greater for a better element."""
    if x.dtype == "float32":
        k.give_up_unless(~x.is_nan())
        bits = (x + 0.0).reinterpret("int32")  # The sum makes −0 equal to 0.
        x = bits ^ ((bits >> 31) & (2**31 - 1))
    return x if largest else x ^ -1


def _sink(k: Kernel, heap: Pointer, count: Operand, start: Operand, key: Value) -> None:
    """Put `key` in the place of the element at `start`. It uses `heap[count]` as spare."""
    place = k.variable(start)
    with k.while_(lambda: 2 * place.value + 1 < count):
        first = 2 * place.value + 1
        a, b = heap[first], k.where(first + 1 < count, heap[first + 1], _GREATEST)
        heap[place.value] = k.min(k.min(a, b), key)
        place.value = k.where(k.min(a, b) < key, first + (b < a).cast("int64"), count)
    heap[place.value] = key
