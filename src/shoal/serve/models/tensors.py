"""Runs a request's own tensors through the graph, beside others' where rows are independent."""

from itertools import accumulate, pairwise
from typing import Any

from numpy.typing import NDArray

from shoal.batching import joining
from shoal.runtime.boundary.maps import MapColumns
from shoal.serve.models.lanes import SMALL_BYTES, SMALL_ROWS, Work
from shoal.serve.models.served import ServedModel
from shoal.tasks.feeder import Tensors, fixed_batch


async def run_tensors(
    model: ServedModel, feed: Tensors, outputs: tuple[str, ...], size: int
) -> list[NDArray[Any]]:
    """`size` is the request's, in bytes."""
    forms = tuple(sorted((name, tensor.shape[1:]) for name, tensor in feed.items()))
    work, rows = _Pass(model, outputs, forms), _independent_rows(model, feed, outputs)
    model.check_rows(rows)
    if size <= SMALL_BYTES and 0 < rows <= SMALL_ROWS and model.can_gather:
        tensors: list[NDArray[Any]] = await model.lanes.together(work, feed, size)
        return tensors
    return await model.lanes.alone(lambda _: work.whole(feed, rows or 1))


class _Pass(Work, frozen=True):
    """Only feeds of the same `forms` can be joined."""

    model: ServedModel
    outputs: tuple[str, ...]
    forms: object

    def run(self, items: list[Tensors], *, is_beside: bool) -> list[list[NDArray[Any]]]:
        edges = list(accumulate((len(next(iter(feed.values()))) for feed in items), initial=0))
        tensors = self.whole(joining.joined(items), edges[-1])
        if len(items) == 1:
            return [tensors]
        # A failure here has each feed run by itself.
        assert all(tensor.shape[:1] == (edges[-1],) for tensor in tensors)
        return [[tensor[start:stop] for tensor in tensors] for start, stop in pairwise(edges)]

    def whole(self, feed: Tensors, rows: int) -> list[NDArray[Any]]:
        outputs: list[Any] = self.model.run(feed, list(self.outputs), rows)
        return [each.values if isinstance(each, MapColumns) else each for each in outputs]


def _independent_rows(model: ServedModel, feed: Tensors, outputs: tuple[str, ...]) -> int:
    """0 unless the feed is some number of rows that are proven not to change each other."""
    sizes = {tensor.shape[:1] for tensor in feed.values()}
    if len(sizes) != 1 or () in sizes or fixed_batch(model.engine.signature.inputs):
        return 0
    return 0 if any(model.proofs[name].mixes_rows for name in outputs) else int(sizes.pop()[0])
