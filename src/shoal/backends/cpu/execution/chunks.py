"""Decides whether the threads share each step, or each take whole rows of the batch.

Whole rows keep activations in one core's cache and spare all waiting, but every thread then reads
all the weights. Only a region whose rows are proven independent is ever cut.
"""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate

from shoal.base.sizes import evaluate, product
from shoal.ir.regions import CompiledRegion
from shoal.ir.steps import Linear, Map, Product, Reduce, Softmax

# How often a chunk uses each weight, the default first. 0 never cuts.
CHUNKS = (384, 0, 192, 768)
_LEAST_CHUNK = 96
_MOST_IMBALANCE = 1.04
_LIGHT_ELEMENTS = 1 << 16


def cuts(
    region: CompiledRegion, chunk: int, sizes: Mapping[str, int], threads: int
) -> list[int] | None:
    """Where to cut the batch, or None to run it in one piece."""
    if region.batch is None or not chunk or sizes[region.batch] < max(2, threads):
        return None
    rows = sizes[region.batch]
    work = _rows_per_weight(region, sizes)
    uneven = -(-rows // threads) * threads > rows * _MOST_IMBALANCE
    count = min(rows, max(1, round(work / (chunk * threads))) * threads)
    if uneven or count == 1 or work < _LEAST_CHUNK * threads or is_light(region, sizes):
        return None
    # The longer chunks come first, so that each thread draws its share of them.
    each, longer = divmod(rows, count)
    lengths = [each + (i < longer) for i in range(count)]
    # The last are halved, and halved again, so that a slower core holds the others up less.
    while count > threads and lengths[-1] // 2 * work >= _LEAST_CHUNK * rows:
        last = lengths[-threads:]
        lengths[-threads:] = [length - length // 2 for length in last] + [x // 2 for x in last]
    return list(accumulate(lengths, initial=0))


def is_light(region: CompiledRegion, sizes: Mapping[str, int]) -> bool:
    """Whether it takes so little time that cutting it, or waking a thread, would not pay."""
    work = 0
    for number, count in Counter([step.operation for step in region.steps]).items():
        op = region.operations[number]
        if region.batch is None or not isinstance(op, Map | Reduce | Softmax | Linear):
            return False
        # A short row takes as long as a vector does, and 16 multiply-adds as long as an element.
        rows, width = evaluate(product(op.shape[:-1]), sizes), evaluate(op.shape[-1], sizes)
        weight = 1 + op.depth // 16 if isinstance(op, Linear) else 1
        work += count * rows * max(width, 8) * weight
        if work > _LIGHT_ELEMENTS:
            return False
    return True


def _rows_per_weight(region: CompiledRegion, sizes: Mapping[str, int]) -> int:
    """The rows of the region's products, in the mean over all their weights."""
    products = weights = 0
    for op in (region.operations[step.operation] for step in region.steps):
        if isinstance(op, Product):
            products += evaluate(product(op.shape), sizes) * op.depth
            weights += op.columns * op.groups * op.depth
    return products // max(1, weights)
