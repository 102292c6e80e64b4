"""One shape for every log, whoever wrote it. Its field names are those of `shoal log --json`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from shoal.tuning.logs.records import Record, Result


@dataclass(frozen=True)
class ProblemSummary:
    """One tuned problem. Whatever the file does not say is None.

    `winner` indexes `results`. TensorFlow's and XLA's logs mark none, so there it is the fastest
    that did not fail, and `winner_is` says so.
    """

    name: str
    results: tuple[Result, ...]
    winner: int | None
    winner_is: Literal["recorded", "fastest"] = "recorded"
    problem: dict[str, Any] = field(default_factory=dict)
    count: int | None = None
    device: str | None = None
    compute_capability: str | None = None
    cudnn_version: str | None = None
    blas_version: str | None = None
    compiler: str | None = None
    pci_bus_id: str | None = None


def summarise(record: Record) -> ProblemSummary:
    return ProblemSummary(
        name=record.name,
        results=record.results,
        winner=record.winner,
        problem=record.problem,
        count=record.count,
        device=record.device,
        compiler=record.compiler,
        cudnn_version=record.cudnn_version,
        compute_capability=record.compute_capability,
        pci_bus_id=record.pci_bus_id,
    )
