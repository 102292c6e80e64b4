"""Tunes a plan for sample feeds: first each kernel, then the whole model against ONNX Runtime."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from shoal.backends.cpu.chunks import CHUNKS
from shoal.backends.cpu.language import compiler_version
from shoal.backends.cpu.program import Choices, Machine, Program
from shoal.backends.cpu.rehearsal import BACKEND, Rehearsal
from shoal.backends.mixed import General
from shoal.engine.execution import Execution
from shoal.engine.feeds import Feed, OutsidePlan
from shoal.engine.variants import Variant, Variants
from shoal.plan.explain import title
from shoal.tuning.contest import Contender, contest
from shoal.tuning.log_records import Record, Result
from shoal.tuning.search import search

# The most that is kept back from the search for whole runs, as a share and as a number of them.
_CONTEST_SHARE = 0.5
_CONTEST_RUNS = 12
_CONTEST_SECONDS = 1.0
# ONNX Runtime holds a second copy of the weights, so it has to win clearly.
_ORT_MARGIN = 0.97


class Tuner:
    """Works on `default`, whose `outputs` must equal those of `ort`."""

    def __init__(
        self, default: Execution, ort: General, outputs: Sequence[str], machine: Machine
    ) -> None:
        self._default, self._ort, self._outputs, self._machine = default, ort, outputs, machine
        self.records: list[Record] = []

    def tune_classes(
        self, feeds: Sequence[Feed], variants: Variants, deadline: float
    ) -> Iterator[tuple[int, Variant, Execution]]:
        """Tune for the first feed of each class of size, in equal shares of the time left."""
        samples = {variants.class_of(feed): feed for feed in reversed(feeds)}
        for done, (size, feed) in enumerate(sorted(samples.items(), reverse=True)):
            now = time.monotonic()
            try:
                tuned = self._tune(feed, now + (deadline - now) / (len(samples) - done))
            except OutsidePlan:
                self._ort.run(self._outputs, feed)  # Raises if the model refuses the feed too.
                continue
            if tuned:
                yield size, *tuned

    def _tune(self, feed: Feed, deadline: float) -> tuple[Variant, Execution] | None:
        start = time.monotonic()
        if start >= deadline:
            return None
        values = {**feed, **self._default.run(feed)}
        run_seconds = time.monotonic() - start
        # What follows cannot be cut short: ONNX Runtime's answer, a run to compare, and a profile.
        deadline -= run_seconds
        if time.monotonic() + 3 * run_seconds > deadline:
            return None
        expected = self._ort.run(self._outputs, feed)
        left = deadline - time.monotonic()
        kept = min(_CONTEST_SHARE * left, _CONTEST_SECONDS + _CONTEST_RUNS * run_seconds)
        sizes: dict[str, int] = {}
        programs = [self._default.programs[i] for i in self._default.walk(values, sizes)]
        choices, records = [], []
        for done, program in enumerate(programs):
            now = time.monotonic()
            share = (deadline - kept - now) / (len(programs) - done)
            in_time = share > 4 * run_seconds / len(programs)
            found = self._search(program, values, sizes, now + share) if in_time else None
            choices.append(found[0] if found else program.choices)
            records.append(found[1] if found else [])

        executions = self._finalists(self._default.under(choices), sizes)
        contenders = [
            *(Contender(BACKEND, self._config(x), partial(self._run, x, feed)) for x in executions),
            Contender("onnxruntime", {}, partial(self._ort.run, self._outputs, feed), _ORT_MARGIN),
        ]
        results, winner = contest(contenders, expected, deadline)
        on_ort, disagreed = winner == len(executions), bool(results[0].failure)
        chosen = self._default if winner is None or on_ort else executions[winner]
        if _configs(chosen) == _configs(self._default):
            records = [[replace(record, winner=0) for record in each] for each in records]
        sample = ", ".join(f"{t.name} {feed[t.name].shape}" for t in self._default.plan.inputs)
        self.records += [record for each in records for record in each]
        self.records.append(self._record(f"whole model: {sample}", sizes, 1, results, winner))
        if winner is None and not disagreed:
            return None
        steps = [[r.results[r.winner or 0].seconds or 0.0 for r in each] for each in records]
        seconds = chosen.profile(feed)
        return Variant(
            chosen.choices, on_ort or disagreed, disagreed, sample, seconds, steps
        ), chosen

    def _search(
        self, program: Program, values: Feed, sizes: dict[str, int], deadline: float
    ) -> tuple[Choices, list[Record]]:
        rehearsal, region = Rehearsal(program, values, sizes), program.region
        standings = search(rehearsal, deadline)
        records = [
            self._record(
                title(region.operations[number]),
                rehearsal.sizes,
                sum(step.operation == number for step in region.steps),
                list(standing.results.values()),
                list(standing.results).index(standing.winner()),
            )
            for number, standing in enumerate(standings)
        ]
        return rehearsal.choices([standing.winner() for standing in standings]), records

    def _finalists(self, searched: Execution, sizes: dict[str, int]) -> list[Execution]:
        """The defaults, the search's winners, and those with each other way to cut the batch."""
        others = (
            searched.under([replace(c, chunk=chunk) for c in searched.choices]) for chunk in CHUNKS
        )
        threads, distinct = self._machine.pool.threads, dict[str, Execution]()
        for execution in (self._default, searched, *others):
            cuts = [program.cuts(sizes, threads) for program in execution.programs.values()]
            distinct.setdefault(repr((_configs(execution), cuts)), execution)
        return list(distinct.values())

    def _config(self, execution: Execution) -> dict[str, Any]:
        is_default = _configs(execution) == _configs(self._default)
        return {
            "kernels": "default" if is_default else "tuned",
            "chunk": execution.choices[0].chunk,
        }

    def _run(self, execution: Execution, feed: Feed) -> list[Any]:
        values = execution.run(feed)
        return [values[name] for name in self._outputs]

    def _record(
        self,
        name: str,
        sizes: dict[str, int],
        count: int,
        results: Sequence[Result],
        winner: int | None,
    ) -> Record:
        device = f"{self._machine.cpu}, threads={self._machine.pool.threads}"
        return Record(name, dict(sizes), device, compiler_version(), count, tuple(results), winner)


def _configs(execution: Execution) -> list[object]:
    return [choices.configs for choices in execution.choices]
