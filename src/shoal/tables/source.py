"""What every reader of tables offers."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import pyarrow as pa

from shoal.base.plurals import and_more
from shoal.errors import DataError, MissingColumnError

# Rows are grouped by length within a batch, so it holds many of each common length.
BATCH_ROWS = 2048
# Rows of plain numbers cost so little that the work for each batch would show.
NUMERIC_BATCH_ROWS = 16384
BATCH_BYTES = 2 << 20

# Marks a field of numbers in which a member that a JSON object lacks is 0, and not null.
ZERO_IF_ABSENT = {b"shoal.absent": b"0"}

WEAK_HEADER = "say --no-header if these names are a row of data, and --header if not"

# How a column is wanted: as values for a model, as text for a tokenizer, or for copying, either
# with its type or to a text format. A type that changes no value may take a pass to find.
Form = Literal["typed", "text", "exact", "verbatim"]


@dataclass(frozen=True)
class Wanted:
    """What the model takes, which is asked only where the data leaves doubt.

    `names` are the columns that the user has named for texts, images or recordings.
    """

    images: Callable[[], bool] = bool
    text: Callable[[], bool] = bool
    names: tuple[str, ...] = ()
    audio: bool = False


ANYTHING = Wanted()


class Source(ABC):
    """A table that can be read any number of times, a batch at a time. Rows count from 1."""

    def __init__(self, path: str) -> None:
        # What messages call the table.
        self.path = path
        self.names: list[str] = []
        # Those of `names` that label rows, and so are no features.
        self.index_columns: list[str] = []
        # Those without which an output would not say what its rows are for.
        self.always_kept: list[str] = []
        # An object on S3 stands here by its address.
        self.files: list[Path] = []
        # What was detected. Reading may add to it.
        self.notes: list[str] = []
        self.blank_lines = 0
        # A workbook's other sheets with data, in order, unless --sheet chose this one.
        self.other_sheets: list[str] = []
        # If the header was guessed: the error for whoever finds that it may be a row.
        self.guessed_header: DataError | None = None
        # Whether the header looks like the rows, so that only naming a column vouches for it.
        self.has_weak_header = False
        # Whether there are neither rows nor a header, so that any column may be asked for.
        self.is_blank = False
        # Whether the rows are JSON objects, which may simply lack a member.
        self.has_members = False
        # If set, it came from a stranger. Its cells hold files as base64, and never name any.
        self.is_untrusted = False
        # Set by a task that chose among columns by their cells, so other rows may choose otherwise.
        self.cells_chose = False
        # If set, a record that cannot be read keeps its row, and `bad_rows` gives the reason.
        self.tolerant = False
        self.bad_rows: dict[int, str] = {}

    @abstractmethod
    def estimate_rows(self) -> int:
        """About how many rows there are, without reading them."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes whenever the content could have."""

    def field(self, name: str, form: Form) -> pa.Field:
        """The field under which `batches` gives this column in this form. By default it is text."""
        self.require(name)
        return pa.field(name, pa.string())

    @abstractmethod
    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        """Runs of rows in order, after the first `skip`, as one array for each field.

        A field comes from `field`, or has the type of number that the column is wanted in.
        Where a cell is not of that type, the batch has the column as text, with decimal points.
        """

    def count_rows(self) -> int:
        """The exact number of rows, which may take a pass over the table."""
        return self.estimate_rows()

    def levels(self, name: str) -> pa.Array | None:
        """The levels, in order, of a column that was stored as categorical."""
        return None

    def landmarks(self) -> Sequence[int]:
        """The rising counts of rows that `batches` skips without reading them, all rows last.

        There are none unless another process could open the table, and read from there itself.
        """
        return ()

    def most_bytes(self, names: Sequence[str], start: int, stop: int) -> float:
        """A bound on these columns between two landmarks, where it can be far above the usual."""
        return 0

    def stamps(self) -> list[str]:
        """As `fingerprint`, but the same by whatever path the table is reached."""
        return [self.fingerprint()]

    def place(self, row: int) -> str:
        """Where a row stands, such as "line 17 of a.csv". Quickest in ascending order."""
        return f"row {row} of {self.path}"

    def places(self, rows: Iterable[int]) -> list[str]:
        wanted = list(map(int, rows))
        found = {row: self.place(row) for row in sorted(set(wanted))}
        return [found[row] for row in wanted]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def refuse_row(self, row: int, reason: str, hint: str) -> None:
        """List a row that cannot be read, or stop at it."""
        if not self.tolerant:
            raise DataError(f"{self.place(row)}: {reason}", hint=hint)
        self.bad_rows[row] = sys.intern(reason)

    def require(self, name: str) -> None:
        """Fail unless exactly one column has this name."""
        if self._counts[name] > 1:
            raise DataError(
                f"{self.path} has {self._counts[name]} columns named {name!r}",
                hint="give the columns different names",
            )
        if not self._counts[name]:
            raise MissingColumnError(
                f"{self.path} has no column {name!r}", hint=self.describe_columns()
            )

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(self.names)

    def describe_columns(self) -> str:
        """The columns, worded for a hint."""
        more = and_more(len(self.names), 20)
        if self.has_weak_header:
            more += f"; {WEAK_HEADER}"
        return f"its columns are {', '.join(map(brief, self.names[:20])) or 'none'}{more}"


def brief(value: object) -> str:
    """A user's value, quoted and short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def listed(items: Sequence[object], most: int = 8) -> str:
    """The first few of the user's names or values, worded for a message."""
    return ", ".join(map(brief, items[:most])) + and_more(len(items), most)


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or kind == pa.bool_())


def batch_rows(fields: Sequence[pa.Field]) -> int:
    """The most rows for a batch of these fields. An integer may be an id beside a text."""
    has_floats = any(pa.types.is_floating(field.type) for field in fields)
    is_numeric = has_floats or all(is_number(field.type) for field in fields)
    return NUMERIC_BATCH_ROWS if is_numeric else BATCH_ROWS


def in_even_slices(columns: list[pa.Array], start: int, most: int) -> Iterator[list[pa.Array]]:
    """The rows from `start` on, in the fewest slices of at most `most` rows."""
    count = len(columns[0]) - start if columns else 0
    slices = -(-count // most)
    if slices == 1 and not start:
        yield columns
        return
    for index in range(slices):
        first, last = (start + count * edge // slices for edge in (index, index + 1))
        yield [column.slice(first, last - first) for column in columns]
