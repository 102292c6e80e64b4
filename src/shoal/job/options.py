"""What a job is asked to do, and what it tells."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeGuard

import pyarrow as pa

from shoal.base.options import NO_OPTIONS, Options
from shoal.tables.table_options import AS_SAVED, TableOptions


@dataclass(frozen=True)
class Job:
    """Each entry of `keep` is a column's name, or several with commas between them.

    `data` is whatever `open_source` takes. Without an `output`, the rows stay in memory.
    `options` are those of the tasks.
    """

    model: Any
    data: Any
    output: Path | None
    keep: tuple[str, ...] = ()
    options: Options = NO_OPTIONS
    threads: int | None = None
    cache_dir: Path | None = None
    rejects: Path | None = None
    tolerance: float | None = None
    device: str = "cpu"
    workers: int | None = None
    ray: str | None = None
    shards: int | None = None
    table: TableOptions = AS_SAVED


@dataclass(frozen=True)
class Summary:
    """The rows written, and anything about them that the user should know.

    `resumed` rows of the data came from a checkpoint. Where a row gives several, `origins` has
    the place in the data of each row of the `table`.
    """

    rows: int
    resumed: int
    kept: list[str]
    remarks: list[str]
    table: pa.Table | None
    origins: list[int] | None = None


def is_path(given: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(given, str | os.PathLike)


class Reporter(Protocol):
    def note(self, message: str) -> None:
        """Tell of a choice that the job made."""

    def advance(self, done: float, total: int) -> None:
        """Rows finish out of order, so `done` is their share of the work, in rows."""
