"""The tuner's decisions, on made-up workloads under a made-up clock."""

import ctypes

import numpy as np
import pytest

from shoal.tuning.checks import Guarded, difference
from shoal.tuning.logs.records import Result
from shoal.tuning.search import search
from shoal.tuning.whole_runs import Contender, compare_runs


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def taking(self, seconds, result=1.0):
        def run():
            self.now += seconds
            return result

        return run


class Table:
    """`seconds[problem][candidate]`, or a failure's name. Building a candidate takes a second."""

    def __init__(self, seconds):
        self.seconds, self.clock = seconds, Clock()
        self.candidate_counts = [len(row) for row in seconds]

    def check(self, problem, candidate):
        self.clock.now += bool(candidate)
        entry = self.seconds[problem][candidate]
        return Result("test", {}, None, failure=entry if isinstance(entry, str) else None)

    def load(self, picks):
        times = [row[pick] for row, pick in zip(self.seconds, picks, strict=True)]
        return self.clock.taking(sum(times), [[seconds] for seconds in times])

    def search(self, deadline=1000):
        return search(self, deadline, self.clock)


def test_each_problem_gets_its_own_winner_by_a_clear_margin():
    table = Table([[0.1, 0.09, 0.05, 0.07], [0.1, 0.0995], [0.1, 0.2], [0.1]])
    standings = table.search()
    assert [standing.winner() for standing in standings] == [2, 0, 0, 0]
    assert [result.seconds for result in standings[0].results.values()] == table.seconds[0]


def test_a_failure_is_recorded_and_never_timed():
    (standing,) = Table([[0.1, "wrong_result", "redzone_modified", 0.09]]).search()
    outcomes = [(result.failure, result.seconds) for result in standing.results.values()]
    assert outcomes[1:3] == [("wrong_result", None), ("redzone_modified", None)]
    assert standing.winner() == 3


def test_a_lucky_time_must_be_repeated():
    class Lucky(Table):
        def load(self, picks):
            run = super().load(picks)
            self.seconds[0][1] = 0.11 if picks[0] else self.seconds[0][1]
            return run

    assert Lucky([[0.1, 0.05]]).search()[0].winner() == 0


@pytest.mark.parametrize("deadline", [3, 6, 11, 20])
def test_the_deadline_covers_compiling_and_heavy_problems_come_first(deadline):
    table = Table([[0.01] * 30, [0.1] * 30, [0.0001] * 30])
    light, heavy, negligible = (len(s.results) for s in table.search(deadline))
    assert deadline - 2.5 < table.clock.now <= deadline
    assert heavy >= light and heavy > 1 == negligible


def test_the_contest_goes_to_the_fastest_right_answer():
    clock = Clock()
    runs = [clock.taking(1), clock.taking(0.1, 2.0), clock.taking(0.8), clock.taking(0.799)]
    results, winner = compare_runs([Contender("test", {}, run) for run in runs], 1.0, 100, clock)
    assert winner == 2
    assert [result.failure for result in results] == [None, "wrong_result", None, None]


def test_the_contest_stops_in_time():
    clock = Clock()
    contenders = [Contender("test", {}, clock.taking(seconds)) for seconds in (2, 1, 1)]
    results, winner = compare_runs(contenders, 1.0, 4.5, clock)
    assert (winner, results[2].seconds, clock.now) == (1, None, 3)
    assert compare_runs(contenders, 1.0, 0, clock)[1] is None


@pytest.mark.parametrize(
    ("actual", "expected", "differs"),
    [
        ([1.0, np.nan, np.inf], [1.00001, np.nan, np.inf], False),
        ([1.0, np.nan], [1.0, 2.0], True),
        ([1.0, 2.0], [1.0, np.nan], True),
        ([np.inf], [-np.inf], True),
        ([1e-9, 0.0], [0.0, 0.0], True),
        ([100000, 1], [100001, 1], True),
        ([[1.0]], [1.0], True),
    ],
)
def test_differences(actual, expected, differs):
    assert bool(difference(np.array(actual), np.array(expected))) == differs


@pytest.mark.parametrize("place", [-1, 100])
def test_a_byte_past_either_end_shows(place):
    block = Guarded(100)
    block.content[:] = 0
    assert block.is_intact()
    ctypes.memset(block.content.ctypes.data + place, 0, 1)
    assert not block.is_intact()
