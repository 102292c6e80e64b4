"""Runs the parts that a driver sends, as a single process would run them."""

from __future__ import annotations

import math
import os
import socket
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from shoal.base.cache import Cache
from shoal.batching.answers import Finished
from shoal.batching.partial_results import PartialResults
from shoal.batching.windows import Window
from shoal.cluster import files
from shoal.cluster.endpoint import Send
from shoal.cluster.messages import Message, error_message
from shoal.errors import ShoalError
from shoal.job.options import Job
from shoal.job.resume.checkpoint import to_arrow
from shoal.job.setup import set_up
from shoal.job.stream import Stream, tune
from shoal.job.workers import messages, shared_tuning
from shoal.job.workers.messages import span_in
from shoal.job.workers.schedule import RowRange
from shoal.job.workers.transfer import bundle, linked_files, results
from shoal.job.workers.transfer.parts import Columns, open_shared, read_span
from shoal.job.workers.transfer.proxy_source import ProxySource, columns_of
from shoal.job.workers.transfer.remarks import Watch
from shoal.tables.source import Source
from shoal.tasks import import_option_classes
from shoal.tasks.feeder import Remark, Tensors


class Inbox:
    """Messages in order, except that a part is `cancelled` at once."""

    def __init__(self) -> None:
        self.cancelled: set[RowRange] = set()
        self._messages: deque[Message] = deque()
        self._changed = threading.Condition()

    def put(self, message: Message, *, first: bool = False) -> None:
        if message.kind == "cancel":
            self.cancelled.add(span_in(message))
            return
        with self._changed:
            self._messages.insert(0 if first else len(self._messages), message)
            self._changed.notify()

    def take(self) -> Message:
        with self._changed:
            self._changed.wait_for(self._messages.__len__)
            return self._messages.popleft()

    def take_part(self) -> Message | None:
        """The next message, if it is here already and is a part."""
        with self._changed:
            is_part = self._messages and self._messages[0].kind == "part"
            return self._messages.popleft() if is_part else None


@dataclass
class _Running:
    message: Message
    windows: list[Finished] = field(default_factory=list)
    rows: int = 0
    counts: list[Remark] = field(default_factory=list)
    has_new_values: bool = False


