"""A loaded task, for rows that have one set of columns."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shoal.batching.answers import Answers
from shoal.batching.windows import Window
from shoal.errors import DataError, InputError
from shoal.job.keywords import Logged
from shoal.job.rejects import describe
from shoal.job.setup import Setup
from shoal.pipeline.live_queue import LiveQueue, ReadWindows
from shoal.pipeline.values import as_values
from shoal.tables.source import Source
from shoal.tasks.feeder import Tensors
from shoal.tasks.task import Draft
from shoal.tasks.text.feeder import TextFeeder

_FIRST = np.zeros(1, np.intp)


class Binding:
    def __init__(self, setup: Setup, turn: AbstractContextManager[object]) -> None:
        self.setup, self.queue = setup, LiveQueue(setup, turn)
        self._warned: set[str] = set()
        layout = setup.layout
        self._outputs = [result.output for result in layout.results]
        self._results = dict(zip((x.name for x in layout.fields), layout.results, strict=False))
        # A decoding loop must stay open to other calls.
        is_plain = not (setup.kept or layout.combines or (setup.feed_limits.rows or 1) > 1)
        self._has_short_way = setup.task.is_one_pass and is_plain
        # To name a bad row's cell among several, the batcher must first have seen a good row.
        self._can_explain = len(setup.feeder.reads) == 1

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
        return self.answer(feed) if feed else None

    def feed_of(self, text: str) -> Tensors | None:
        feeder = self.setup.feeder
        if self._has_short_way and isinstance(feeder, TextFeeder):
            return feeder.lone_feed(text)
        return None

    def answer(self, feed: Tensors, rows: int = 1) -> dict[str, Any] | None:
        """The `values` for a feed with no padding. None if its rows have to join the queue."""
        if not self._has_short_way or rows > (
            self.setup.feed_limits.rows or self.setup.feed_limits.tokens
        ):
            return None
        values = self.queue.if_idle(partial(self._lone_feed, feed, rows=rows))
        self._tell_notes()
        return values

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
        self, feed: Tensors, tokens: int | None = None, width: int = 0, rows: int = 1
    ) -> dict[str, Any] | None:
        """If the row was padded, it was from so many `tokens` to this `width`."""
        try:
            [outputs] = self.setup.engine.run_batches([feed], self._outputs)
        except InputError:
            return None
        values = {}
        for (name, result), output in zip(self._results.items(), outputs, strict=True):
            tensor = result.by_rows(output, rows)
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
