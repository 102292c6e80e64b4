"""Stores the constants that steps read, in 16 bits where that loses nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from shoal.base.side_threads import side_threads
from shoal.ir.parts import parts_of
from shoal.ir.steps import Access, Buffer, Operation, Product, Term, with_accesses
from shoal.ir.storage import narrowest

# Such weights are widened two vectors at a time, and a narrower product would waste much of them.
_LEAST_COLUMNS = 64
# Each holds a copy of one constant while it is stored.
_MOST_THREADS = 4


class Constants:
    """Holds arrays under provisional names until it is known which are read, and how."""

    def __init__(self) -> None:
        self._arrays: dict[str, NDArray[Any]] = {}

    def hold(self, array: NDArray[Any]) -> str:
        self._arrays[name := str(len(self._arrays))] = array
        return name

    def store(
        self,
        calls: Sequence[Operation],
        buffers: Sequence[Buffer],
        store: Callable[[NDArray[Any]], str],
    ) -> tuple[list[Operation], list[Buffer]]:
        """The calls with each access's `storage`, and the buffers with their lasting names."""
        may_narrow: dict[int | None, bool] = {}
        for call in calls:
            widening = _widening_accesses(call)
            for access in parts_of(call, Access):
                may_narrow[access.buffer] = may_narrow.get(access.buffer, True) and (
                    access in widening
                )
        named, storages = list(buffers), dict[int | None, str]()

        def keep(i: int) -> tuple[str, str]:
            array = self._arrays[buffers[i].name]
            storage, array = narrowest(array) if may_narrow[i] else ("", array)
            return storage, store(array)

        read = [i for i, x in enumerate(buffers) if x.kind == "constant" and i in may_narrow]
        with side_threads(_MOST_THREADS) as threads:
            for i, (storage, name) in zip(read, threads.map(keep, read), strict=True):
                named[i] = replace(buffers[i], name=name)
                storages |= {i: storage} if storage else {}

        def marked(access: Access) -> Access:
            return replace(access, storage=storages.get(access.buffer, ""))

        return [with_accesses(call, marked) if storages else call for call in calls], named


def _widening_accesses(op: Operation) -> list[Access]:
    """Those that read 16 bits as fast as 32: a product's weights, and rows of an embedding."""
    lookups = (term.access for term in parts_of(op, Term) if term.gathers)
    found = [access for access in lookups if access and access.strides[-1:] == (1,)]
    is_wide = isinstance(op, Product) and op.columns >= _LEAST_COLUMNS
    return [*found, op.weights] if isinstance(op, Product) and is_wide else found
