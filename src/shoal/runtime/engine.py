"""The `Model` for this machine's CPU: it runs on its plan where that holds, or else falls back."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from shoal.backends.cpu.execution.program import Machine
from shoal.backends.cpu.language import host
from shoal.backends.cpu.threads.pool import shared_pool
from shoal.backends.mixed import General, MixedSession
from shoal.backends.ort import OrtSettings
from shoal.base.cache import Cache
from shoal.base.memory import release_freed, tuning_memory_errors
from shoal.base.settings import check_tolerance
from shoal.base.threads import available_threads
from shoal.errors import InputError, ModelError
from shoal.ir.regions import Plan
from shoal.ir.steps import GaveUp, OutsidePlan
from shoal.model.reading.source import ModelSource
from shoal.runtime.batching import Batching
from shoal.runtime.boundary.feeds import Feed, check_run_options, checked_samples
from shoal.runtime.boundary.maps import joined
from shoal.runtime.execution.execution import Execution, Loader
from shoal.runtime.execution.runner import Runner
from shoal.runtime.info import ModelInfo
from shoal.runtime.loading.fallback import Fallback
from shoal.runtime.loading.loaded import Loaded, left_to_ort
from shoal.runtime.loading.session_options import load_under_options
from shoal.runtime.model import Comparison, Model, RunReport
from shoal.runtime.tolerance.monitor import OffPlan, Run
from shoal.runtime.tolerance.online import OnlineCalibration
from shoal.runtime.tolerance.precision import Precision
from shoal.runtime.tolerance.tolerance import Tolerance
from shoal.runtime.tuning.mismatches import KnownMismatches

if TYPE_CHECKING:
    from shoal.tuning.logs.records import Record

# What choosing the arithmetic may take of a tuning's budget.
_CALIBRATION_SHARE = 0.75
_TUNED_FOR_ORT = "tuning found ONNX Runtime faster for feeds of this size"


class Engine(Model):
    """`ort_options` and `ort_arguments` are the user's, for ONNX Runtime."""

    def __init__(
        self,
        model: Any,
        *,
        threads: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        tolerance: float | None = None,
        ort_options: Any = None,
        ort_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        check_tolerance(tolerance)
        self.tolerance, self.threads = float(tolerance or 0), threads or available_threads()
        self.report = RunReport()
        self._calls = self.report.calls
        source, cache = ModelSource(model), Cache(cache_dir)
        self.machine = Machine(host(), cache, shared_pool(self.threads, cache))
        settings = OrtSettings(self.threads, ort_options, ort_arguments or {})
        load_under_options(source, cache, settings, self._adopt)
        release_freed()

    def _adopt(self, loaded: Loaded, original: General) -> Fallback:
        cache = self.machine.cache
        self.info = ModelInfo(
            loaded.source, loaded.digests, cache, loaded.edges, loaded.signature, loaded.original
        )
        self.fallback = Fallback(loaded.general, original, has_edges=bool(loaded.edges))
        self.is_quantised = loaded.plan.is_quantised
        self._overridable = frozenset(arg.name for arg in self.signature.overridable)
        self._region_sessions = loaded.region_sessions
        self._mismatches = known = KnownMismatches(self.machine, loaded.digests)
        if known.of_optimiser:
            self.fallback.stop_optimising()
        load = partial(Execution.load, loaded, self.machine)
        try:
            self._use(left_to_ort(known.of_plan) if known.of_plan else loaded.plan, load)
        except ModelError as error:
            self._use(left_to_ort(error.message), load)
        if not self.plan.regions:
            self.fallback.session.load()
        elif self.runner.loaded.sessions:
            self.machine.pool.share_cores()
        return self.fallback

    def _use(self, plan: Plan, load: Loader) -> None:
        self._arithmetic = self._arithmetic_for(plan, load)
        self._online = OnlineCalibration(self._arithmetic, self.report)
        self._has_plan = bool(plan.regions)
        self._calls.place = self._place()

    def _place(self) -> str:
        if self.plan.regions:
            return "generated kernels" + (" and ONNX Runtime" if self._region_sessions else "")
        is_mixed = isinstance(self.fallback.session, MixedSession)
        where = "ONNX Runtime and the reference evaluator" if is_mixed else "ONNX Runtime"
        return where + "".join(f" ({note})" for note in self.plan.notes[:1])

    def _arithmetic_for(self, plan: Plan, load: Loader) -> Tolerance:
        return Tolerance(self.tolerance, plan, self.machine, self.info, load)

    @property
    def runner(self) -> Runner:
        return self._arithmetic.runner

    @property
    def plan(self) -> Plan:
        return self.runner.plan

    @property
    def batching(self) -> Batching:
        return Batching(self.info, self.threads, self.plan)

    def run(
        self, feed: Feed, outputs: Sequence[str] | None = None, options: Any = None
    ) -> list[Any]:
        needs_ort = options is not None and self._needs_ort(options)
        info = self.info
        if info.strings:
            feed = info.strings.coded(feed)
        elif info.edges.inputs:
            given, feed = feed, info.checked(feed)
            # The model takes one map, so a list of them is a batch only if that changes nothing.
            if (rows := info.edges.rows_in(feed)) > 1:
                outputs = info.boundary.outputs(outputs)
                if self.batching.mixes_rows(outputs):
                    return self._run_singly(given, rows, outputs, options)
        if not self._has_plan and (results := self._run_unchecked(feed, outputs, options)):
            self._calls.planned += 1
            return results
        replays = self._arithmetic.runner.replays
        key = None if needs_ort else replays.key_of(feed, outputs)
        results = replays.run(key, feed)
        if results is not None:
            self._calls.planned += 1
            if info.edges.outputs:
                info.edges.from_core(outputs or info.boundary.names, results, dicts=True)
            return results
        is_on_ort = replays.on_ort and key in replays.on_ort
        if is_on_ort and (results := self._run_unchecked(feed, outputs, options)):
            self._calls.left_plan(_TUNED_FOR_ORT)
            return results
        names, core_feed = info.boundary.outputs(outputs), info.boundary.feed(feed)
        execution = None if needs_ort else self._execution_for(core_feed)
        results = self._run(execution, core_feed, names, options=options)
        if execution and key and replays.wants(key):
            replays.offer(key, execution.replay(core_feed, names))
        elif key and not execution and self._has_plan and self._overridable.isdisjoint(feed):
            replays.on_ort.put(key, None)
        return info.outputs_from_core(names, results)

    def _run_singly(self, feed: Feed, rows: int, names: Sequence[str], options: Any) -> list[Any]:
        singly = (self.run(self.info.edges.row(feed, i), names, options) for i in range(rows))
        return list(map(joined, zip(*singly, strict=True), names))

    def _run_unchecked(
        self, feed: Feed, outputs: Sequence[str] | None, options: Any
    ) -> list[Any] | None:
        """Wholly on ONNX Runtime, at the cost of its own call. None if that is not enough."""
        info = self.info
        if not info.boundary.suits_ort(feed, outputs):
            return None
        names = outputs or info.boundary.names
        results = self.fallback.session.try_run(names, feed, options)
        if results and info.edges.outputs:
            info.edges.from_core(names, results, dicts=True)
        return results

    def run_batches(
        self, feeds: Iterable[Feed], outputs: Sequence[str] | None = None
    ) -> Iterator[list[Any]]:
        """Feeds run side by side, but a lone one has all the threads.

        The first feed decides which choices serve them all, so that the weights are held in one
        layout only.
        """
        names, feeds = self.info.boundary.outputs(outputs), iter(feeds)
        first = list(islice(feeds, 2 if self.plan.regions else 0))
        if len(first) == 1 and not self._arithmetic.applies:
            yield self._run_lone(first[0], list(names))
            return
        checked = map(self.info.checked, chain(first, feeds))
        side_by_side = partial(self._side_by_side, names)
        if self._arithmetic.applies:
            run_alone = partial(self._run, names=names, alone=True)
            results = self._online.run(checked, side_by_side, run_alone)
        else:
            results = side_by_side(checked)
        for each in results:
            yield self.info.edges.from_core(names, each, dicts=False)

    def run_beside(self, feed: Feed, outputs: Sequence[str]) -> list[Any]:
        if self._arithmetic.applies:
            return super().run_beside(feed, outputs)
        feed = self.info.checked(feed)
        results = self._run(self._execution_for(feed), feed, outputs, alone=True)
        return self.info.edges.from_core(outputs, results, dicts=False)

    def _run_lone(self, feed: Feed, names: list[str]) -> list[Any]:
        edges = self.info.edges
        if not (edges.inputs or edges.outputs):
            return self.run(feed, names)
        feed = self.info.checked(feed)
        return edges.from_core(
            names, self._run(self._execution_for(feed), feed, names), dicts=False
        )

    def _side_by_side(
        self,
        names: Sequence[str],
        feeds: Iterable[Feed],
        task: Callable[[Run, Feed], Callable[[], Any]] = partial,
    ) -> Iterator[Any]:
        """`task` is called in the feeds' order, and what it gives is called on any thread."""
        from shoal.runtime.execution.batches import side_by_side

        def tasks() -> Iterator[tuple[Callable[[], Any], bool]]:
            runner = execution = None
            for feed in feeds:
                if runner is not self.runner:
                    runner, execution = self.runner, self._execution_for(feed)
                # ONNX Runtime has its own threads.
                alone = execution is not None and not execution.sessions
                yield task(partial(self._run, execution, names=names, alone=alone), feed), alone

        return side_by_side(tasks(), self.threads)

    def _needs_ort(self, options: Any) -> bool:
        """Run options can stop a run, and can replace weights through an adapter."""
        check_run_options(options)
        return bool(options.terminate or self._overridable)

    def _execution_for(self, feed: Feed) -> Execution | None:
        """None where the whole model runs on ONNX Runtime."""
        return self.runner.execution_for(feed) if self._overridable.isdisjoint(feed) else None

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
            results = self.fallback.session.run(names, feed, options)
            if self.plan.regions:
                self._calls.left_plan(self._why_not_planned(feed, options))
            else:
                self._calls.planned += 1
            return results
        try:
            results = self._arithmetic.run(execution, feed, names, alone)
            self._calls.planned += 1
            return results
        except OutsidePlan as outside:
            reason, gave_up = str(outside), isinstance(outside, GaveUp)
        try:
            results = OffPlan(self.fallback.session.run(names, feed, options))
        except InputError as error:
            if gave_up:  # On a value such as an unknown category, which the error names.
                raise
            self._unload_idle_fallback()  # It would keep all the memory that the attempt took.
            hint = f"{error.hint}. In ONNX Runtime, {error.message}"
            raise InputError(f"the model cannot take this feed: {reason}", hint) from error
        self._calls.left_plan(reason)
        return results

    def _why_not_planned(self, feed: Feed, options: Any) -> str:
        if not self._overridable.isdisjoint(feed):
            return "the feed replaces a weight"
        if options is not None and self._overridable:
            return "run options may replace a weight"
        return _TUNED_FOR_ORT

    def share_on_kernels(self, feed: Feed) -> float:
        """Runs the feed. The share of that time that was spent outside the general back ends."""
        sessions, off_plan = list(self._region_sessions), self._calls.off_plan
        before, start = sum(session.seconds for session in sessions), time.perf_counter()
        self.run(feed)
        seconds = time.perf_counter() - start
        if not self.plan.regions or self._calls.off_plan > off_plan:
            return 0.0
        return 1 - (sum(session.seconds for session in sessions) - before) / seconds

    def _unload_idle_fallback(self) -> None:
        tuned = list(self.runner.variants.tuned.values())
        if self.plan.regions and not any(each.on_ort for each in tuned):
            self.fallback.session.unload()

    def ort_session(self, *, must_be_right: bool) -> Any:
        session = self.fallback.with_edges
        is_in_pieces = isinstance(session, MixedSession)
        return (self.fallback.original if is_in_pieces and not must_be_right else session).plain()

    def is_tuned(self, feed: Feed) -> bool:
        if not self.plan.regions:
            return True
        variants = self.runner.variants
        return variants.nearest(variants.class_of(self.info.checked(feed))) is not None

    @tuning_memory_errors()
    def tune(
        self, feeds: Sequence[Feed], budget: float, records: list[Record] | None = None
    ) -> list[Record]:
        start, (feeds, budget) = time.monotonic(), checked_samples(feeds, budget)
        usable = [feed for feed in map(self._sample, feeds) if self._overridable.isdisjoint(feed)]
        records = [] if records is None else records
        # A stream's choices may have been tightened for rows that these samples lack.
        if self._arithmetic.applies and not self._online.has_started:
            records += self._arithmetic.choose(usable, start + _CALIBRATION_SHARE * budget)
        if self.plan.regions:
            self._tune_kernels(usable, start + budget, records)
        return records

    def _sample(self, feed: Feed) -> Feed:
        return self.info.checked(feed)

    def _tune_kernels(self, feeds: list[Feed], deadline: float, records: list[Record]) -> None:
        from shoal.runtime.tuning.tuner import Tuner, WrongAnswer

        arithmetic, names = self._arithmetic, self.info.boundary.names
        tolerance = self.tolerance if arithmetic.is_narrowed else 0
        tuner = Tuner(self.runner, self.fallback.session, names, self.machine, tolerance, records)
        try:
            tuner.tune([*arithmetic.without_doubts(feeds)], deadline)
        except WrongAnswer as reason:
            if arithmetic.is_narrowed:
                arithmetic.adopt(Precision())
            else:
                self._mismatches.remember_plan(str(reason))
                self._use(left_to_ort(str(reason)), self.runner.loaded.under)
        finally:
            if tuner.optimiser_is_wrong:
                self._mismatches.remember_optimiser()
                self.fallback.stop_optimising()
            self._unload_idle_fallback()

    def compare_with_ort(self, feeds: Sequence[Feed]) -> Iterator[Comparison]:
        from shoal.runtime.tuning.comparison import compare

        return compare(self, feeds, f"{self.machine.cpu}, threads={self.threads}")

    def explain(self) -> str:
        sessions = self.runner.loaded.sessions if self.plan.regions else {}
        lines = self._explain_regions(sessions or {0: self.fallback.session})
        notes = [*self._arithmetic.explain(), *self.info.edges.notes, *self._calls.explain()]
        return "\n".join([*lines, *notes])

    def _explain_regions(self, sessions: Mapping[int, General]) -> Iterable[str]:
        from shoal.runtime.execution.explain import explain

        return explain(self.plan, self.runner.variants, self.machine, sessions)
