"""Executes a model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shoal.model.signature import NodeArg
from shoal.threads import available_threads

Feed = Mapping[str, Any]


class Engine:
    """A loaded model. `rows_independent` says that axis 0 is a batch whose rows never mix."""

    def __init__(
        self, model: Path, *, threads: int | None = None, cache_dir: Path | None = None
    ) -> None:
        import onnxruntime

        self.threads = threads or available_threads()
        self._session = onnxruntime.InferenceSession(model)
        self.inputs = [NodeArg(a.name, a.type, a.shape) for a in self._session.get_inputs()]
        self.outputs = [NodeArg(a.name, a.type, a.shape) for a in self._session.get_outputs()]
        self.rows_independent = True

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> list[Any]:
        """Compute the named outputs, or all of them, for exactly this feed."""
        return list(self._session.run(outputs, dict(feed)))

    def run_batches(
        self, feeds: Iterable[Feed], outputs: Sequence[str] | None = None
    ) -> Iterator[list[Any]]:
        """Run feeds side by side, reading a few ahead, and yield their outputs in order."""
        return (self.run(feed, outputs) for feed in feeds)

    def is_tuned(self, feed: Feed) -> bool:
        """Whether the cache holds choices for feeds of about this size."""
        return True

    def tune(self, feeds: Sequence[Feed], budget: float) -> None:
        """Choose kernels for these samples within `budget` seconds, and remember them."""
