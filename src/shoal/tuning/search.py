"""Finds each problem's best candidate within a deadline. It knows nothing of what they compute.

A kernel timed alone has warmer caches than it ever will in use, so candidates are timed in place,
in a pass over the whole workload. One pass tries a candidate for every problem at once, and
passes alternate with the defaults', so that a machine whose speed drifts favours nobody.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from shoal.tuning.logs.records import Result

# A default gives way only to a candidate that is this much faster, twice.
MARGIN = 0.985
# A problem with less of the time than this is not worth compiling for.
_LEAST_SHARE = 0.02
_ROUND_SECONDS = 0.25
_FINALISTS = 2

# Runs one pass, and gives the seconds of each step of each problem.
Pass = Callable[[], Sequence[Sequence[float]]]


class Workload(Protocol):
    """Problems with numbered candidates, of which 0 is the default."""

    @property
    def candidate_counts(self) -> Sequence[int]: ...

    def check(self, problem: int, candidate: int) -> Result:
        """Build and run the candidate once. The result has no time, and perhaps a failure."""

    def load(self, picks: Sequence[int]) -> Pass:
        """A pass with one checked candidate for each problem."""


@dataclass
class Standing:
    """One problem's results, and each candidate's times as fractions of the default's."""

    results: dict[int, Result] = field(default_factory=dict)
    ratios: dict[int, list[float]] = field(default_factory=dict)

    def finalists(self) -> list[int]:
        ahead = [c for c, ratios in self.ratios.items() if ratios[0] < MARGIN]
        return sorted(ahead, key=lambda candidate: self.ratios[candidate][0])[:_FINALISTS]

    def winner(self) -> int:
        confirmed = [c for c in self.finalists() if max(self.ratios[c]) < MARGIN]
        sound = next((c for c, result in self.results.items() if not result.failure), 0)
        return min(
            confirmed, key=lambda c: (len(self.ratios[c]) < 2, self.ratios[c][-1]), default=sound
        )

    def note_time(self, candidate: int, seconds: float) -> None:
        result = self.results[candidate]
        self.results[candidate] = replace(result, seconds=min(seconds, result.seconds or math.inf))


def search(
    workload: Workload,
    deadline: float,
    clock: Callable[[], float] = time.monotonic,
    standings: list[Standing] | None = None,
) -> list[Standing]:
    """A caller that gives an empty list of `standings` has them even if this is interrupted."""
    counts, standings = workload.candidate_counts, [] if standings is None else standings
    for problem in range(len(counts)):
        standings.append(Standing({0: workload.check(problem, 0)}))
    for problem, standing in enumerate(standings):
        # A default that fails needs a stand-in, whatever the time.
        for candidate in range(1, counts[problem]):
            if standing.results[candidate - 1].failure is None:
                break
            standing.results[candidate] = workload.check(problem, candidate)
    default = workload.load([0] * len(counts))
    start = clock()
    first = default()
    pass_seconds = clock() - start
    total = sum(map(sum, first))
    for standing, steps in zip(standings, first, strict=True):
        standing.note_time(0, sum(steps) / len(steps))
    heavy = [p for p, steps in enumerate(first) if sum(steps) >= _LEAST_SHARE * total]
    heavy.sort(key=lambda problem: -sum(first[problem]))
    repeats = min(30, max(2, round(_ROUND_SECONDS / (2 * pass_seconds + 1e-9))))
    round_seconds, check_seconds = 2 * repeats * pass_seconds, 0.0

    def race(picks: Sequence[int]) -> float:
        start = clock()
        ours, theirs = _in_turns([workload.load(picks), default], repeats)
        for standing, pick, a, b in zip(standings, picks, ours, theirs, strict=True):
            standing.note_time(0, b)
            if pick:
                standing.note_time(pick, a)
                standing.ratios.setdefault(pick, []).append(a / b)
        return clock() - start

    for candidate in range(1, max(counts, default=0)):
        picks = [0] * len(counts)
        finals = max(len(standing.finalists()) for standing in standings)
        for problem in (p for p in heavy if candidate < counts[p]):
            start = clock()
            if start + check_seconds + (1 + finals) * round_seconds > deadline:
                break
            result = standings[problem].results[candidate] = workload.check(problem, candidate)
            check_seconds = clock() - start
            picks[problem] = 0 if result.failure else candidate
        if any(picks) and clock() + round_seconds < deadline:
            round_seconds = race(picks)
    for place in range(_FINALISTS):
        picks = [[*standing.finalists(), *[0] * _FINALISTS][place] for standing in standings]
        if any(picks) and clock() + round_seconds < deadline:
            round_seconds = race(picks)
    return standings


def _in_turns(passes: Sequence[Pass], repeats: int) -> list[list[float]]:
    """For each pass and problem, the mean over its steps of their least times."""
    runs: list[list[Sequence[Sequence[float]]]] = [[] for _ in passes]
    # Short passes go in bursts, since each finds the caches full of the other's weights.
    burst = max(1, repeats // 3)
    for _ in range(repeats // burst):
        for run, results in zip(passes, runs, strict=True):
            results += [run() for _ in range(burst)]
    return [
        [
            sum(map(min, zip(*times, strict=True))) / len(times[0])
            for times in zip(*results, strict=True)
        ]
        for results in runs
    ]
