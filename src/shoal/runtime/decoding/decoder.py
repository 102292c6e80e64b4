"""A decoder or an encoder-decoder, loaded: the `Model` of a task that generates."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from shoal.base.cache import Cache
from shoal.base.free_memory import free_memory
from shoal.base.memory import release_freed
from shoal.base.settings import check_tolerance
from shoal.errors import UnsupportedError
from shoal.ir.graph import NoKernel, require
from shoal.ir.regions import Plan
from shoal.model.signature import ModelMetadata, Signature
from shoal.runtime.batching import Batching
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.decoding.compiled import CompiledDecoder, CompiledStepper
from shoal.runtime.decoding.compiling import compile_decoder
from shoal.runtime.decoding.files import DecoderFiles, GraphFile
from shoal.runtime.decoding.narrowing import CheckedStepper, Narrowed, narrowed
from shoal.runtime.decoding.plain import PlainStepper
from shoal.runtime.decoding.roles import LOGITS, TOKENS, cache_tensors
from shoal.runtime.decoding.scheduler import Scheduler
from shoal.runtime.decoding.stepper import Stepper
from shoal.runtime.info import ModelInfo
from shoal.runtime.model import Model, RunReport

if TYPE_CHECKING:
    from shoal.tuning.logs.records import Record

# Where the system does not tell.
_USUAL_MEMORY = 8 << 30


class Decoder(Model):
    """It runs only through a `scheduler`. `load` opens one of its graphs as it stands.

    Its signature has the encoder's inputs, or else the tokens, and gives the logits. Its digests
    are those of all its `files`. Given `threads`, its step is compiled if it can be.
    """

    def __init__(
        self,
        files: DecoderFiles,
        load: Callable[[GraphFile], Model],
        cache_dir: str | os.PathLike[str] | None,
        threads: int | None,
        tolerance: float | None = None,
    ) -> None:
        check_tolerance(tolerance)
        self.files, self.report = files, RunReport()
        cache = cache_tensors(files)
        tokens = [arg for arg in files.step.inputs if arg.name in TOKENS]
        signature = Signature(
            files.encoder.inputs if files.encoder else tokens,
            [arg for arg in files.step.outputs if arg.name == LOGITS],
            [],
            ModelMetadata("", "", "", "", "", 0, {}),
        )
        digests = list(files.digests.values())
        self.info = ModelInfo(files.step.source, digests, Cache(cache_dir), [], signature)
        self._models: list[Model] = []

        def loaded(graph: GraphFile) -> Model:
            self._models.append(load(graph))
            return self._models[-1]

        self._encoder = encoder = loaded(files.encoder) if files.encoder else None
        self._how: CompiledDecoder | PlainStepper
        try:
            require(threads, "it does not run on this machine's CPU alone")
            self._how = compile_decoder(files, cache, encoder, self.info.cache, threads or 1)
        except NoKernel as reason:
            step = loaded(files.step)
            self._how = PlainStepper(
                cache, step, loaded(files.first) if files.first else step, encoder
            )
            self.report.notes.append(
                f"generating one sequence at a time, which is slower: {reason}"
            )
        self._narrowed = self._within(tolerance) if tolerance else None
        release_freed()
        self.cache_bytes = _free_bytes() // 2

    def _within(self, tolerance: float) -> Narrowed | None:
        how, found = self._how, None
        if isinstance(how, CompiledDecoder):
            found = narrowed(how, self.info.digests, tolerance)
        outcome = found.description if found else "the model stays exact, as nothing can narrow"
        self.report.notes.append(f"tolerance {tolerance:g} on the logits: {outcome}")
        return found

    def scheduler(self, cache_bytes: int | None = None) -> Scheduler:
        """A new one, whose caches take at most half the memory that was free after loading."""
        bound = cache_bytes or self.cache_bytes
        return Scheduler(self.stepper(), bound, _free_bytes, self.files.step.short_length)

    def stepper(self) -> Stepper:
        """For one thread."""
        if not isinstance(self._how, CompiledDecoder):
            return self._how
        if self._narrowed:
            return CheckedStepper(self._how, self._narrowed, self.report)
        return CompiledStepper(self._how)

    @property
    def encoder(self) -> Model:
        if not self._encoder:
            raise _no_single_pass()
        return self._encoder

    @property
    def batching(self) -> Batching:
        plan = Plan((), (), ("the steps that generate have kernels of their own",))
        return Batching(self.info, self._how.most_sequences, plan)

    def run(
        self, feed: Feed, outputs: Sequence[str] | None = None, options: Any = None
    ) -> list[Any]:
        raise _no_single_pass()

    def run_batches(
        self, feeds: Iterable[Feed], outputs: Sequence[str] | None = None
    ) -> Iterator[list[Any]]:
        return (self.run(feed, outputs) for feed in feeds)

    def is_tuned(self, feed: Feed) -> bool:
        return True

    def tune(
        self, feeds: Sequence[Feed], budget: float, records: list[Record] | None = None
    ) -> list[Record]:
        return records or []

    def explain(self) -> str:
        own = self._how.explain() if isinstance(self._how, CompiledDecoder) else ()
        return "\n".join([*(model.explain() for model in self._models), *own])

    def close(self) -> None:
        for model in self._models:
            model.close()


def _free_bytes() -> int:
    return min(free_memory().values(), default=_USUAL_MEMORY)


def _no_single_pass() -> UnsupportedError:
    return UnsupportedError(
        "a model that generates has no single pass to run, time or tune",
        hint="use `shoal run`, or name one of its graphs with --task raw",
    )
