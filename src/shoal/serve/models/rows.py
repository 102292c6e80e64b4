"""Runs a request's rows as a job would, and says which were cut and how many tokens they had."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from shoal.batching import joining
from shoal.batching.answers import Answers
from shoal.batching.windows import Window
from shoal.errors import DataError
from shoal.job.rejects import describe
from shoal.pipeline.binding import Binding
from shoal.serve.exchange import Refused
from shoal.serve.models.lanes import SMALL_BYTES, SMALL_ROWS
from shoal.serve.models.records import Record, Records
from shoal.serve.models.served import ServedModel
from shoal.serve.settings import MOST_TEXT_BYTES
from shoal.tables.sizes import row_sizes
from shoal.tables.source import Source
from shoal.tasks.feeder import Reject
from shoal.tasks.tables.feeder import ColumnFeeder
from shoal.tasks.text.feeder import TextFeeder

# Gives what a reply needs of each row in a window's output. It serves a whole group at once.
Render = Callable[[pa.RecordBatch, Window], Sequence[Any]]


@dataclass
class Scored:
    """`tokens` has a count for each row of a task on text, and `cut` the places of rows."""

    rows: list[Any] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    cut: list[int] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)


async def score_records(work: "RowScorer", records: list[Record], size: int) -> Scored:
    """`size` is the request's, in bytes."""
    model = work.model
    model.check_rows(len(records))
    if size <= SMALL_BYTES and len(records) <= SMALL_ROWS and model.can_gather:
        scored: Scored = await model.lanes.together(work, records, size)
        return scored
    source = Records(records, has_ids=work.cells == "ids")
    return await model.lanes.alone(partial(work.alone, source, size))


@dataclass(frozen=True)
class RowScorer:
    """`render_values` is for arrays by their column. `cells` is what all records hold."""

    model: ServedModel
    binding: Binding
    render: Render
    render_values: Callable[[dict[str, Any]], list[Any]] | None = None
    cells: Literal["texts", "ids", "numbers"] | None = None

    def __call__(self, requests: list[list[Record]]) -> list[Scored | Exception]:
        records = [record for request in requests for record in request]
        source = Records(records, has_ids=self.cells == "ids")
        source.tolerant = True
        whole = self._short(records) or self._score(source, lambda: True)
        edges = accumulate(map(len, requests), initial=0)
        return [self._share(whole, start, stop, source) for start, stop in pairwise(edges)]

    def alone(self, source: Source, size: int, is_wanted: Callable[[], bool]) -> Scored:
        if size > MOST_TEXT_BYTES and self.model.task not in ("table", "images", "transcribe"):
            self._check_lengths(source)
        scored = self._score(source, is_wanted)
        if scored.rejects:
            raise self._error(scored.rejects[0], source)
        return scored

    def _short(self, records: list[Record]) -> Scored | None:
        """Arrow would cost a lone text, or a few rows of numbers, more than some models do."""
        binding, feeder = self.binding, self.binding.setup.feeder
        if self.cells == "numbers" and isinstance(feeder, ColumnFeeder):
            feed = feeder.plain_feed(records)
        elif self.cells == "texts" and len(records) == len(feeder.reads) == 1:
            feed = binding.feed_of(records[0][feeder.reads[0].name])
        else:
            return None
        if not (feed and self.render_values and (values := binding.answer(feed, len(records)))):
            return None
        self.model.count_batch(len(records))
        tokens = [next(iter(feed.values())).shape[1]] if self.cells == "texts" else []
        return Scored(self.render_values(values), tokens)

    def _score(self, source: Source, is_wanted: Callable[[], bool]) -> Scored:
        binding, scored, room = self.binding, Scored(), self.model.limits.reply
        setup = binding.on(source)

        def windows(skip: int) -> Iterator[Window]:
            setup.task.check_table(source)
            for window in setup.windows(skip):
                yield joining.with_padding(window, setup.feed_limits)

        with closing(binding.queue.follow(windows, is_wanted)) as items:
            for answers in (item for item in items if isinstance(item, Answers)):
                scored.rejects += answers.rejects
                if scored.rejects and not source.tolerant:
                    break
                batch = pa.RecordBatch.from_arrays(answers.finished().columns, schema=setup.schema)
                if (room := room - batch.get_total_buffer_size()) < 0:
                    raise Refused(413, "the answer is too large; send fewer rows at a time")
                scored.rows += self.render(batch, answers.window)
                if isinstance(setup.feeder, TextFeeder):
                    _count_tokens(answers.window, scored)
        self.model.warn_of_omissions(binding)
        return scored

    def _share(self, whole: Scored, start: int, stop: int, source: Source) -> Scored | Exception:
        for reject in whole.rejects:
            if start < reject.row <= stop:
                return self._error(replace(reject, row=reject.row - start), source)
        cut = [row - start for row in whole.cut if start <= row < stop]
        return Scored(whole.rows[start:stop], whole.tokens[start:stop], cut)

    def _error(self, reject: Reject, source: Source) -> DataError:
        return DataError(describe(reject, source), self.binding.setup.task.remedy)

    def _check_lengths(self, source: Source) -> None:
        for columns in source.batches(self.binding.setup.feeder.reads):
            if max(np.max(row_sizes(column)) for column in columns) > MOST_TEXT_BYTES:
                raise Refused(413, f"a text is longer than the limit of {MOST_TEXT_BYTES:,} bytes")


def _count_tokens(window: Window, scored: Scored) -> None:
    prepared, start, stop = window.prepared, window.start, window.start + window.size
    scored.tokens += prepared.kind[prepared.segments_of(start, stop)].tolist()
    scored.cut += [window.first - 1 + row - start for row in prepared.cut if start <= row < stop]
