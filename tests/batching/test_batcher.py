"""The batcher, driven with no model, file or clock."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.batching.batcher import Batcher
from shoal.batching.feed_timer import FeedTimer
from shoal.batching.refusals import Refusals
from shoal.batching.windows import Window, group, with_parts
from shoal.errors import InputError
from shoal.tasks.feeder import Prepared
from shoal.tasks.limits import FeedLimits
from shoal.tasks.outputs.layout import Layout
from shoal.tasks.outputs.results import ResultColumn
from shoal.tasks.task import Answer

Y = ResultColumn("y", "y", np.dtype(np.int64), ())
PLAIN = Layout([Y], [Y.field])


def doubled(feed):
    """Twice the sum of each row."""
    if (feed["x"] < 0).any():
        raise InputError("it is negative")
    return [feed["x"].reshape(len(feed["x"]), -1).sum(axis=1) * 2]


class Rig:
    def __init__(self, tokens=4, layout=PLAIN, **limits):
        self.limits, self.fed = FeedLimits(tokens, **limits), []
        refusals = Refusals(
            doubled, SimpleNamespace(reads=[pa.field("x", pa.int64())]), self.limits
        )
        self.batcher = Batcher(layout, self.limits, refusals, FeedTimer(threads=1))

    def add(self, values, caller=None, tolerant=True):
        x = np.array(values, np.int64)
        work = np.full(len(x), x[0].size)
        self.open(Prepared(work, work, lambda at: {"x": x[at]}), x.tolist(), caller, tolerant)

    def open(self, prepared, cells, caller=None, tolerant=True):
        first = self.batcher.rows_added + 1
        window = Window(prepared, [pa.array(cells)], 0, len(cells), first, tolerant=tolerant)
        self.batcher.add(with_parts(window, self.limits), caller)

    def run(self, batch, now=0):
        self.fed.append(batch.feed["x"].tolist())
        try:
            self.batcher.accept(Answer(batch, doubled(batch.feed)), now)
        except InputError:
            list(self.batcher.isolate())

    def drained(self, caller=None):
        """The answers and the numbers of the rejected rows, for each window."""
        while batch := self.batcher.take(0):
            self.run(batch)
        windows = (answers.finished() for answers in self.batcher.finished(caller))
        return [(each.columns[0].to_pylist(), [r.row for r in each.rejects]) for each in windows]


def test_a_lone_row_does_not_wait():
    rig = Rig()
    assert rig.batcher.take(0) is None
    rig.add([21])
    rig.run(rig.batcher.take(0))
    assert rig.drained() == [([42], [])]


@given(
    st.lists(
        st.tuples(st.sampled_from("abc"), st.lists(st.integers(-2, 9), min_size=1, max_size=12)),
        max_size=6,
    ),
    st.booleans(),
)
def test_a_bad_row_costs_no_other_its_answer(windows, skips_copies):
    rig, expected = Rig(skips_copies=skips_copies), {caller: [] for caller in "abc"}
    for caller, values in windows:
        bad = [row for row, x in enumerate(values, rig.batcher.rows_added + 1) if x < 0]
        expected[caller].append(([None if x < 0 else 2 * x for x in values], bad))
        rig.add(values, caller)
    assert {caller: rig.drained(caller) for caller in "abc"} == expected
    assert rig.batcher.rows_done == pytest.approx(rig.batcher.rows_added)


def test_without_tolerance_only_its_own_window_is_given_up_at_a_bad_row():
    rig = Rig()
    rig.add([1, -1, 3, -1, 5, 6, 7, 8], "a", tolerant=False)
    rig.add([4], "b", tolerant=False)
    assert rig.drained("a") == [([2, *[None] * 7], [2])]
    assert rig.drained("b") == [([8], [])]


def test_callers_share_feeds_and_take_turns():
    rig = Rig()
    rig.add(range(12), "large")
    for caller, values in {"a": [20], "b": [30, 31], "c": [40]}.items():
        rig.add(values, caller)
    assert rig.drained("b") == [([60, 62], [])]
    assert rig.fed[:2] == [[0, 1, 2, 3], [20, 30, 31, 40]]


@pytest.mark.parametrize(
    ("may_pad", "fed"), [(True, [[[1, 2, 0], [3, 4, 5]]]), (False, [[[1, 2]], [[3, 4, 5]]])]
)
def test_rows_of_other_lengths_share_a_feed_only_if_padding_is_harmless(may_pad, fed):
    rig = Rig(100, may_pad=lambda: may_pad)
    rig.add([[1, 2]], "a")
    rig.add([[3, 4, 5]], "b")
    assert (rig.drained("a"), rig.drained("b"), rig.fed) == ([([6], [])], [([24], [])], fed)


def test_withdrawn_rows_are_not_run_and_their_neighbours_are_answered():
    rig = Rig()
    rig.add([1], "a")
    rig.add([2], "b")
    rig.add(range(8), "c")
    shared, own = rig.batcher.take(0), rig.batcher.take(0)
    rig.batcher.withdraw("a")
    rig.batcher.withdraw("c")
    assert (shared.is_withdrawn, own.is_withdrawn) == (False, True)
    assert rig.batcher.take(0) is None
    rig.run(own)
    rig.run(shared)
    assert [rig.drained(caller) for caller in "abc"] == [[], [([4], [])], []]


def test_equal_rows_are_computed_once():
    rig = Rig(skips_copies=True)
    rig.add([5, 6, 5, 5, 7, 6])
    assert (rig.drained(), rig.fed) == ([([10, 12, 10, 10, 14, 12], [])], [[5, 6, 7]])


@pytest.mark.parametrize(
    ("splits_rows", "expected"),
    [
        (False, [[2, 4, 6], None, None, [10], [2, 4, 6]]),
        (True, [2, 4, 6, None, None, 10, 2, 4, 6]),
    ],
)
def test_a_row_of_several_segments(splits_rows, expected):
    rows = [[1, 2, 3], [], [4, -1], [5], [1, 2, 3]]
    field = pa.field("y", pa.int64() if splits_rows else pa.list_(pa.int64()))
    rig = Rig(2, Layout([Y], [field], True, splits_rows), skips_copies=True)
    x, counts = pa.array(rows).flatten().to_numpy(), [*map(len, rows)]
    kinds = 1 + x % 2 + 2 * (x < 0)  # So that they come back out of order.
    feed, combine = (lambda at: {"x": x[at]}), (lambda row, values: [values[0]])
    rig.open(Prepared(kinds, np.ones_like(x), feed, (), np.array(counts), combine), rows)
    assert rig.drained() == [(expected, [3])]


def test_a_slow_feed_shortens_the_next_and_its_rows_come_ahead_of_their_window():
    rig = Rig(8)
    rig.add(range(16))
    rig.run(rig.batcher.take(0), now=3)
    assert not list(rig.batcher.finished())
    assert rig.batcher.partial_results().rows.tolist() == list(range(1, 9))
    assert rig.batcher.partial_results() is None
    assert rig.batcher.take(3).feed["x"].tolist() == [8, 9]


@given(st.lists(st.sampled_from([0, 3, 100, 200, 700]), max_size=400))
def test_feeds_hold_each_row_once_and_are_as_few_as_fit(lengths):
    lengths = np.array(lengths, np.int64)
    parts = group(lengths, lengths, FeedLimits(tokens=512))
    assert (
        sorted(row for part in parts for row in part.segments) == np.flatnonzero(lengths).tolist()
    )
    for part in parts:
        assert len(set(lengths[part.segments])) == 1
        assert part.work <= 512 or len(part.segments) == 1
    capacities = {3: 170, 100: 5, 200: 2, 700: 1}
    assert len(parts) == sum(-(-(lengths == n).sum() // rows) for n, rows in capacities.items())


def test_only_slow_feeds_lower_the_limit_and_waiting_does_not_count(monkeypatch):
    monkeypatch.setattr("shoal.batching.feed_timer.FEED_SECONDS", 1)
    timer = FeedTimer(threads=2)
    for feed in range(6):
        timer.start(feed, 0, 500)
    for feed, now in enumerate([0.9, 0.9, 1.4, 1.8, 2.4, 2.7]):
        timer.finish(feed, now)
    assert timer.most_work == float("inf")
    for work, seconds, limit in [(500, 4, 100), (3, 0.5, 100), (100, 0.2, 400)]:
        timer.start(0, 10, work)
        timer.finish(0, 10 + seconds)
        assert timer.most_work == pytest.approx(limit)
