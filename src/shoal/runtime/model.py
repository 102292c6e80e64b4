"""What code above the runtime sees of a loaded model, wherever that runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from shoal.errors import InputError, needs_whole_model
from shoal.runtime.execution.calls import Calls

if TYPE_CHECKING:
    from shoal.model.signature import Signature
    from shoal.runtime.batching import Batching
    from shoal.runtime.boundary.feeds import Feed
    from shoal.runtime.info import ModelInfo
    from shoal.tuning.logs.records import Record


@dataclass
class RunReport:
    """What has happened in `calls` and in `run_batches`, for the caller to take and tell.

    `error_seen` is the worst among the rows that were checked against a tolerance, if one applies.
    """

    notes: list[str] = field(default_factory=list)
    error_seen: float | None = None
    rows_redone: int = 0
    calls: Calls = field(default_factory=Calls)


@dataclass(frozen=True)
class Comparison:
    """The median time of a call, beside ONNX Runtime's.

    `difference` describes one from the standard's answer that is allowed, and `peer_fault` one of
    ONNX Runtime's own.
    """

    feed: Feed
    machine: str
    seconds: float
    peer_seconds: float
    difference: str
    peer_fault: str


class Model(Protocol):
    """On the CPU, on a GPU, split over a group, or on shards of its own. Callers `close` it."""

    info: ModelInfo
    report: RunReport

    @property
    def signature(self) -> Signature:
        return self.info.signature

    @property
    def batching(self) -> Batching: ...

    def run(
        self, feed: Feed, outputs: Sequence[str] | None = None, options: Any = None
    ) -> list[Any]:
        """The named outputs, or all of them, for exactly this feed. `options` are RunOptions."""

    def run_on_device(self, feed: Feed, outputs: Sequence[str] | None, options: Any) -> list[Any]:
        """As `run`, but tensors of numbers stay on the GPU."""
        raise _needs_gpu()

    def read_device(self, address: int, shape: Sequence[int], dtype: Any) -> Any:
        """A copy of a tensor in the GPU's memory, as an array there that `run` takes."""
        raise _needs_gpu()

    def write_device(self, address: int, array: Any) -> None:
        """Copy one of `run_on_device`'s outputs to that place in the GPU's memory."""
        raise _needs_gpu()

    def ort_session(self, *, must_be_right: bool) -> Any:
        """ONNX Runtime's own session of the whole model, for what only that can do."""
        raise needs_whole_model("using ONNX Runtime's own session")

    def run_batches(
        self, feeds: Iterable[Feed], outputs: Sequence[str] | None = None
    ) -> Iterator[list[Any]]:
        """The outputs of each feed, in order. It may read a few feeds ahead.

        Maps come and may go as `MapColumns`. The caller answers for whether rows may share a feed.
        """

    def run_beside(self, feed: Feed, outputs: Sequence[str]) -> list[Any]:
        """As `run_batches` for one feed, which leaves the other threads to other callers."""
        [results] = self.run_batches([feed], outputs)
        return results

    def is_tuned(self, feed: Feed) -> bool:
        """Whether tuning has nothing to add for feeds of about this size."""

    def tune(
        self, feeds: Sequence[Feed], budget: float, records: list[Record] | None = None
    ) -> list[Record]:
        """Choose for these samples within `budget` seconds, and keep the choices in the cache.

        The records are those of the candidates that were tried for a model that is not split.
        A caller that gives an empty list of `records` has them even if this is interrupted.
        """

    def compare_with_ort(self, feeds: Sequence[Feed]) -> Iterator[Comparison]:
        """Time each feed on both. A difference in their answers that has no excuse raises."""
        raise needs_whole_model("a comparison with ONNX Runtime")

    def explain(self) -> str:
        """What runs where, for people."""

    def close(self) -> None:
        """Stop any processes that it started."""
        return


def _needs_gpu() -> InputError:
    return InputError(
        "keeping a tensor on the GPU needs a session on a CUDA device",
        hint='make the session with `device="cuda"`',
    )
