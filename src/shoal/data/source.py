"""What every reader of tables offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TextIO, TypeVar

import pyarrow as pa

from shoal.errors import DataError

# Rows are grouped by length within a batch, so it holds many of each common length.
BATCH_ROWS = 2048
BATCH_BYTES = 2 << 20
# Bounds what an unclosed quote or a file without line breaks can pull into memory.
MAX_CHARACTERS = 1 << 26

# How a column is wanted: as values, as text for a tokenizer, or for copying to a text format.
Form = Literal["typed", "text", "verbatim"]
Row = TypeVar("Row")


class Source(ABC):
    """A table in a file, which can be read any number of times, a batch at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.names: list[str] = []
        self.blank_lines = 0

    @abstractmethod
    def count_rows(self) -> int:
        """The number of rows. Text formats are checked to their end, so that they fail early."""

    @abstractmethod
    def field(self, name: str, form: Form) -> pa.Field:
        """The field under which `batches` gives this column in this form."""

    @abstractmethod
    def batches(self, fields: Sequence[pa.Field]) -> Iterator[list[pa.Array]]:
        """Runs of rows in file order, as one array for each field."""

    def require(self, name: str) -> None:
        """Fail unless exactly one column has this name."""
        if self.names.count(name) > 1:
            raise DataError(
                f"{self.path} has {self.names.count(name)} columns named {name!r}",
                hint="give the columns different names",
            )
        if name not in self.names:
            raise DataError(f"{self.path} has no column {name!r}", hint=self.describe_columns())

    def describe_columns(self) -> str:
        """The columns, worded for a hint."""
        more = f" and {len(self.names) - 20} more" if len(self.names) > 20 else ""
        return f"its columns are {', '.join(map(brief, self.names[:20])) or 'none'}{more}"


def brief(value: object) -> str:
    """A user's value, quoted and short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def in_batches(rows: Iterable[tuple[Row, int]]) -> Iterator[list[Row]]:
    """Gather rows, each given with its size, into batches bounded in rows and in size."""
    batch: list[Row] = []
    total = 0
    for row, size in rows:
        batch.append(row)
        total += size
        if len(batch) == BATCH_ROWS or total >= BATCH_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


@contextmanager
def open_text(path: Path, newline: str) -> Iterator[TextIO]:
    """Open UTF-8 text, with or without a byte-order mark, and explain failures to read it."""
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            yield file
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise not_utf8(path, near) from error
    except OSError as error:
        raise unreadable(path, error) from error


def not_utf8(path: Path, near: object) -> DataError:
    return DataError(
        f"{path} is not UTF-8 text, near {brief(near)}",
        hint="save it uncompressed as UTF-8 (in Excel, 'CSV UTF-8'), or convert it with `iconv`",
    )


def unreadable(path: Path, error: OSError) -> DataError:
    return DataError(
        f"cannot read {path}: {error.strerror or error}", hint="check the path and its permissions"
    )
