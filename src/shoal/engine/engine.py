"""Executes a model: on its plan where that holds, and otherwise on ONNX Runtime."""

from __future__ import annotations

import copy
import os
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from shoal.backends.cpu.language import host
from shoal.backends.cpu.pool import shared_pool
from shoal.backends.cpu.program import Machine
from shoal.backends.mixed import General
from shoal.backends.ort import OrtSession, OrtSettings
from shoal.backends.ort_options import own_options, replace_weights
from shoal.cache import Cache
from shoal.engine import loading
from shoal.engine.execution import Execution
from shoal.engine.feeds import Boundary, Feed, OutsidePlan
from shoal.engine.maps import Edges, joined
from shoal.engine.proofs import Proven, proofs_of
from shoal.engine.replays import Replays, key_of_call
from shoal.engine.variants import Variants
from shoal.engine.whole import whole_model
from shoal.errors import InputError, ModelError
from shoal.memory import release_freed
from shoal.model.source import ModelSource
from shoal.plan.steps import CompiledRegion, Plan
from shoal.settings import check_device, check_tolerance
from shoal.threads import available_threads

if TYPE_CHECKING:
    from concurrent.futures import Future

    from shoal.tuning.log_records import Record


class Engine:
    """A loaded model. `ort_options` and `ort_arguments` are the user's, for ONNX Runtime.

    `signature` is the model's own. `source`, `plan`, `boundary` and `ort` are those of its core,
    which has plain tensors in place of the `edges`.
    """

    def __init__(
        self,
        model: Any,
        *,
        threads: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        tolerance: float | None = None,
        device: str = "cpu",
        ort_options: Any = None,
        ort_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        check_device(device)
        check_tolerance(tolerance)
        self.tolerance = float(tolerance or 0)
        # What `run_batches` did about the tolerance, for a job to take and tell, and what it saw.
        self.notes: list[str] = []
        self.error_seen: float | None = None
        self.threads = threads or available_threads()
        source, cache = ModelSource(model), Cache(cache_dir)
        self.machine = Machine(host(), cache, shared_pool(self.threads, cache))
        theirs = OrtSettings(self.threads, ort_options, ort_arguments or {})
        self._original = whole_model(source, {}, theirs, mixed=False)
        self._replays = Replays()
        try:
            ours = replace(theirs, options=ort_options and own_options(like=ort_options))
            loading.load(source, cache, ours, partial(self._adopt, theirs))
        except ModelError as refusal:
            if ort_options is None:
                raise
            # The options may bring the operators or the weights that are missing.
            try:
                self._adopt(theirs, loading.as_it_stands(source, self._original, cache))
            except ModelError:
                raise refusal from None
        if ort_options and ort_options.optimized_model_filepath and self._original is not self.ort:
            self._original.load()  # Which writes the file.
            self._original.unload()
        release_freed()

    def _adopt(self, theirs: OrtSettings, loaded: loading.Loaded) -> None:
        if theirs.options and (reason := _needs_their_options(theirs.options, loaded)):
            loaded = loading.as_it_stands(
                loaded.original, self._original, self.machine.cache, reason
            )
        elif theirs.options and not loaded.plan.regions and isinstance(loaded.general, OrtSession):
            loaded = replace(loaded, general=loaded.general.under(theirs))
        self.source, self.ort, self.plan = loaded.source, loaded.general, loaded.plan
        self.edges, self.boundary = (
            Edges(loaded.edges, loaded.signature),
            Boundary(loaded.signature),
        )
        self.digests = loaded.digests
        self.signature = self.edges.signature
        self.inputs, self.outputs = self.signature.inputs, self.signature.outputs
        self._weights = frozenset(arg.name for arg in self.signature.overridable)
        self.variants = Variants(self.plan, self.machine, loaded.digests)
        # By tuned class; None stands for the defaults.
        self._executions: dict[int | None, Execution] = {}
        if self.variants.distrust:
            self._leave_to_ort(self.variants.distrust)
        if self.plan.regions:
            size = max(self.variants.tuned, default=None)
            variant = self.variants.default if size is None else self.variants.tuned[size]
            try:
                self._executions[size] = Execution.load(loaded, variant.choices, self.machine)
            except ModelError as error:
                self._leave_to_ort(error.message)
        if not self.plan.regions:
            self.ort.load()

    def _leave_to_ort(self, reason: str) -> None:
        self.plan, self._replays = Plan((), (), (reason,)), Replays()

    @property
    def rows_independent(self) -> bool:
        """Whether the plan itself proves that axis 0 is a batch whose rows never mix."""
        regions = self.plan.regions
        if len(regions) != 1 or not isinstance(regions[0], CompiledRegion):
            return False
        return regions[0].batch is not None

    @cached_property
    def proofs(self) -> dict[str, Proven]:
        """By output. These cover any model, but take a second to make the first time."""
        return proofs_of(self.source, self.machine.cache, self.boundary.names)

    @property
    def unchanged(self) -> General:
        """The whole model, edges and all, for what only ONNX Runtime's own session can do."""
        return self._original if self.edges.notes and isinstance(self.ort, OrtSession) else self.ort

    def run(
        self, feed: Feed, outputs: Sequence[str] | None = None, options: Any = None
    ) -> list[Any]:
        """Compute the named outputs, or all of them, for exactly this feed."""
        # Run options can stop a run, and can replace weights through an adapter.
        needs_ort = options is not None and bool(options.terminate or self._weights)
        key = None if needs_ort else key_of_call(feed, outputs)
        results = self._replays.run(key, feed)
        if results is not None:
            if self.edges.outputs:
                self.edges.from_core(outputs or self.boundary.names, results, dicts=True)
            return results
        names, core_feed = self.boundary.outputs(outputs), self._checked(feed)
        if self.edges.inputs and (rows := self._rows_to_run_singly(core_feed, names)):
            singly = zip(
                *(self.run(self._row(feed, i), names, options) for i in range(rows)), strict=True
            )
            return [joined(each, name) for name, each in zip(names, singly, strict=True)]
        execution, replays = None if needs_ort else self._execution_for(core_feed), self._replays
        results = self._run(execution, core_feed, names, options=options)
        # An output that is asked for twice is given as two arrays.
        results = [copy.copy(x) if names[i] in names[:i] else x for i, x in enumerate(results)]
        if execution and key and replays.wants(key):
            replays.offer(key, execution.replay(core_feed, names))
        return self.edges.from_core(names, results, dicts=True)

    def _checked(self, feed: Feed) -> dict[str, Any]:
        return self.boundary.feed(self.edges.to_core(feed))

    def _rows_to_run_singly(self, feed: Feed, names: Sequence[str]) -> int:
        """The model takes one map, so a list of them is a batch only if that changes nothing."""
        counts = {len(feed[name]) for name in self.edges.inputs}
        if len(counts) > 1:
            raise InputError(
                "the lists of dicts differ in length", hint="give one dict for each row"
            )
        rows = counts.pop()
        if rows < 2 or self.rows_independent:
            return 0
        return rows if any(self.proofs[name].mixes_rows for name in names) else 0

    def _row(self, feed: Feed, i: int) -> Feed:
        return {name: x[i] if name in self.edges.inputs else x for name, x in feed.items()}

    def run_batches(
        self, feeds: Iterable[Feed], outputs: Sequence[str] | None = None
    ) -> Iterator[list[Any]]:
        """Run feeds side by side, reading a few ahead, and yield their outputs in order.

        Each thread takes whole feeds, so none ever waits for another. The first feed decides
        which choices serve them all, so that the weights are held in one layout only. Maps come
        and may go as `MapColumns`, and the caller answers for whether rows may share a feed.
        """
        from concurrent.futures import ThreadPoolExecutor

        names, execution = self.boundary.outputs(outputs), None
        finished = partial(self.edges.from_core, names, dicts=False)
        running: deque[Future[list[Any]]] = deque()
        workers = ThreadPoolExecutor(self.threads, "shoal")
        try:
            for number, feed in enumerate(map(self._checked, feeds)):
                execution = execution if number else self._execution_for(feed)
                if execution is None or execution.sessions:  # ONNX Runtime has its own threads.
                    yield finished(self._run(execution, feed, names))
                    continue
                running.append(workers.submit(self._run, execution, feed, names, alone=True))
                if len(running) > 3 * self.threads:
                    yield finished(running.popleft().result())
            while running:
                yield finished(running.popleft().result())
        finally:
            workers.shutdown(cancel_futures=True)

    def is_tuned(self, feed: Feed) -> bool:
        """Whether tuning has nothing to add for feeds of about this size."""
        if not self.plan.regions:
            return True
        return self.variants.nearest(self.variants.class_of(self._checked(feed))) is not None

    def tune(self, feeds: Sequence[Feed], budget: float) -> list[Record]:
        """Choose kernels for these samples within `budget` seconds, and remember them."""
        deadline = time.monotonic() + budget
        from shoal.engine.tuning import Disagreement, Sample, Tuner

        usable = [feed for feed in map(self._checked, feeds) if self._weights.isdisjoint(feed)]
        if not self.plan.regions:
            return []
        by_size, tuned = (
            {self.variants.class_of(x): x for x in reversed(usable)},
            self.variants.tuned,
        )
        samples = [
            Sample(size, by_size[size], self._execution(size) if size in tuned else None)
            for size in sorted(by_size, reverse=True)
        ]
        tuner = Tuner(self._execution(None), self.ort, self.boundary.names, self.machine)
        try:
            for size, variant, execution in tuner.tune(samples, deadline):
                self._executions[size] = execution
                self.variants.remember(size, variant)
                self._replays = Replays()
        except Disagreement as reason:
            self.variants.remember_distrust(str(reason))
            self._leave_to_ort(str(reason))
        self._unload_idle_ort()
        return tuner.records

    def explain(self) -> str:
        from shoal.engine.explain import explain

        sessions = next(iter(self._executions.values())).sessions if self.plan.regions else {}
        text = explain(self.plan, self.variants, self.machine, sessions or {0: self.ort})
        return "\n".join([text, *self.edges.notes])

    def _unload_idle_ort(self) -> None:
        if self.plan.regions and not any(
            each.on_ort for each in list(self.variants.tuned.values())
        ):
            self.ort.unload()

    def _run(
        self,
        execution: Execution | None,
        feed: Feed,
        names: Sequence[str],
        *,
        alone: bool = False,
        options: Any = None,
    ) -> list[Any]:
        if execution is None:
            return self.ort.run(names, feed, options)
        try:
            values = execution.run(feed, alone=alone)
        except OutsidePlan as outside:
            reason = str(outside)
        else:
            return [values[name] for name in names]
        try:
            return self.ort.run(names, feed, options)
        except InputError as error:
            self._unload_idle_ort()  # It would keep all the memory that the attempt took.
            hint = f"{error.hint}. In ONNX Runtime, {error.message}"
            raise InputError(f"the model cannot take this feed: {reason}", hint) from error

    def _execution_for(self, feed: Feed) -> Execution | None:
        """None where the whole model runs on ONNX Runtime."""
        if not self.plan.regions or not self._weights.isdisjoint(feed):
            return None
        size = self.variants.nearest(self.variants.class_of(feed)) if self.variants.tuned else None
        return (
            None if size is not None and self.variants.tuned[size].on_ort else self._execution(size)
        )

    def _execution(self, size: int | None) -> Execution:
        if size not in self._executions:
            variant = self.variants.default if size is None else self.variants.tuned[size]
            self._executions[size] = next(iter(self._executions.values())).under(variant.choices)
        return self._executions[size]


def _needs_their_options(options: Any, loaded: loading.Loaded) -> str | None:
    if options.enable_profiling:
        if not isinstance(loaded.general, OrtSession):
            warnings.warn(
                "profiling needs ONNX Runtime, whose answer may differ; see `shoal check`",
                stacklevel=2,
            )
        return "ONNX Runtime's profiler was asked for"
    if loaded.probe and replace_weights(options, bytes(loaded.constants.read(loaded.probe))):
        return "the session options replace weights"
    return None
