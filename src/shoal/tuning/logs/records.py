"""What the tuner tried, as plain data. `writer` stores it and `reader` loads it."""

from dataclasses import dataclass
from typing import Any, Literal

# Raise it when an older shoal would misread a log; adding a JSON key does not need that.
FORMAT_VERSION = 2
# Version 2 is that of a GPU's records, so older readers still open a CPU's.
CPU_FORMAT_VERSION = 1
# The back end whose configs have an `engine`, and `knobs` by number.
CUDNN = "cudnn"
# Starts the name of a record of whole runs, whose first result is that of the defaults.
WHOLE_MODEL = "whole model: "

Failure = Literal["wrong_result", "redzone_modified", "disqualified"]


@dataclass(frozen=True)
class Result:
    """One candidate's outcome. `config` is JSON data; `seconds` is None if it was not timed.

    Only other programs' logs have a `failure` of unknown kind.
    """

    backend: str
    config: dict[str, Any]
    seconds: float | None
    scratch_bytes: int = 0
    failure: Failure | Literal["unknown"] | None = None
    message: str = ""


@dataclass(frozen=True)
class Record:
    """Every candidate tried for one problem, which `count` steps of the model share.

    `winner` indexes `results`. It is not always the fastest, because a default is replaced only
    by a clear margin. Only a GPU's records have the last three fields.
    """

    name: str
    problem: dict[str, Any]
    device: str
    compiler: str
    count: int
    results: tuple[Result, ...]
    winner: int | None
    cudnn_version: str | None = None
    compute_capability: str | None = None
    pci_bus_id: str | None = None
