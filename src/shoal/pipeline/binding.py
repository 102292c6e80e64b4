"""A loaded task, for rows that have one set of columns."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shoal.batching import joining
from shoal.batching.answers import Answers
from shoal.batching.windows import Window
from shoal.errors import DataError, InputError
from shoal.job.keywords import Logged
from shoal.job.rejects import describe
from shoal.job.setup import Setup
from shoal.pipeline.live_queue import LiveQueue, ReadWindows
from shoal.pipeline.turns import Turns
from shoal.pipeline.values import as_values
from shoal.tables.source import Source
from shoal.tasks.feeder import Tensors
from shoal.tasks.task import Draft
from shoal.tasks.text.feeder import TextFeeder

_FIRST = np.zeros(1, np.intp)


def length_of(feed: Tensors) -> int:
    """The tokens in a feed of one text. Some inputs, such as an empty cache, have none."""
    return max(int(tensor.shape[1]) for tensor in feed.values() if tensor.ndim == 2)


class Binding:
    def __init__(self, setup: Setup, turn: Turns) -> None:
        self.setup, self.queue, self._turn = setup, LiveQueue(setup, turn), turn
        # For a few rows, which would wait behind the feeds that the model has read ahead for many.
        # Only texts can be prepared on two threads at once.
        self.express = (
            LiveQueue(setup, turn) if isinstance(setup.feeder, TextFeeder) else self.queue
        )
        self._warned: set[str] = set()
        layout = setup.layout
        self._outputs = [result.output for result in layout.results]
        self._results = dict(zip((x.name for x in layout.fields), layout.results, strict=False))
        # A decoding loop must stay open to other calls.
        is_plain = not (setup.kept or layout.combines or (setup.feed_limits.rows or 1) > 1)
        self._has_short_way = setup.task.is_one_pass and is_plain
        # To name a bad row's cell among several, the batcher must first have seen a good row.
        self._can_explain = len(setup.feeder.reads) == 1

    def report_batches(self, watch: Callable[[int], None] | None) -> None:
        self.queue.watch = self.express.watch = watch

    def table(self, source: Source) -> pa.Table:
        setup = self.on(source)
        schema = setup.schema
        with closing(self.follow(partial(self._windows, setup), source)) as items:
            windows = (item.finished().columns for item in items if isinstance(item, Answers))
            batches = [pa.RecordBatch.from_arrays(columns, schema=schema) for columns in windows]
        return pa.Table.from_batches(batches, schema)

    def values(self, source: Source) -> dict[str, Any]:
        is_lone = not source.files and source.estimate_rows() == 1
        is_short = is_lone and self._has_short_way and self._can_explain
        if is_short and (values := self.queue.if_idle(partial(self._lone_row, source))):
            self._tell()
            return values
        table, values = self.table(source), {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            result = None if self.setup.layout.combines else self._results.get(name)
            sizes, ragged = (result.sizes, result.per_token) if result else ((), False)
            values[name] = as_values(column.combine_chunks(), sizes, ragged=ragged)
        return values

    def query(self, text: str) -> dict[str, Any] | None:
        """The `values` for one text, with no table made of it. None if it has to go that way.

        The model drives all else out of the processor's caches, so each step here is a slow one.
        """
        feed = self.feed_of(text)
        values = self.queue.if_idle(partial(self._lone_feed, feed)) if feed else None
        self._tell_notes()
        return values

    def feed_of(self, text: str) -> Tensors | None:
        feeder = self.setup.feeder
        if self._has_short_way and isinstance(feeder, TextFeeder):
            return feeder.lone_feed(text)
        return None

    def answer(self, feed: Tensors, rows: int) -> dict[str, Any] | None:
        """The `values` for a feed with no padding, ahead of the queue. None if it must join it."""
        limits = self.setup.feed_limits
        if not self._has_short_way or rows > (limits.rows or limits.tokens):
            return None
        with self._turn:
            tensors = self._run(feed, rows)
        self._tell_notes()
        return self._values(tensors) if tensors else None

    def answer_texts(
        self, feeds: Sequence[Tensors], *, is_beside: bool
    ) -> list[dict[str, Any]] | None:
        """The same for each of some texts from `feed_of`, which may share a feed."""
        lengths = list(map(length_of, feeds))
        with self._turn:
            tensors = self._run(joining.joined(feeds), len(feeds), is_beside=is_beside)
        self._tell_notes()
        if not tensors:
            return None
        width = max(lengths)
        rows = ([tensor[at : at + 1] for tensor in tensors] for at in range(len(feeds)))
        return [self._values(own, length, width) for own, length in zip(rows, lengths, strict=True)]

    def follow(
        self,
        read: ReadWindows,
        source: Source,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> Generator[Answers | Draft, None, None]:
        """Stops at the first row that cannot be scored."""
        with closing(self.queue.follow(read, is_wanted)) as items:
            for item in items:
                if isinstance(item, Answers) and (rejects := item.rejects):
                    raise DataError(describe(rejects[0], source), self.setup.task.remedy)
                self._can_explain = True
                yield item
        self._tell()

    def _lone_row(self, source: Source) -> dict[str, Any] | None:
        """One row has nothing to be grouped with, or put in order. None if anything is amiss."""
        setup = self.setup
        setup.task.check_table(source)
        [columns] = source.batches(setup.feeder.reads)
        if any(column.null_count for column in columns):
            return None
        prepared = setup.feeder.prepare(columns, 1, trim=setup.feed_limits.trims)
        if not (tokens := int(prepared.kind[0])):
            return None
        return self._lone_feed(prepared.feed(_FIRST), tokens, int(prepared.work[0]))

    def _lone_feed(
        self, feed: Tensors, tokens: int | None = None, width: int = 0
    ) -> dict[str, Any] | None:
        tensors = self._run(feed, 1)
        return self._values(tensors, tokens, width) if tensors else None

    def _run(self, feed: Tensors, rows: int, *, is_beside: bool = False) -> list[Any] | None:
        """A tensor for each result, or None if the model refuses the feed."""
        engine = self.setup.engine
        try:
            if is_beside:
                outputs = engine.run_beside(feed, self._outputs)
            else:
                [outputs] = engine.run_batches([feed], self._outputs)
        except InputError:
            return None
        pairs = zip(self._results.values(), outputs, strict=True)
        return [result.by_rows(output, rows) for result, output in pairs]

    def _values(
        self, tensors: Sequence[Any], tokens: int | None = None, width: int = 0
    ) -> dict[str, Any]:
        """If the rows were padded, it was from so many `tokens` to this `width`."""
        values = {}
        for (name, result), tensor in zip(self._results.items(), tensors, strict=True):
            x = result.reduce(tensor, tokens if tensor.shape[1:2] == (width,) else None)
            values[name] = x.tolist() if x.dtype.hasobject else list(x) if result.per_token else x
        return values

    def on(self, source: Source) -> Setup:
        # Types are often guessed call by call, so the first one's may not hold.
        kept = [source.field(field.name, "typed") for field in self.setup.kept]
        return replace(self.setup, source=source, kept=kept)

    def _windows(self, setup: Setup, skip: int) -> Iterator[Window]:
        setup.task.check_table(setup.source)
        yield from setup.windows(skip)

    def _tell(self) -> None:
        """Once for each kind of omission, as its counts grow with every call."""
        self._tell_notes()
        for remark in self.setup.feeder.remarks():
            if remark.is_omission and remark.kind not in self._warned:
                self._warned.add(remark.kind)
                Logged().note(remark.note)

    def _tell_notes(self) -> None:
        while notes := self.setup.engine.report.notes:
            with suppress(IndexError):  # Another caller has just taken the last.
                Logged().note(notes.pop(0))
