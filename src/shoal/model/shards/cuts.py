"""How a value is spread over the members. A value that every member has whole has no spread."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shares = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Cut:
    """Each member has some of the `units` that lie along `axis`, such as some of the heads.

    The axis repeats a period, which has `sections` one after the other. Each section holds all the
    units, at so many elements each: fused queries, keys and values of unequal widths are three
    sections. `shares` gives every rank's range of units. Two ranges are equal or do not overlap.
    """

    axis: int
    units: int
    sections: tuple[int, ...]
    shares: Shares

    @property
    def period(self) -> int:
        return self.units * sum(self.sections)

    def own_units(self, rank: int) -> int:
        start, stop = self.shares[rank]
        return stop - start

    def is_first_holder(self, rank: int) -> bool:
        return self.shares.index(self.shares[rank]) == rank

    def spans(self, rank: int) -> list[slice]:
        """A member's elements within one period."""
        (start, stop), offsets = self.shares[rank], accumulate(self.sections, initial=0)
        return [
            slice(self.units * offset + start * width, self.units * offset + stop * width)
            for offset, width in zip(offsets, self.sections, strict=False)
        ]

    def take(self, whole: NDArray[Any], rank: int) -> NDArray[Any]:
        periods = self._in_periods(whole, self.period)
        own = [periods[self._along(span)] for span in self.spans(rank)]
        return self._merged(np.concatenate(own, self.axis + 1))

    def join(self, parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """The whole, from every rank's part."""
        pieces = {}
        for rank in filter(self.is_first_holder, range(len(parts))):
            spans = self.spans(rank)
            ends = list(accumulate((span.stop - span.start for span in spans), initial=0))
            periods = self._in_periods(parts[rank], ends[-1])
            for span, (start, stop) in zip(spans, pairwise(ends), strict=True):
                pieces[span.start] = periods[self._along(slice(start, stop))]
        return self._merged(np.concatenate([pieces[at] for at in sorted(pieces)], self.axis + 1))

    def _along(self, span: slice) -> tuple[slice, ...]:
        return (*[slice(None)] * (self.axis + 1), span)

    def _in_periods(self, x: NDArray[Any], period: int) -> NDArray[Any]:
        shape, axis = x.shape, self.axis
        return x.reshape(*shape[:axis], shape[axis] // period, period, *shape[axis + 1 :])

    def _merged(self, x: NDArray[Any]) -> NDArray[Any]:
        shape, axis = x.shape, self.axis
        return x.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])


@dataclass(frozen=True)
class Partial:
    """The value is the sum of the members' terms, each made from its share of `over`."""

    over: Cut


@dataclass(frozen=True)
class Owned:
    """One member has the value, and the others have nothing."""

    rank: int


Spread = Cut | Partial | Owned | None


@dataclass(frozen=True)
class Sharding:
    """How a node takes each of its inputs, and gives each of its outputs."""

    takes: tuple[Cut | None, ...]
    gives: tuple[Spread, ...]
    owner: int | None = None


def even_shares(units: int, members: int) -> Shares:
    """Members beyond the number of units repeat another's work, and their results are dropped."""
    holders = min(units, members)
    each, extra = divmod(units, holders)
    ranges = list(pairwise(accumulate((each + (i < extra) for i in range(holders)), initial=0)))
    return tuple(ranges[rank % holders] for rank in range(members))
