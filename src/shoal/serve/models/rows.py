"""Runs a request's rows as a job would, and says which were cut and how many tokens they had."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np
import pyarrow as pa

from shoal.batching import joining
from shoal.batching.answers import Answers
from shoal.batching.windows import Window
from shoal.errors import DataError
from shoal.job.rejects import describe
from shoal.pipeline.binding import Binding, length_of
from shoal.pipeline.live_queue import LiveQueue
from shoal.serve.exchange import Refused
from shoal.serve.models.lanes import SMALL_BYTES, SMALL_ROWS, Work
from shoal.serve.models.records import Record, Records
from shoal.serve.models.served import ServedModel
from shoal.serve.settings import MOST_TEXT_BYTES
from shoal.tables.sizes import row_sizes
from shoal.tables.source import Source
from shoal.tasks.feeder import Reject, Tensors
from shoal.tasks.tables.feeder import ColumnFeeder
from shoal.tasks.text.feeder import TextFeeder

# Gives what a reply needs of each row in a window's output. It serves a whole group at once.
Render = Callable[[pa.RecordBatch, Window], Sequence[Any]]
# The same from arrays, by their column.
RenderValues = Callable[[dict[str, Any]], list[Any]]


class Scored(msgspec.Struct):
    """`tokens` has a count for each row of a task on text, and `cut` the places of rows."""

    rows: list[Any] = []
    tokens: list[int] = []
    cut: list[int] = []
    rejects: list[Reject] = []


class RowScorer(Work, frozen=True):
    """`cells` is what all records hold.

    Arrow would cost a lone text, or a few rows of numbers, more than some models do. So they go
    without it if there is a way to `render_values`.
    """

    model: ServedModel
    binding: Binding
    render: Render
    render_values: RenderValues | None = None
    cells: Literal["texts", "ids", "numbers"] | None = None

    async def score(self, records: list[Record], size: int) -> Scored:
        """`size` is the request's, in bytes."""
        model = self.model
        model.check_rows(len(records))
        if size > SMALL_BYTES or len(records) > SMALL_ROWS or not model.can_gather:
            source = Records(records, has_ids=self.cells == "ids")
            return await model.lanes.alone(partial(self.alone, source, size))
        scored: Scored | None = None
        if self.cells == "texts" and self.render_values and (feed := self._lone_text(records)):
            work = _LoneTexts(model, self.binding, self.render_values)
            scored = await model.lanes.together(work, feed, size)
        if scored is None:
            scored = await model.lanes.together(self, records, size)
        return scored

    def run(self, items: list[list[Record]], *, is_beside: bool) -> list[Scored | Exception]:
        records = [record for request in items for record in request]
        source = Records(records, has_ids=self.cells == "ids")
        source.tolerant = True
        whole = self._plain_numbers(records) or self._score(self.binding.express, source)
        edges = accumulate(map(len, items), initial=0)
        return [self._share(whole, start, stop, source) for start, stop in pairwise(edges)]

    def alone(self, source: Source, size: int, is_wanted: Callable[[], bool]) -> Scored:
        if size > MOST_TEXT_BYTES and self.model.task not in ("table", "images", "transcribe"):
            self._check_lengths(source)
        scored = self._score(self.binding.queue, source, is_wanted)
        if scored.rejects:
            raise self._error(scored.rejects[0], source)
        return scored

    def _lone_text(self, records: list[Record]) -> Tensors | None:
        reads = self.binding.setup.feeder.reads
        is_lone = len(records) == len(reads) == 1
        return self.binding.feed_of(records[0][reads[0].name]) if is_lone else None

    def _plain_numbers(self, records: list[Record]) -> Scored | None:
        feeder = self.binding.setup.feeder
        if self.cells != "numbers" or not (self.render_values and isinstance(feeder, ColumnFeeder)):
            return None
        feed = feeder.plain_feed(records)
        if not (feed and (values := self.binding.answer(feed, len(records)))):
            return None
        self.model.count_batch(len(records))
        return Scored(self.render_values(values))

    def _score(
        self, queue: LiveQueue, source: Source, is_wanted: Callable[[], bool] = lambda: True
    ) -> Scored:
        binding, scored, room = self.binding, Scored(), self.model.limits.reply
        setup = binding.on(source)

        def windows(skip: int) -> Iterator[Window]:
            setup.task.check_table(source)
            for window in setup.windows(skip):
                yield joining.with_padding(window, setup.feed_limits)

        with closing(queue.follow(windows, is_wanted)) as items:
            for answers in (item for item in items if isinstance(item, Answers)):
                scored.rejects += answers.rejects
                if scored.rejects and not source.tolerant:
                    break
                batch = pa.RecordBatch.from_arrays(answers.finished().columns, schema=setup.schema)
                if (room := room - batch.get_total_buffer_size()) < 0:
                    raise Refused(413, "the answer is too large; send fewer rows at a time")
                scored.rows += self.render(batch, answers.window)
                scored.cut += _cut_rows(answers.window)
                if isinstance(setup.feeder, TextFeeder):
                    scored.tokens += _tokens(answers.window)
        self.model.warn_of_omissions(binding)
        return scored

    def _share(self, whole: Scored, start: int, stop: int, source: Source) -> Scored | Exception:
        for reject in whole.rejects:
            if start < reject.row <= stop:
                return self._error(replace(reject, row=reject.row - start), source)
        cut = [row - start for row in whole.cut if start <= row < stop] if whole.cut else []
        return Scored(whole.rows[start:stop], whole.tokens[start:stop], cut)

    def _error(self, reject: Reject, source: Source) -> DataError:
        return DataError(describe(reject, source), self.binding.setup.task.remedy)

    def _check_lengths(self, source: Source) -> None:
        for columns in source.batches(self.binding.setup.feeder.reads):
            if max(np.max(row_sizes(column)) for column in columns) > MOST_TEXT_BYTES:
                raise Refused(413, f"a text is longer than the limit of {MOST_TEXT_BYTES:,} bytes")


class _LoneTexts(Work, frozen=True):
    """Requests for one text each. Those that the model refuses get None, to be asked why."""

    can_run_beside: ClassVar[bool] = True
    model: ServedModel
    binding: Binding
    render_values: RenderValues

    def group_among(self, items: list[Tensors]) -> Collection[int]:
        return joining.nearest_in_length([*map(length_of, items)], self.binding.setup.feed_limits)

    def run(self, items: list[Tensors], *, is_beside: bool) -> list[Scored | None]:
        if not (answers := self.binding.answer_texts(items, is_beside=is_beside)):
            return [None] * len(items)
        self.model.count_batch(len(items))
        pairs = zip(answers, items, strict=True)
        return [Scored(self.render_values(values), [length_of(feed)]) for values, feed in pairs]


def _tokens(window: Window) -> list[int]:
    segments = window.prepared.segments_of(window.start, window.start + window.size)
    return list(window.prepared.kind[segments].tolist())


def _cut_rows(window: Window) -> list[int]:
    places = (row - window.start for row in sorted(window.prepared.cut))
    return [window.first - 1 + place for place in places if 0 <= place < window.size]
