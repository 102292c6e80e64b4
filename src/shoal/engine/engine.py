"""Executes a model: on its plan where that holds, and otherwise on ONNX Runtime."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from shoal.backends.cpu.language import host
from shoal.backends.cpu.pool import shared_pool
from shoal.backends.cpu.program import Machine
from shoal.backends.mixed import General
from shoal.backends.ort import OrtSettings
from shoal.cache import Cache
from shoal.engine import loading
from shoal.engine.execution import Execution
from shoal.engine.feeds import Boundary, Feed, OutsidePlan
from shoal.engine.variants import Variants
from shoal.errors import InputError, ModelError
from shoal.memory import release_freed
from shoal.model.signature import Signature
from shoal.model.source import ModelSource
from shoal.plan.steps import CompiledRegion, Plan
from shoal.threads import available_threads
from shoal.tuning.checks import difference

if TYPE_CHECKING:
    from concurrent.futures import Future

    from shoal.tuning.log_records import Record


class Engine:
    """A loaded model. `ort_options` and `ort_arguments` are the user's, for ONNX Runtime."""

    signature: Signature
    plan: Plan
    ort: General

    def __init__(
        self,
        model: Any,
        *,
        threads: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        ort_options: Any = None,
        ort_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self.threads = threads or available_threads()
        source, cache = ModelSource(model), Cache(cache_dir)
        self.source = source
        settings = OrtSettings(self.threads, ort_options, ort_arguments or {})
        self.machine = Machine(host(), cache, shared_pool(self.threads, cache))
        loaded = loading.from_cache(source, cache, settings)
        try:
            self._adopt(loaded or loading.from_model(source, cache, settings))
        except loading.LostConstant:
            self._adopt(loading.from_model(source, cache, settings))
        release_freed()
        # Options can replace weights, and cannot be asked whether they do.
        self._unconfirmed = ort_options is not None
        if self._unconfirmed:
            self.signature = self.ort.signature()
        self.inputs, self.outputs = self.signature.inputs, self.signature.outputs
        self.boundary = Boundary(self.signature)
        self._weights = frozenset(arg.name for arg in self.signature.overridable)

    def _adopt(self, loaded: loading.Loaded) -> None:
        self.signature, self.ort, self.plan = loaded.signature, loaded.ort, loaded.plan
        self.variants = Variants(self.plan, self.machine)
        # By tuned class; None stands for the defaults.
        self._executions: dict[int | None, Execution] = {}
        if self.plan.regions:
            size = max(self.variants.tuned, default=None)
            variant = self.variants.default if size is None else self.variants.tuned[size]
            try:
                self._executions[size] = Execution.load(loaded, variant.choices, self.machine)
            except ModelError as error:
                self.leave_to_ort(error.message)
        if not self.plan.regions:
            self.ort.load()

    def leave_to_ort(self, reason: str) -> None:
        self.plan = Plan((), (), (reason,))

    @property
    def rows_independent(self) -> bool:
        """Whether axis 0 is proven to be a batch whose rows never mix."""
        regions = self.plan.regions
        if len(regions) != 1 or not isinstance(regions[0], CompiledRegion):
            return False
        return regions[0].batch is not None

    def run(
        self, feed: Feed, outputs: Sequence[str] | None = None, options: Any = None
    ) -> list[Any]:
        """Compute the named outputs, or all of them, for exactly this feed."""
        names, feed = self.boundary.outputs(outputs), self.boundary.feed(feed)
        # Run options can stop a run, and can replace weights through an adapter.
        if options is not None and (options.terminate or self._weights):
            return self.ort.run(names, feed, options)
        results = self._run(self._execution_for(feed), feed, names, options=options)
        return self._confirm(feed, names, results) if self._unconfirmed else results

    def run_batches(
        self, feeds: Iterable[Feed], outputs: Sequence[str] | None = None
    ) -> Iterator[list[Any]]:
        """Run feeds side by side, reading a few ahead, and yield their outputs in order.

        Each thread takes whole feeds, so none ever waits for another. The first feed decides
        which choices serve them all, so that the weights are held in one layout only.
        """
        from concurrent.futures import ThreadPoolExecutor

        names, execution = self.boundary.outputs(outputs), None
        running: deque[Future[list[Any]]] = deque()
        workers = ThreadPoolExecutor(self.threads, "shoal")
        try:
            for number, feed in enumerate(map(self.boundary.feed, feeds)):
                execution = execution if number else self._execution_for(feed)
                if execution is None or execution.sessions:  # ONNX Runtime has its own threads.
                    yield self._run(execution, feed, names)
                    continue
                running.append(workers.submit(self._run, execution, feed, names, alone=True))
                if len(running) > 3 * self.threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            workers.shutdown(cancel_futures=True)

    def is_tuned(self, feed: Feed) -> bool:
        """Whether tuning has nothing to add for feeds of about this size."""
        if not self.plan.regions:
            return True
        return self.variants.nearest(self.variants.class_of(self.boundary.feed(feed))) is not None

    def tune(self, feeds: Sequence[Feed], budget: float) -> list[Record]:
        """Choose kernels for these samples within `budget` seconds, and remember them."""
        deadline = time.monotonic() + budget
        from shoal.engine.tuning import Tuner

        checked = [self.boundary.feed(feed) for feed in feeds]
        if not self.plan.regions:
            return []
        usable = [feed for feed in checked if self._weights.isdisjoint(feed)]
        tuner = Tuner(self._execution(None), self.ort, self.boundary.outputs(None), self.machine)
        for size, variant, execution in tuner.tune_classes(usable, self.variants, deadline):
            self._executions[size] = execution
            self.variants.remember(size, variant)
        if not any(variant.on_ort for variant in self.variants.tuned.values()):
            self.ort.unload()
        return tuner.records

    def explain(self) -> str:
        from shoal.engine.explain import explain

        sessions = next(iter(self._executions.values())).sessions if self.plan.regions else {}
        return explain(self.plan, self.variants, self.machine, sessions or {0: self.ort})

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

    def _confirm(self, feed: Feed, names: Sequence[str], results: list[Any]) -> list[Any]:
        """Keep the plan only if, under the user's options, ONNX Runtime agrees with it."""
        execution = self._execution_for(feed)
        if execution:
            everything = self.boundary.outputs(None)
            with suppress(OutsidePlan):
                values = execution.run(feed)
                if difference([values[x] for x in everything], self.ort.run(everything, feed)):
                    self.leave_to_ort("the session options change the model's results")
                    results = self.ort.run(names, feed)
                self._unconfirmed = False
        return results
