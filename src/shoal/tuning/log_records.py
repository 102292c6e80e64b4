"""What the tuner tried, as plain data. `log_writer` stores it and `log_reader` loads it."""

from dataclasses import dataclass
from typing import Any, Literal

# Raise it when an older shoal would misread a log; adding a JSON key does not need that.
FORMAT_VERSION = 1

Failure = Literal["wrong_result", "redzone_modified", "disqualified"]


@dataclass(frozen=True)
class Result:
    """One candidate's outcome. `config` is JSON data; `seconds` is None if it was not timed."""

    backend: str
    config: dict[str, Any]
    seconds: float | None
    scratch_bytes: int = 0
    failure: Failure | None = None
    message: str = ""


@dataclass(frozen=True)
class Record:
    """Every candidate tried for one problem, which `count` steps of the model share.

    `winner` indexes `results`. It is not always the fastest, because a default is replaced only
    by a clear margin.
    """

    name: str
    problem: dict[str, Any]
    device: str
    compiler: str
    count: int
    results: tuple[Result, ...]
    winner: int | None
