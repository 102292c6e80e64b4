"""Tunes a plan for sample feeds: first each kernel, then the whole model against ONNX Runtime.

The standard is ONNX Runtime with its optimiser off. With it on, it is a candidate like any other.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from shoal.backends.cpu.execution.chunks import CHUNKS
from shoal.backends.cpu.execution.program import Choices, Machine, Program
from shoal.backends.cpu.language import dots
from shoal.backends.cpu.tuning.workload import BACKEND, RegionWorkload
from shoal.backends.mixed import General
from shoal.base.memory import tuning_memory_errors
from shoal.errors import ShoalError
from shoal.ir.parts import parts_of
from shoal.ir.steps import (
    DRIFTING_SUM,
    Forest,
    Map,
    Operation,
    OutsidePlan,
    Reduce,
    Sliding,
    longest_sum,
)
from shoal.plan.explain import title
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.execution.execution import Execution, Visit
from shoal.runtime.execution.replay import Replay
from shoal.runtime.execution.runner import Runner
from shoal.runtime.execution.variants import Variant
from shoal.tuning.checks import EXACT, difference
from shoal.tuning.logs.records import WHOLE_MODEL, Record
from shoal.tuning.search import Standing, search
from shoal.tuning.whole_runs import Contender, compare_runs

# The most that is kept back from the search for whole runs, as a share and as a number of them.
_CONTEST_SHARE = 0.5
_CONTEST_RUNS = 12
_CONTEST_SECONDS = 1.0
# ONNX Runtime holds a second copy of the weights, so it has to win clearly.
_ORT_MARGIN = 0.97
# How far roundings that fall the other way may move a quantised model's outputs.
_FLIPS = 0.25


class WrongAnswer(Exception):
    """The plan's answer for a sample is not the general back ends'."""


@dataclass(frozen=True)
class Sample:
    """`current` is what an earlier tuning chose for feeds of this size."""

    feed: Feed
    current: Execution | None


class Tuner:
    """Works on a runner, whose `outputs` must be the standard's, within any `tolerance`.

    `records` grows as the work is done. `optimiser_is_wrong` says that `ort` missed the standard.
    """

    def __init__(
        self,
        runner: Runner,
        ort: General,
        outputs: Sequence[str],
        machine: Machine,
        tolerance: float,
        records: list[Record] | None = None,
    ) -> None:
        self._runner, self._ort, self._outputs, self._machine = runner, ort, outputs, machine
        self._default, self._tolerance = runner.execution(None), max(tolerance, EXACT)
        if runner.plan.is_quantised:
            self._tolerance = max(tolerance, _FLIPS)
        self.records = [] if records is None else records
        self.optimiser_is_wrong = False
        self._takes_extremes = any(map(_takes_extremes, parts_of(runner.plan, Operation)))

    def tune(self, feeds: Sequence[Feed], deadline: float) -> None:
        """Each size gets an equal share of the time left, and a result if that was enough.

        A sample that does not fit in memory raises only once the smaller ones are done.
        """
        runner, variants = self._runner, self._runner.variants
        by_size = {variants.class_of(feed): feed for feed in reversed(feeds)}
        all_fit = True
        for done, size in enumerate(sorted(by_size, reverse=True)):
            current = runner.execution(size) if size in variants.tuned else None
            sample, now = Sample(by_size[size], current), time.monotonic()
            try:
                with tuning_memory_errors():
                    tuned = self._tune(sample, now + (deadline - now) / (len(by_size) - done))
            except OutsidePlan:
                self._ort.run(self._outputs, sample.feed)  # Raises if the model refuses it too.
                continue
            except MemoryError:
                all_fit = False
                continue
            if tuned:
                runner.remember(size, *tuned)
        if not all_fit:
            raise MemoryError("a sample is too large to tune for")

    def _tune(self, sample: Sample, deadline: float) -> tuple[Variant, Execution] | None:
        start, feed = time.monotonic(), sample.feed
        if start >= deadline:
            return None
        values = self._default.run(feed)
        run_seconds = time.monotonic() - start
        # What follows cannot be cut short: ONNX Runtime's answers, a run to compare, and a profile.
        deadline -= run_seconds
        if time.monotonic() + 4 * run_seconds > deadline:
            return None
        ours, standard = [values[name] for name in self._outputs], self._standard(feed)
        visits, regions = self._default.visits(feed), self._default.plan.regions
        terms = max((longest_sum(regions[i], x.sizes) for i, x in visits.items()), default=0)
        if standard is not None and self._may_be_orts_fault(feed, ours, standard, terms):
            standard = None
        expected = ours if standard is None else standard
        rival, ort_seconds = self._rival(feed, ours, standard)
        if terms > DRIFTING_SUM or self._takes_extremes:  # It may err on other values than these.
            rival = replace(rival, may_win=False)
        left, logged = deadline - time.monotonic(), len(self.records)
        needed = _CONTEST_SECONDS + _CONTEST_RUNS * run_seconds + 2 * ort_seconds
        choices, records = self._search_all(
            visits, sample.current, run_seconds, deadline - min(_CONTEST_SHARE * left, needed)
        )

        default, *others = self._finalists(
            self._default.under(self._default.plan, choices), sample.current, visits
        )
        contenders = [self._contender(execution, feed) for execution in (default, *others)]
        # A default kernel that failed its check must not come back in with the others.
        if others and any(record.results[0].failure for each in records for record in each):
            contenders[0] = replace(contenders[0], may_win=False)
        contenders.insert(1, rival)
        results, winner = compare_runs(contenders, expected, deadline, tolerance=self._tolerance)
        chosen = [default, default, *others][winner or 0]
        if _configs(chosen) != [each.configs for each in choices]:
            records = [[replace(record, winner=0) for record in each] for each in records]
        name = ", ".join(f"{x} {feed[x].shape}" for x in self._default.plan.bound if x in feed)
        sizes = {symbol: size for x in visits.values() for symbol, size in x.sizes.items()}
        self.records[logged:] = [record for each in records for record in each]
        self.records.append(self._machine.record(WHOLE_MODEL + name, sizes, 1, results, winner))
        if results[0].failure == "disqualified":
            raise MemoryError(results[0].message)
        if results[0].failure:
            raise WrongAnswer(f"tuning found that the plan's answer differs: {results[0].message}")
        # Too short a tuning must not pass for one, nor displace what a longer one found.
        compared = all(r.seconds or r.failure for r in results[: 3 if sample.current else 2])
        if not compared or not (any(records) or winner == 1):
            return None
        steps = [[r.results[r.winner or 0].seconds or 0.0 for r in each] for each in records]
        return Variant(chosen.choices, winner == 1, name, chosen.profile(feed), steps), chosen

    def _may_be_orts_fault(
        self, feed: Feed, ours: list[Any], standard: list[Any], terms: int
    ) -> bool:
        """Whether the answers differ where ONNX Runtime is no authority."""
        if not difference(ours, standard, self._tolerance):
            return False
        # What it makes of NaN and infinity depends on where they stand.
        if not all(map(_is_finite, (*feed.values(), *(ours if self._takes_extremes else ())))):
            return True
        # Its long sums drift, by up to half a digit for each term.
        return terms > DRIFTING_SUM and not difference(ours, standard, terms * 2**-24)

    def _standard(self, feed: Feed) -> list[Any] | None:
        """None where the defaults have to stand in. Its session is gone before the next loads."""
        plan = self._default.plan
        if plan.is_quantised or any(parts_of(plan, Forest)):
            # ONNX Runtime has too many quirks here to overrule our answer. It may still compete.
            return None
        session = self._ort.unoptimised()
        try:
            with tuning_memory_errors():
                return session.run(self._outputs, feed)
        except ShoalError:  # It may not fit, and some models run only once they are optimised.
            return None
        finally:
            session.unload()

    def _rival(
        self, feed: Feed, ours: list[Any], standard: list[Any] | None
    ) -> tuple[Contender, float]:
        """Optimised ONNX Runtime, and the seconds of one run."""
        run = partial(self._ort.run, self._outputs, feed)
        rival = Contender("onnxruntime", {}, run, _ORT_MARGIN)
        try:
            with tuning_memory_errors():
                self._ort.load()
                start = time.monotonic()
                theirs = run()
        except MemoryError:
            self._ort.unload()
            return replace(rival, run=_out_of_memory), 0.0
        seconds = time.monotonic() - start
        if standard is not None and difference(theirs, standard, self._tolerance):
            # A model that draws random numbers does not even agree with itself.
            self.optimiser_is_wrong |= not difference(run(), theirs)
        # On x86 without VNNI its products of bytes can saturate, which would pass for roundings.
        is_quantised = self._default.plan.is_quantised
        may_saturate = is_quantised and dots.largest_byte(self._machine.cpu) < 128
        return replace(rival, may_win=not (may_saturate and difference(theirs, ours))), seconds

    def _search_all(
        self, visits: dict[int, Visit], current: Execution | None, seconds: float, deadline: float
    ) -> tuple[list[Choices], list[list[Record]]]:
        """A region that the sample does not reach keeps its `current` choices."""
        programs = self._default.programs
        starts = (current or self._default).programs | {i: programs[i] for i in visits}
        found = {i: (program.choices, list[Record]()) for i, program in starts.items()}
        for done, (i, visit) in enumerate(visits.items()):
            now = time.monotonic()
            share = (deadline - now) / (len(visits) - done)
            if share > 2 * seconds / len(visits):
                found[i] = self._search(programs[i], *visit, now + share)
        return [choices for choices, _ in found.values()], [each for _, each in found.values()]

    def _search(
        self, program: Program, values: Feed, sizes: dict[str, int], deadline: float
    ) -> tuple[Choices, list[Record]]:
        workload, region = RegionWorkload(program, values, sizes), program.region
        standings: list[Standing] = []
        try:
            search(workload, deadline, standings=standings)
        finally:
            records = [
                self._machine.record(
                    title(region.operations[number]),
                    workload.sizes,
                    sum(step.operation == number for step in region.steps),
                    list(standing.results.values()),
                    list(standing.results).index(standing.winner()),
                )
                for number, standing in enumerate(standings)
            ]
            # None has won until whole runs confirm it, and these are all that is left if they fail.
            self.records += [replace(record, winner=None) for record in records]
        return workload.choices([standing.winner() for standing in standings]), records

    def _finalists(
        self, searched: Execution, current: Execution | None, visits: dict[int, Visit]
    ) -> list[Execution]:
        """The defaults, the last winner, the search's, and that with each way to cut the batch."""
        others = (
            searched.under(searched.plan, [replace(c, chunk=chunk) for c in searched.choices])
            for chunk in CHUNKS
        )
        threads, distinct = self._machine.pool.threads, dict[str, Execution]()
        for execution in (self._default, current or self._default, searched, *others):
            cuts = [execution.programs[i].cuts(x.sizes, threads) for i, x in visits.items()]
            distinct.setdefault(repr((_configs(execution), cuts)), execution)
        return list(distinct.values())

    def _contender(self, execution: Execution, feed: Feed) -> Contender:
        is_default = _configs(execution) == _configs(self._default)
        config = {
            "kernels": "default" if is_default else "tuned",
            "chunk": execution.choices[0].chunk,
        }
        replay = execution.replay(feed, self._outputs)
        return Contender(BACKEND, config, partial(self._run, execution, replay, feed))

    def _run(self, execution: Execution, replay: Replay | None, feed: Feed) -> list[Any]:
        if replay and (results := replay.run(feed)):
            return results
        values = execution.run(feed)
        return [values[name] for name in self._outputs]


def _is_finite(x: Any) -> bool:
    return not (isinstance(x, np.ndarray) and x.dtype.kind == "f") or bool(np.isfinite(x).all())


def _out_of_memory() -> None:
    raise MemoryError


def _configs(execution: Execution) -> list[object]:
    return [choices.configs for choices in execution.choices]


def _takes_extremes(op: Operation) -> bool:
    """ONNX Runtime's maxima and minima lose some NaNs, and its pools take -inf for a number."""
    if isinstance(op, Map):  # A pool over few channels is the maximum of several loads.
        maxima = (term for term in op.formula if term.op == "max")
        return any(all(op.formula[i].op == "load" for i in term.args) for term in maxima)
    return isinstance(op, Sliding | Reduce) and op.kind != "sum"
