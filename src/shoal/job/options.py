"""What a job is asked to do, and what it tells."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

Pool = Literal["mean", "cls", "none"]


@dataclass(frozen=True)
class TextOptions:
    """How a column of text reaches the model, and what becomes of the token vectors."""

    column: str
    pool: Pool | None = None
    normalize: bool = False
    max_length: int | None = None
    tokenizer: Path | None = None

    @property
    def pools(self) -> bool:
        return self.pool in ("mean", "cls")


@dataclass(frozen=True)
class Job:
    """Each entry of `keep` is a column's name, or several with commas between them."""

    model: str
    data: Path
    output: Path
    keep: tuple[str, ...] = ()
    text: TextOptions | None = None
    threads: int | None = None
    cache_dir: Path | None = None


@dataclass(frozen=True)
class Summary:
    """The rows written, and anything about them that the user should know."""

    rows: int
    remarks: list[str]


class Reporter(Protocol):
    def note(self, message: str) -> None:
        """Tell of a choice that the job made."""

    def advance(self, done: float, total: int) -> None:
        """Rows finish out of order, so `done` is their share of the work, in rows."""