class Worker:
    """It is its own stream's reporter."""

    def __init__(self, send: Send, host: str) -> None:
        self._inbox, self._send = Inbox(), send
        self._running: deque[_Running] = deque()
        self._table: Source | None = None
        self._error_told: float | None = None
        # The stream's count of rows done, now and when the oldest running part's turn came.
        self._advanced = self._advanced_before = 0.0

    def receive(self, message: Message) -> None:
        self._inbox.put(message)

    def serve(self) -> None:
        """Returns only if the job cannot start here."""
        self._send(Message("hello", name=f"process {os.getpid()} on {socket.gethostname()}"))
        # Imported while the driver is still loading the model for itself.
        import shoal.runtime.engine  # noqa: F401

        import_option_classes()

        try:
            self._start(self._inbox.take())
        except ShoalError as error:
            self._send(error_message("refused", error))
            return
        while True:
            message = self._inbox.take()
            if message.kind == "adopt":
                self._adopt(message["entries"])
            elif message.kind == "tune":
                self._tune(message)
            else:
                self._inbox.put(message, first=True)
                self._run_parts()

    def note(self, message: str) -> None:
        self._send(Message("news", note=message))

    def advance(self, done: float, total: int) -> None:
        self._advanced = done

    def _start(self, start: Message) -> None:
        if start["code"] != messages.code_version():
            raise ShoalError(
                f"{socket.gethostname()} has another version of shoal than the driver has",
                hint="install the same version on every node",
            )
        job: Job = messages.restored(start["job"])
        if job.cache_dir and not job.cache_dir.is_dir():
            job = replace(job, cache_dir=None)  # That one is on the driver's machine.
        cache, self._items = Cache(job.cache_dir), [files.Item(*item) for item in start["items"]]
        paths = files.fetch(self._items, cache, self._send, self._inbox.take)
        self._job = bundle.with_paths(job, paths)
        self._folder = start["folder"] and Path(start["folder"])
        self._source = ProxySource(start["outline"], start.bodies[1:])
        shared_tuning.store(start["entries"], cache)
        self._load()
        engine = self._setup.engine
        expected = start["digests"], pa.ipc.read_schema(pa.py_buffer(start.bodies[0]))
        if (engine.info.digests, columns_of(self._setup)) != expected:
            raise ShoalError(
                f"a worker on {socket.gethostname()} reads the model or the data differently",
                hint="install the same versions of shoal and its dependencies on every node",
            )
        if start["table"]:
            self._table = open_shared(**start["table"], threads=job.threads)
        machine = shared_tuning.machine_name(job.threads)
        brought = shared_tuning.as_entries(engine.info.cache.tuning_read)
        self._send(Message("ready", machine=machine, entries=brought, reads=bool(self._table)))

    def _load(self) -> None:
        # The driver has told the same notes already.
        self._setup = set_up(self._job, self._source, lambda _: None)
        self._schema = self._setup.schema
        self._stream = Stream(self._setup, self)
        self._watch = Watch(self._setup.feeder)
        self._advanced = 0.0

    def _adopt(self, entries: shared_tuning.Entries) -> None:
        shared_tuning.store(entries, Cache(self._job.cache_dir))
        self._setup.engine.close()
        del self._setup, self._stream, self._watch  # Or the weights are held twice.
        self._load()
        # This ends only the worker, as the next may be able to fetch the files from the driver.
        if not bundle.is_unchanged(self._job, self._items, self._setup):
            raise ShoalError(files.CHANGED)

    def _run_parts(self) -> None:
        """One unbroken run of feeds, for as long as the next part is at hand."""
        self._advanced_before = self._advanced
        try:
            with closing(self._stream.run(self._all_windows())) as items:
                for item in items:
                    self._count_remarks(self._running[0])
                    if span_in(self._running[0].message) in self._inbox.cancelled:
                        self._drop(self._running.popleft().message)
                        break
                    self._tell_news()
                    self._deliver(item)
        except ShoalError as error:
            part = self._running.popleft().message
            head = {"span": span_in(part), "was_reading": not part["batches"]}
            self._send(error_message("failed", error, **head))
        while self._running:
            self._inbox.put(self._running.pop().message, first=True)

    def _all_windows(self) -> Iterator[Window]:
        while part := self._inbox.take_part():
            if span_in(part) in self._inbox.cancelled:
                self._drop(part)
                continue
            self._running.append(running := _Running(part))
            if (windows := self._windows(part)) is None:
                self._running.pop()
                self._send(Message("dropped", span=span_in(part), is_blind=True))
                continue
            for window in windows:
                self._count_remarks(running)
                yield window

    def _count_remarks(self, running: _Running) -> None:
        counts, has_new_values = self._watch.changes()
        running.counts += counts
        running.has_new_values |= has_new_values

    def _windows(self, part: Message) -> Iterator[Window] | None:
        """None if its files are out of this worker's sight."""
        saved = list(map(messages.partial_in, part["saved"], part.bodies))
        batches: Iterable[Columns]
        if part["batches"]:
            batches = list(map(messages.columns_in, part.bodies[len(saved) :][: part["batches"]]))
            linked = self._setup.task.linked_files
            if linked and not linked_files.take(linked, part, batches):
                return None
        else:
            assert self._table
            fields = [*self._setup.kept, *self._setup.feeder.reads]
            batches = read_span(self._table, fields, span_in(part))
        self._source.hold(iter(batches), dict(part["bad_rows"]))
        return self._setup.windows(span_in(part).start, saved)

    def _deliver(self, item: Finished | PartialResults) -> None:
        running = self._running[0]
        span = span_in(running.message)
        if isinstance(item, PartialResults):
            body = to_arrow(item.as_batch(self._schema))
            head = {"span": span, "progress": self._advanced - self._advanced_before}
            self._send(Message("partial", [body], **head, **messages.partial_head(item)))
            return
        running.windows.append(item)
        running.rows += item.rows
        if running.rows == span.size:
            done = results.done_message(
                running.windows, self._schema, self._job.output, self._folder
            )
            counts = messages.plain(running.counts)
            done.head.update(span=span, counts=counts, is_new=running.has_new_values)
            self._send(done)
            self._advanced_before = self._advanced
            self._running.popleft()

    def _drop(self, part: Message) -> None:
        self._inbox.cancelled.discard(span_in(part))
        self._send(Message("dropped", span=span_in(part), is_blind=False))

    def _tune(self, order: Message) -> None:
        """All who share the tuning get the same rows, and so agree on whose samples are whose."""
        engine, (place, tuners) = self._setup.engine, order["share"]
        samples = []
        with suppress(ShoalError):  # Whoever runs these rows will tell of it.
            if window := next(self._windows(order) or iter(()), None):
                samples = [feed for feed in window.samples() if not engine.is_tuned(feed)]
        self._watch.changes()
        by_size = list({_size_class(feed): feed for feed in samples}.values())
        if own := by_size[place::tuners]:
            tune(engine, own, order["budget"] * len(own) / len(by_size), self.note)
        self._tell_news()
        self._send(Message("tuned"))

    def _tell_news(self) -> None:
        engine = self._setup.engine
        made = engine.info.cache.tuning_written
        redone, engine.report.rows_redone = engine.report.rows_redone, 0
        if made or redone or engine.report.error_seen != self._error_told:
            self._error_told = engine.report.error_seen
            entries = shared_tuning.as_entries(made)
            self._send(
                Message("news", entries=entries, error=engine.report.error_seen, redone=redone)
            )
            made.clear()


def _size_class(feed: Tensors) -> int:
    """Feeds of one class share their tuning, so only one of them needs it."""
    return round(math.log2(max(1, *(getattr(each, "size", 1) for each in feed.values()))))
