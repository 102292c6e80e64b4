"""Tunes a plan for sample feeds: first each kernel, then the whole model against ONNX Runtime."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shoal.backends.cpu.chunks import CHUNKS
from shoal.backends.cpu.language import dots
from shoal.backends.cpu.program import Choices, Machine, Program
from shoal.backends.cpu.rehearsal import BACKEND, Rehearsal
from shoal.backends.mixed import General
from shoal.engine.execution import Execution
from shoal.engine.feeds import Feed
from shoal.engine.runner import Runner
from shoal.engine.variants import Variant
from shoal.plan.explain import title
from shoal.plan.steps import Forest, OutsidePlan, parts_of
from shoal.tuning.checks import EXACT, difference
from shoal.tuning.contest import Contender, contest
from shoal.tuning.log_records import Record
from shoal.tuning.search import search

# The most that is kept back from the search for whole runs, as a share and as a number of them.
_CONTEST_SHARE = 0.5
_CONTEST_RUNS = 12
_CONTEST_SECONDS = 1.0
# ONNX Runtime holds a second copy of the weights, so it has to win clearly.
_ORT_MARGIN = 0.97
# How far roundings that fall the other way may move a quantised model's outputs.
_FLIPS = 0.25


class Disagreement(Exception):
    """The plan's answer for a sample is not the general back ends'."""


@dataclass(frozen=True)
class Sample:
    """`current` is what an earlier tuning chose for feeds of this size."""

    feed: Feed
    current: Execution | None


class Tuner:
    """Works on a runner, whose `outputs` must equal those of `ort`, within any `tolerance`."""

    def __init__(
        self,
        runner: Runner,
        ort: General,
        outputs: Sequence[str],
        machine: Machine,
        tolerance: float,
    ) -> None:
        self._runner, self._ort, self._outputs, self._machine = runner, ort, outputs, machine
        self._default, self._tolerance = runner.execution(None), max(tolerance, EXACT)
        if runner.plan.is_quantised:
            self._tolerance = max(tolerance, _FLIPS)
        self.records: list[Record] = []

    def tune(self, feeds: Sequence[Feed], deadline: float) -> None:
        """Each size gets an equal share of the time left, and a result if that was enough."""
        runner, variants = self._runner, self._runner.variants
        by_size = {variants.class_of(feed): feed for feed in reversed(feeds)}
        for done, size in enumerate(sorted(by_size, reverse=True)):
            current = runner.execution(size) if size in variants.tuned else None
            sample, now = Sample(by_size[size], current), time.monotonic()
            try:
                tuned = self._tune(sample, now + (deadline - now) / (len(by_size) - done))
            except OutsidePlan:
                self._ort.run(self._outputs, sample.feed)  # Raises if the model refuses it too.
                continue
            if tuned:
                runner.remember(size, *tuned)

    def _tune(self, sample: Sample, deadline: float) -> tuple[Variant, Execution] | None:
        start, feed = time.monotonic(), sample.feed
        if start >= deadline:
            return None
        values = {**feed, **self._default.run(feed)}
        run_seconds = time.monotonic() - start
        # What follows cannot be cut short: ONNX Runtime's answer, a run to compare, and a profile.
        deadline -= run_seconds
        if time.monotonic() + 3 * run_seconds > deadline:
            return None
        self._ort.load()
        start = time.monotonic()
        expected = self._ort.run(self._outputs, feed)
        ort_seconds, left = time.monotonic() - start, deadline - time.monotonic()
        ours, plan = [values[name] for name in self._outputs], self._default.plan
        # On x86 without VNNI its products of bytes can saturate, which would pass for roundings.
        may_saturate = plan.is_quantised and dots.largest_byte(self._machine.cpu) < 128
        ort_may_win = not (may_saturate and difference(expected, ours))
        if plan.is_quantised or any(parts_of(plan, Forest)):
            # ONNX Runtime has too many quirks here to overrule our answer. It may still compete.
            expected = ours
        needed = _CONTEST_SECONDS + _CONTEST_RUNS * run_seconds + 2 * ort_seconds
        sizes: dict[str, int] = {}
        choices, records = self._search_all(
            values, sizes, run_seconds, deadline - min(_CONTEST_SHARE * left, needed)
        )

        default, *others = self._finalists(
            self._default.under(self._default.plan, choices), sample.current, sizes
        )
        contenders = [self._contender(execution, feed) for execution in (default, *others)]
        # A default kernel that failed its check must not come back in with the others.
        if others and any(record.results[0].failure for each in records for record in each):
            contenders[0] = replace(contenders[0], may_win=False)
        on_ort = partial(self._ort.run, self._outputs, feed)
        contenders.insert(1, Contender("onnxruntime", {}, on_ort, _ORT_MARGIN, ort_may_win))
        results, winner = contest(contenders, expected, deadline, tolerance=self._tolerance)
        chosen = [default, default, *others][winner or 0]
        if _configs(chosen) != [each.configs for each in choices]:
            records = [[replace(record, winner=0) for record in each] for each in records]
        name = ", ".join(f"{t.name} {feed[t.name].shape}" for t in self._default.plan.inputs)
        self.records += [record for each in records for record in each]
        self.records.append(self._machine.record(f"whole model: {name}", sizes, 1, results, winner))
        if results[0].failure:
            raise Disagreement(f"tuning found that the plan's answer differs: {results[0].message}")
        # Too short a tuning must not pass for one, nor displace what a longer one found.
        compared = all(r.seconds or r.failure for r in results[: 3 if sample.current else 2])
        if not compared or not (any(records) or winner == 1):
            return None
        steps = [[r.results[r.winner or 0].seconds or 0.0 for r in each] for each in records]
        return Variant(chosen.choices, winner == 1, name, chosen.profile(feed), steps), chosen

    def _search_all(
        self, values: dict[str, Any], sizes: dict[str, int], run_seconds: float, deadline: float
    ) -> tuple[list[Choices], list[list[Record]]]:
        programs = [self._default.programs[i] for i in self._default.walk(values, sizes)]
        choices, records = [], []
        for done, program in enumerate(programs):
            now = time.monotonic()
            share = (deadline - now) / (len(programs) - done)
            in_time = share > 2 * run_seconds / len(programs)
            found = self._search(program, values, sizes, now + share) if in_time else None
            choices.append(found[0] if found else program.choices)
            records.append(found[1] if found else [])
        return choices, records

    def _search(
        self, program: Program, values: Feed, sizes: dict[str, int], deadline: float
    ) -> tuple[Choices, list[Record]]:
        rehearsal, region = Rehearsal(program, values, sizes), program.region
        standings = search(rehearsal, deadline)
        records = [
            self._machine.record(
                title(region.operations[number]),
                rehearsal.sizes,
                sum(step.operation == number for step in region.steps),
                list(standing.results.values()),
                list(standing.results).index(standing.winner()),
            )
            for number, standing in enumerate(standings)
        ]
        return rehearsal.choices([standing.winner() for standing in standings]), records

    def _finalists(
        self, searched: Execution, current: Execution | None, sizes: dict[str, int]
    ) -> list[Execution]:
        """The defaults, the last winner, the search's, and that with each way to cut the batch."""
        others = (
            searched.under(searched.plan, [replace(c, chunk=chunk) for c in searched.choices])
            for chunk in CHUNKS
        )
        threads, distinct = self._machine.pool.threads, dict[str, Execution]()
        for execution in (self._default, current or self._default, searched, *others):
            cuts = [program.cuts(sizes, threads) for program in execution.programs.values()]
            distinct.setdefault(repr((_configs(execution), cuts)), execution)
        return list(distinct.values())

    def _contender(self, execution: Execution, feed: Feed) -> Contender:
        is_default = _configs(execution) == _configs(self._default)
        config = {
            "kernels": "default" if is_default else "tuned",
            "chunk": execution.choices[0].chunk,
        }
        replay = execution.replay(feed, self._outputs)
        run = partial(replay.run, feed) if replay else partial(self._run, execution, feed)
        return Contender(BACKEND, config, run)

    def _run(self, execution: Execution, feed: Feed) -> list[Any]:
        values = execution.run(feed)
        return [values[name] for name in self._outputs]


def _configs(execution: Execution) -> list[object]:
    return [choices.configs for choices in execution.choices]
