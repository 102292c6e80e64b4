"""Where the rows of a batch lie in a value, found by comparing runs of the model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.editing.graphs import Array
from shoal.editing.samples import Feed
from shoal.errors import UnsupportedError
from shoal.tuning.checks import difference


@dataclass(frozen=True)
class RowLayout:
    """Along `axis` there are `outer` blocks, each with `inner` entries for every row in turn."""

    axis: int
    outer: int = 1
    inner: int = 1

    @property
    def per_row(self) -> int:
        return self.outer * self.inner

    def take(self, value: Any, rows: Sequence[int]) -> Any:
        return self.join([value], rows)

    def join(self, values: Sequence[Any], rows: Sequence[int]) -> Any:
        """These rows, numbered through one value after another."""
        if _is_maps(values[0]):
            maps = [item for value in values for item in value]
            return [maps[row] for row in rows]
        if isinstance(values[0], list):
            return [self.join(items, rows) for items in zip(*values, strict=True)]
        whole = np.concatenate([self._unmerged(value) for value in values], self.axis + 1)
        shape = list(values[0].shape)
        shape[self.axis] = len(rows) * self.per_row
        return whole.take(rows, self.axis + 1).reshape(shape)

    def _unmerged(self, value: Array) -> Array:
        before, size, after = np.split(value.shape, [self.axis, self.axis + 1])
        return value.reshape(*before, self.outer, size[0] // self.per_row, self.inner, *after)


@dataclass(frozen=True)
class FixedBatch:
    """The axis that holds it in each input that has one, its old size, and its new name."""

    axes: Mapping[str, int]
    fixed: int
    name: str

    def groups(self, feed: Feed, rows: int) -> list[Feed]:
        """Feeds for the original model that cover these rows. The last is filled from the first."""
        return [
            feed | {x: RowLayout(axis).take(feed[x], chosen) for x, axis in self.axes.items()}
            for start in range(0, rows, self.fixed)
            for chosen in [[row % rows for row in range(start, start + self.fixed)]]
        ]

    def refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"cannot free the batch: {reason}",
            hint=f"keep the batch at {self.fixed}, or export the model again with a dynamic one; "
            "if this axis is no batch, say so with --denote",
        )


def shape_of(value: Any) -> tuple[int, ...]:
    """A sequence has the shape of its tensors, and ZipMap's maps are a column of rows."""
    if _is_maps(value):
        return (len(value),)
    if isinstance(value, list):
        return shape_of(value[0]) if value else ()
    return tuple(np.shape(value))


def _is_maps(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def possible_layouts(alone: Any, together: Any, fixed: int, rows: int) -> Iterator[RowLayout]:
    """Those that fit the shapes that a value has with `fixed` rows and with `rows`."""
    small, large = shape_of(alone), shape_of(together)
    if len(small) != len(large):
        return
    grown = [axis for axis in range(len(small)) if small[axis] != large[axis]]
    if len(grown) == 1 and small[grown[0]] * rows == large[grown[0]] * fixed:
        per_row, spare = divmod(small[grown[0]], fixed)
        for outer in range(1, 1 if spare else per_row + 1):
            if per_row % outer == 0:
                yield RowLayout(grown[0], outer, per_row // outer)


def layout_of(
    groups: Sequence[Any], together: Any, fixed: int, rows: int, tolerance: float
) -> RowLayout | None:
    """The one in which `together` holds the first rows of groups that were run apart."""
    if len({(shape_of(x), len(x) if isinstance(x, list) else 0) for x in groups}) > 1:
        return None
    for layout in possible_layouts(groups[0], together, fixed, rows):
        if not difference(together, layout.join(groups, range(rows)), tolerance):
            return layout
    return None
