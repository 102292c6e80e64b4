"""Chooses each layer's arithmetic: the least time whose error stays within the tolerance.

The formats are tried from the most accurate down. Each one's kernels are checked and timed, and
the layers that gain are then narrowed as far as the error on half of the sample rows allows. The
other half has to confirm the result. All of them then show which rows are to be doubted.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from shoal.backends.cpu.execution.program import Choices, Machine
from shoal.backends.cpu.kernels.products.number_formats import (
    ARITHMETICS,
    Arithmetic,
    narrow_formats,
)
from shoal.backends.cpu.tuning.formats import FormatTrials
from shoal.ir.regions import CompiledRegion
from shoal.ir.steps import OutsidePlan
from shoal.plan.explain import title
from shoal.plan.narrowed import float_products
from shoal.plan.scheduling.rows import leading_symbol
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.execution.execution import Execution
from shoal.runtime.tolerance.precision import Change, Precision, row_errors, rows_of
from shoal.runtime.tolerance.row_errors import Estimate, Trial, estimate, float_rows, measures_of
from shoal.tuning.budgeting import affordable
from shoal.tuning.logs.records import Record

# The shares of the tolerance that the worst row may use: where choices are made, where they are
# confirmed, and where nothing is left to confirm them on.
_CHOOSING, _CONFIRMING, _UNCONFIRMED = 0.6, 0.75, 0.5
# And the share at which a row's estimated error has it redone.
_DOUBTED = 0.85
# The size of fewer results than this says too little about a row, and they gain next to nothing.
_LEAST_COLUMNS = 16
# A format has to save this much of a layer's time to be worth any error.
_LEAST_GAIN = 0.05
# Nor is the margin spent on a few layers that save less than this of the whole time.
_LEAST_TOTAL_GAIN = 0.03
# A format is skipped if even the hardiest layers, at this share of the usual error, would not fit.
_HARDIEST = 0.5
_PROBE_SHARE = 8
# The error of fewer values than this may be small by chance, so they get a wider margin.
_ENOUGH_VALUES = 256


class _Sample:
    """A feed, its exact outputs, and how it has fared under each list of changes."""

    def __init__(self, feed: Feed, exact: list[Any]) -> None:
        self.feed, self.exact = feed, exact
        self.trials: dict[tuple[Change, ...], Trial] = {}


_Rows = list[_Sample]


class Calibration:
    """`exact` runs the plan in the model's own types. `rows_apart` is whether rows never mix."""

    def __init__(
        self,
        exact: Execution,
        outputs: Sequence[str],
        tolerance: float,
        machine: Machine,
        rows_apart: bool,
    ) -> None:
        self._rows_apart, self._margin = rows_apart, 1.0
        self._exact, self._outputs, self._tolerance = exact, outputs, tolerance
        self._machine, self._splits = machine, leading_symbol(exact.plan.inputs) is not None
        # Kept so that their packed weights are, from one trial to the next.
        self._held: list[object] = []
        self._latest = exact
        self.records: list[Record] = []

    def choose(
        self, feeds: Sequence[Feed], current: Precision, deadline: float
    ) -> Precision | None:
        """None if no sample runs on the plan, or there was no time to try anything."""
        # Rows need not be independent for some of them to be a feed, but the model must take it.
        if feeds and not self._exact.plan.rows_independent and time.monotonic() < deadline:
            self._splits = self._splits and all(map(self._takes_its_shares, feeds))
        feeds = [feed for feed in feeds if time.monotonic() < deadline and self._is_usable(feed)]
        if not feeds:
            return None
        try:
            choosing, confirming = self._divided(feeds)
        except OutsidePlan:  # A row that the first look missed has NaN, say.
            return None
        if not (values := sum(_fewest_floats(sample.exact) for sample in choosing)):
            return Precision()  # Labels alone tell nothing of how near they came to changing.
        self._margin = min(1.0, values / _ENOUGH_VALUES) ** 0.5
        limit = self._tolerance * self._margin * (_CHOOSING if confirming else _UNCONFIRMED)
        trials = self._format_trials(max(feeds, key=_size))
        changes: list[Change] = []
        tried, growth = False, 0.0
        for arithmetic in narrow_formats(self._machine.cpu):
            if time.monotonic() > deadline or growth * arithmetic.roundoff * _HARDIEST > limit:
                break
            found = list(self._gains(trials, arithmetic, changes, deadline))
            added = self._affordable(changes, found, choosing, limit, deadline)
            total = sum(trial.seconds for trial in trials.values())
            if changes and sum(change.gain for change in added) < _LEAST_TOTAL_GAIN * total:
                added = []
            changes, tried = changes + added, True
            if added and not growth:
                # What one layer adds to the outputs' error, for each unit of its own.
                growth = self._error(changes, choosing) / arithmetic.roundoff / len(added) ** 0.5
        # A short search must not displace what a longer one found, if that still holds.
        if len(current.changes) > len(changes) and self._error(current.changes, choosing) <= limit:
            changes = list(current.changes)
        precision = self._confirmed(changes, choosing, confirming, deadline)
        self._record(trials, precision)
        return precision if tried else None

    def tighten(
        self, changes: Sequence[Change], feeds: Sequence[Feed], deadline: float
    ) -> Precision:
        """Those of the changes that these feeds can afford too."""
        rows = list(map(self._sample, feeds))
        return self._precision(self._refitted(changes, rows, deadline), rows)

    def _confirmed(
        self, changes: list[Change], choosing: _Rows, confirming: _Rows, deadline: float
    ) -> Precision:
        every = choosing + confirming
        if not (changes and confirming):
            return self._precision(changes, every)
        if self._error(changes, confirming) > self._tolerance * _CONFIRMING:
            # The rows differ more than the margin allowed for, and none is left unseen.
            return self._precision(self._refitted(changes, every, deadline), every)
        error, confirmed = (self._estimate(changes, rows).error for rows in (choosing, confirming))
        return replace(self._precision(changes, every), error=error, confirmed=confirmed)

    def _precision(self, changes: Sequence[Change], rows: _Rows) -> Precision:
        if not changes:
            return Precision()
        found = self._estimate(changes, rows)
        return Precision(tuple(changes), found.error, None, found.weights, self._rows_apart)

    def _refitted(self, changes: Sequence[Change], rows: _Rows, deadline: float) -> list[Change]:
        kept: list[Change] = []
        for _, alike in groupby(changes, key=lambda change: change.arithmetic):
            limit = self._tolerance * _UNCONFIRMED
            kept += self._affordable(kept, list(alike), rows, limit, deadline)
        return kept

    def _affordable(
        self, kept: list[Change], more: list[Change], rows: _Rows, limit: float, deadline: float
    ) -> list[Change]:
        self._held.append(self._execution(more))
        probe = cache(lambda: self._hardest([*kept, *more], rows))
        return affordable(
            {change: change.gain for change in more},
            lambda changes: self._error([*kept, *changes], rows),
            lambda change: self._error([change], probe()),
            limit,
            deadline,
        )

    def _hardest(self, changes: Sequence[Change], rows: _Rows) -> _Rows:
        """The few rows that suffer most from the changes, to gauge each change on."""
        with suppress(OutsidePlan):
            errors = [trial.errors for trial in self._trials(changes, rows)]
            i = max(range(len(rows)), key=lambda i: errors[i].max())
            feed, count = rows[i].feed, self._rows(rows[i].feed)
            if count == 1 or not self._exact.plan.rows_independent:
                return [rows[i]]
            worst = np.argsort(-errors[i])[: -(-count // _PROBE_SHARE)]
            return [self._sample(rows_of(self._exact.plan, feed, worst))]
        return rows[:1]

    def _gains(
        self,
        trials: dict[int, FormatTrials],
        arithmetic: Arithmetic,
        changes: Sequence[Change],
        deadline: float,
    ) -> Iterator[Change]:
        """The layers that are faster in this arithmetic than they are now."""
        now = {(change.region, change.step): change.arithmetic for change in changes}
        # A format of the same width would be no faster, so it gets the layers that the last lost.
        layers = [
            layer
            for layer, op in float_products(self._exact.plan).items()
            if ARITHMETICS[now.get(layer, "float32")].per_word < arithmetic.per_word
            and op.columns * op.groups >= _LEAST_COLUMNS
        ]
        for region, trial in trials.items():
            trial.time(arithmetic, [number for i, number in layers if i == region], deadline)
        for i, number in layers:
            seconds = trials[i].seconds_of(number)
            if arithmetic.name in seconds:
                before = seconds[now.get((i, number), "float32")]
                if (gain := before - seconds[arithmetic.name]) > _LEAST_GAIN * before:
                    yield Change(i, number, arithmetic.name, gain, trials[i].shifts[number].hex())

    def _format_trials(self, feed: Feed) -> dict[int, FormatTrials]:
        exact = self._exact
        narrowable = {i for i, _ in float_products(exact.plan)}
        visits = exact.visits(feed).items()
        return {i: FormatTrials(exact.programs[i], *x) for i, x in visits if i in narrowable}

    def _record(self, trials: dict[int, FormatTrials], precision: Precision) -> None:
        chosen = {(change.region, change.step): change.arithmetic for change in precision.changes}
        for (i, number), op in float_products(self._exact.plan).items():
            results = trials[i].results_of(number)
            arithmetic = chosen.get((i, number), "float32")
            winner = list(results).index(arithmetic) if arithmetic in results else None
            name = f"arithmetic of step {number}: {title(op)}"
            self.records.append(
                self._machine.record(name, trials[i].sizes, 1, list(results.values()), winner)
            )

    def _error(self, changes: Sequence[Change], rows: _Rows) -> float:
        """That of ordinary rows, or more if too many of them would be doubted."""
        if not changes:
            return 0.0
        try:
            found = self._estimate(changes, rows)
        except OutsidePlan:
            return math.inf
        return max(found.ordinary, found.reach * _CHOOSING / _DOUBTED)

    def _estimate(self, changes: Sequence[Change], rows: _Rows) -> Estimate:
        allowed = self._tolerance * self._margin * _DOUBTED
        return estimate(self._trials(changes, rows), allowed, rows_apart=self._rows_apart)

    def _trials(self, changes: Sequence[Change], rows: _Rows) -> list[Trial]:
        key = tuple(changes)
        if untried := [sample for sample in rows if key not in sample.trials]:
            self._latest = execution = self._execution(changes)
            for sample in untried:
                values = execution.run(sample.feed)
                measures = measures_of(execution.plan, values, self._outputs)
                actual = [values[name] for name in self._outputs]
                widths = [x.shape[1] for x in float_rows(values, self._outputs)]
                errors = row_errors(actual, sample.exact, len(measures))
                sample.trials[key] = Trial(measures, errors, widths)
        return [sample.trials[key] for sample in rows]

    def _execution(self, changes: Sequence[Change]) -> Execution:
        plan = Precision(tuple(changes)).applied_to(self._exact.plan)
        regions = (region for region in plan.regions if isinstance(region, CompiledRegion))
        return self._exact.under(plan, [Choices.default(r, self._machine.cpu) for r in regions])

    def _divided(self, feeds: Sequence[Feed]) -> tuple[_Rows, _Rows]:
        halves = [
            self._share(feed, i, 2) for feed in feeds for i in range(min(2, self._rows(feed)))
        ]
        samples = list(map(self._sample, halves))
        return samples[::2], samples[1::2]

    def _rows(self, feed: Feed) -> int:
        return len(feed[self._exact.plan.inputs[0].name]) if self._splits else 1

    def _share(self, feed: Feed, first: int, every: int) -> Feed:
        """Rows at even steps, since neighbouring rows are often alike."""
        rows = self._rows(feed)
        return rows_of(self._exact.plan, feed, np.arange(first, rows, every)) if rows > 1 else feed

    def _takes_its_shares(self, feed: Feed) -> bool:
        if len({len(feed[tensor.name]) for tensor in self._exact.plan.inputs}) > 1:
            return False
        shares = [(0, _PROBE_SHARE), (0, 2), (1, 2)]
        return all(self._is_usable(feed, first, every) for first, every in shares)

    def _is_usable(self, feed: Feed, first: int = 0, every: int = _PROBE_SHARE) -> bool:
        with suppress(OutsidePlan):
            self._exact.run(self._share(feed, first, every))
            return True
        return False

    def _sample(self, feed: Feed) -> _Sample:
        values = self._exact.run(feed)
        return _Sample(feed, [values[name] for name in self._outputs])


def _fewest_floats(outputs: Sequence[Any]) -> int:
    """The size of the smallest float output."""
    return min(
        (x.size for x in map(np.asarray, outputs) if x.dtype.kind == "f" and x.size), default=0
    )


def _size(feed: Feed) -> int:
    return sum(getattr(x, "size", 0) for x in feed.values())
