"""What stands between a table's columns and a model's inputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.base.notes import Omission
from shoal.base.plurals import counted
from shoal.model.signature import NodeArg

# Arrays by input, and `MapColumns` for an input that is a map.
Tensors = dict[str, Any]
# Neighbouring rows, as an array for each column.
Batch = list[pa.Array]
Level = str | int | float

# Bounds what a column of ids, say, makes a report remember.
MOST_REPORTED = 1000
# What an encoder calls a missing value that it has learned. The first that it knows is fed.
NULL_CATEGORIES = ("nan", "None", "<NA>")
EMPTY_CATEGORIES = ("", *NULL_CATEGORIES)


@dataclass(frozen=True)
class Reject:
    """A row that cannot be scored. `row` counts from 1, and `reason` reads as "not a number".

    `value` is the cell as text, or None for a null. `column` is empty if no one cell is at fault.
    """

    row: int
    column: str
    value: str | None
    reason: str


@dataclass(frozen=True)
class Prepared:
    """A batch of rows, as segments that may be fed in any order.

    Segments of one `kind` have inputs of the same shapes, and so can share a feed. For text the
    kind is the number of real tokens, and a feed of several kinds is padded to the longest. Kind 0
    has nothing to feed, as is so for the `rejects`. `work` is a segment's cost in tokens.

    Each row is one segment, unless `counts` says how many, as for a long text in pieces. Once all
    of a row's are back, `combine(row, values)` makes a cell for each of its task's
    `combined_fields`, where `values[r][s]` is result r's for the row's segment s.
    """

    kind: NDArray[np.int64]
    work: NDArray[np.int64]
    feed: Callable[[NDArray[np.intp]], Tensors]
    rejects: Sequence[Reject] = ()
    counts: NDArray[np.int64] | None = None
    combine: Callable[[int, list[list[NDArray[Any]]]], Sequence[Any]] | None = None
    # The rows whose text was cut short. A transcript's is added as it is combined.
    cut: Sequence[int] = ()

    @property
    def rows(self) -> int:
        return len(self.kind if self.counts is None else self.counts)

    @cached_property
    def edges(self) -> NDArray[np.int64]:
        """Where each row's segments start, and where the last row's stop."""
        assert self.counts is not None
        return np.concatenate([[0], self.counts.cumsum()])

    def segments_of(self, start: int, stop: int) -> slice:
        if self.counts is None:
            return slice(start, stop)
        return slice(int(self.edges[start]), int(self.edges[stop]))

    def rows_of(self, segments: NDArray[np.intp]) -> NDArray[np.intp]:
        return segments if self.counts is None else self.edges.searchsorted(segments, "right") - 1


@dataclass(frozen=True)
class Remark:
    """What the user should know about some rows. Its `kind` stays the same as more are seen.

    With a number of `rows`, the `words` follow that number, and workers' numbers are added up.
    """

    kind: str
    words: str
    rows: int | None = None
    is_omission: bool = False

    @property
    def note(self) -> str:
        text = self.words if self.rows is None else f"{counted(self.rows, 'row')} {self.words}"
        return Omission(text) if self.is_omission else text


@dataclass(frozen=True)
class Use:
    """What a model does with one of its input's columns.

    A NaN there is "handled" as a missing value, or is "misread" by a classical model as some
    number, or is "spread" by plain arithmetic. `categories` are the values that its encoders know.
    An imputer handles a NaN, yet passes an infinity on to something that may misread it.
    Where the column is only ever a category, `blank` is the one that an empty cell stands for,
    and `null` the one for a null or a NaN, if that is another.
    """

    nan: Literal["handled", "misread", "spread"] = "spread"
    categories: Sequence[Level] | None = None
    misreads_infinity: bool = False
    blank: str | int | None = None
    null: str | None = None


@dataclass(frozen=True)
class CategoryLevels:
    """What the codes 0, 1, 2 ... stand for at a `place` in an input. None if it is fed codes."""

    input: str
    place: int
    levels: tuple[Level, ...] | None


class Feeder(Protocol):
    reads: list[pa.Field]

    def prepare(self, columns: Sequence[pa.Array], first_row: int, *, trim: bool) -> Prepared:
        """Take one array for each of `reads`. `first_row` counts from 1, for messages.

        With `trim`, rows that come with padding are fed without it.
        """

    def example(self) -> Tensors:
        """A valid feed of one made-up row."""

    def remarks(self) -> list[Remark]:
        """What the user should know about the rows prepared so far."""


def prepare_all(
    feeder: Feeder, batches: Iterator[Batch], first_row: int, *, trim: bool
) -> Iterator[tuple[Batch, Prepared]]:
    """Prepare batches whose last columns are the feeder's `reads`.

    A feeder whose rows are slow to prepare has a method `prepare_ahead` with these arguments,
    which may read ahead and divide the rows in its own way.
    """
    if ahead := getattr(feeder, "prepare_ahead", None):
        yield from ahead(batches, first_row, trim=trim)
        return
    for columns in batches:
        prepared = feeder.prepare(own_columns(feeder, columns), first_row, trim=trim)
        yield columns, prepared
        first_row += prepared.rows


def own_columns(feeder: Feeder, columns: Batch) -> Batch:
    return columns[len(columns) - len(feeder.reads) :]


def fixed_batch(inputs: Sequence[NodeArg]) -> int | None:
    sizes = (size for arg in inputs for size in arg.shape[:1])
    return max((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def at_least(number: int, noun: str) -> str:
    return ("at least " if number >= MOST_REPORTED else "") + counted(number, noun)
