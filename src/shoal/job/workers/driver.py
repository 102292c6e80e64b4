"""Has workers run a job's rows, and gives them back in order. It acts on others' decisions."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from shoal.base.cache import Cache
from shoal.base.plurals import counted
from shoal.batching.answers import Finished
from shoal.batching.partial_results import PartialResults, count_after
from shoal.cluster.messages import Message, error_in
from shoal.job.options import Reporter
from shoal.job.output import PackedRows
from shoal.job.setup import Setup
from shoal.job.tuning_budget import Throughput, tuning_budget
from shoal.job.workers import messages, shared_tuning
from shoal.job.workers.dispatch import Dispatch
from shoal.job.workers.liveness import Liveness
from shoal.job.workers.messages import span_in
from shoal.job.workers.pool import WorkerPool
from shoal.job.workers.schedule import CHANCES, RowRange, Schedule
from shoal.job.workers.transfer import results
from shoal.job.workers.transfer.parts import PART_BYTES
from shoal.job.workers.transfer.remarks import Remarks
from shoal.tables.source import batch_rows
from shoal.tasks.feeder import Reject

_TICK_SECONDS = 0.1
# A longer gap is the driver's own, as under Ctrl-Z, and is not held against the workers.
_LONGEST_TICK_SECONDS = 1.0
# The samples of one tuning, and so the workers that can share it.
_MOST_TUNERS = 3


@runtime_checkable
class CountsWorkers(Protocol):
    """A reporter that also shows how the workers fare."""

    def count_workers(self, alive: int, redone: int) -> None: ...


class Driver:
    """`setup` is the driver's own, whose engine it never runs. The rows start after `skip`."""

    def __init__(
        self,
        pool: WorkerPool,
        setup: Setup,
        reporter: Reporter,
        skip: int,
        saved: Sequence[PartialResults],
    ) -> None:
        self.error_seen: float | None = None
        self.rows_redone = 0
        self._pool, self._reporter, self._folder = pool, reporter, pool.folder
        self._kept, self._schema = len(setup.kept), setup.schema
        self._remarks = Remarks(setup.feeder)
        job = pool.job
        self._cache = Cache(job.cache_dir)
        self._dispatch = Dispatch(pool, setup, skip)
        self._parts = self._dispatch.parts
        self._schedule = Schedule(self._parts, _usual_rows(setup), _most_rows(_row_bytes(setup)))
        self._liveness = Liveness()
        self._shared_tuning = shared_tuning.SharedTuning(
            shared_tuning.machine_name(job.threads),
            shared_tuning.as_entries(setup.engine.info.cache.tuning_read),
            one_first=bool(job.tolerance),
        )
        self._now = 0.0
        # Finished rows of parts that are not finished, and the answers that await their turn.
        self._saved = list(saved)
        self._answers: dict[RowRange, Message | Finished] = {}
        self._done = skip + count_after(skip, saved)
        # Long rows go first, so an unfinished part has more of its work done than of its rows.
        self._ahead: dict[RowRange, float] = {}
        self._alive = self._redone = 0
        self._told: set[str] = set()
        self._gauge = Throughput()
        self._budget: float | None = None
        self._tuning: set[int] = set()

    def remarks_on_rows(self) -> list[str]:
        return self._remarks.all()

    def remarks_on_workers(self) -> list[str]:
        alive, redone = counted(self._alive, "worker"), counted(self._redone, "row")
        return [f"{alive} alive, {self._liveness.losses:,} lost, {redone} redone"]

    def __iter__(self) -> Generator[Finished | PartialResults | PackedRows, None, None]:
        last = time.monotonic()
        while not self._schedule.is_over:
            self._see_to_workers()
            self._show_progress()
            events = self._pool.events(_TICK_SECONDS)
            before, last = last, time.monotonic()
            self._now += min(last - before, _LONGEST_TICK_SECONDS)
            for worker, message in events:
                if worker in self._liveness:
                    yield from self._take(worker, message)
                else:
                    results.discard(message, self._folder)
            self._hand_out()
            for span in self._schedule.take_done():
                yield from self._rows_of(span)
            self._hand_out()
        self._show_progress()
        if self._parts.unreadable:
            raise self._parts.unreadable

    def _see_to_workers(self) -> None:
        liveness, pool = self._liveness, self._pool
        for worker in liveness.silent(self._now):
            if liveness.name(worker) or not pool.launcher.queues:
                self._lose(worker, "stopped answering")
            else:
                self._withdraw(worker)
        wanted = max(1, pool.launcher.wanted() - liveness.given_up)
        for worker in liveness.waiting[: max(0, len(liveness) - wanted)]:
            self._withdraw(worker)
        pool.fill(wanted)
        for worker in pool.links:
            if worker not in liveness:
                liveness.add(worker, self._now)
        if complaint := liveness.complaint(self._now):
            self._reporter.note(complaint)

    def _take(self, worker: int, message: Message) -> Iterator[PartialResults]:
        self._liveness.hear(worker, self._now)
        self._schedule.hear(worker, self._now)
        match message.kind:
            case "hello":
                self._liveness.greet(worker, message["name"])
                self._dispatch.send_job(worker, self._shared_tuning.tell_everything(worker))
            case "want":
                self._dispatch.send_files(worker)
            case "refused":
                raise error_in(message)
            case "ready":
                self._liveness.admit(worker)
                self._schedule.join(worker, self._now)
                self._shared_tuning.join(worker, message["machine"], message["entries"])
                if message["reads"]:
                    self._parts.readers.add(worker)
            case "partial":
                self._shared_tuning.settle(worker)
                yield from self._take_partial(message)
            case "failed" if message["was_reading"]:  # The driver may yet be able to read it.
                self._parts.readers.discard(worker)
                self._schedule.drop(worker, span_in(message), self._now)
            case "done" | "failed":
                self._shared_tuning.settle(worker)
                self._take_answer(worker, message)
            case "dropped":
                self._schedule.drop(worker, span_in(message), self._now)
                if message["is_blind"]:
                    self._dispatch.blind.add(worker)
            case "news":
                self._take_news(worker, message)
            case "tuned":
                self._tuning.discard(worker)
            case "crashed":
                self._lose(worker, message["cause"])

    def _take_partial(self, message: Message) -> Iterator[PartialResults]:
        span = span_in(message)
        if not self._schedule.is_wanted(span):
            return
        saved = messages.partial_in(message.head, message.bodies[0])
        is_new = np.ones(len(saved.rows), bool)
        for each in self._saved_of(span):  # Two workers may have the part.
            is_new &= ~np.isin(saved.rows, each.rows)
        if is_new.any():
            self._saved.append(saved := saved.only(np.flatnonzero(is_new)))
            self._done += len(saved.rows)
            lead = min(message["progress"], span.size) - self._rows_done_in(span)
            self._ahead[span] = max(0.0, lead)
            self._note_progress()
            yield saved

    def _take_answer(self, worker: int, answer: Message) -> None:
        span = span_in(answer)
        is_first = self._schedule.is_wanted(span)
        for other in self._schedule.finish(worker, span, self._now):
            self._pool.send(other, [Message("cancel", span=span)])
        if not is_first:
            results.discard(answer, self._folder)
            return
        self._settle(span, answer)
        self._note_progress()
        if answer.kind == "done":
            self._schedule.most = _most_rows(answer["bytes"] / span.size)

    def _note_progress(self) -> None:
        self._liveness.note_progress()
        self._gauge.note_result(self._now, self._work_done)

    def _take_news(self, worker: int, news: Message) -> None:
        if (note := news.head.get("note")) and note not in self._told:
            self._told.add(note)
            self._reporter.note(note)
        if entries := news.head.get("entries"):
            self._shared_tuning.learn(worker, entries)
            shared_tuning.store(entries, self._cache)
        if (error := news.head.get("error")) is not None:
            self.error_seen = max(error, self.error_seen or 0.0)
        self.rows_redone += news.head.get("redone", 0)

    def _settle(self, span: RowRange, answer: Message | Finished) -> None:
        self._answers[span] = answer
        self._ahead.pop(span, None)
        self._done += span.size - self._rows_done_in(span)

    def _lose(self, worker: int, cause: str) -> None:
        name = self._liveness.name(worker)
        self._pool.dismiss(worker)
        self._liveness.lose(worker, cause)
        self._reporter.note(f"worker {worker}{name and f', {name},'} {cause}")
        self._shared_tuning.leave(worker)
        self._tuning.discard(worker)
        for span, pieces, is_at_fault in self._schedule.lose(worker):
            if is_at_fault:
                self._settle(span, self._rejected(span, cause))
            else:
                self._parts.split(span, pieces)
                self._ahead.pop(span, None)

    def _withdraw(self, worker: int) -> None:
        self._pool.dismiss(worker)
        self._liveness.withdraw(worker)

    def _rejected(self, span: RowRange, cause: str) -> Finished:
        [cells] = self._parts.cells(span)
        nulls = [pa.nulls(1, kind) for kind in self._schema.types[self._kept :]]
        reason = f"it crashed {CHANCES} workers that ran nothing else; the last one {cause}"
        return Finished(1, [*cells[: self._kept], *nulls], [Reject(span.stop, "", None, reason)])

    def _hand_out(self) -> None:
        for worker, entries in self._shared_tuning.updates():
            self._pool.send(worker, [Message("adopt", entries=entries)])
        available = [
            worker for worker in self._shared_tuning.may_work() if worker not in self._tuning
        ]
        fresh = None
        for worker, span, is_repeat in self._schedule.hand_out(
            self._now, available, len(self._liveness)
        ):
            if is_repeat:
                self._redone += span.size - self._rows_done_in(span)
            else:
                fresh = span
            self._dispatch.send_rows("part", worker, span, self._saved_of(span))
        # A repeat may be a scrap, or hold a row that would crash every tuner.
        if fresh and self._budget is None:
            self._consider_tuning(fresh)

    def _consider_tuning(self, span: RowRange) -> None:
        left = self._parts.total - self._work_done
        self._budget = tuning_budget(self._gauge.seconds, self._gauge.done, left)
        for group in self._shared_tuning.alike() if self._budget else ():
            for place, worker in enumerate(tuners := group[:_MOST_TUNERS]):
                share = [place, len(tuners)]
                self._dispatch.send_rows("tune", worker, span, [], share=share, budget=self._budget)
                self._tuning.add(worker)

    def _rows_of(self, span: RowRange) -> Iterator[Finished | PackedRows]:
        answer = self._answers.pop(span)
        if isinstance(answer, Finished):
            yield answer
        elif answer.kind == "failed":
            raise error_in(answer)
        else:
            self._remarks.add(messages.restored(answer["counts"]))
            for cells in self._parts.cells(span) if answer["is_new"] else ():
                self._remarks.show(cells)
            yield from results.rows_in(answer, self._folder)
        self._parts.forget(span)
        self._saved = [each for each in self._saved if each.rows.max() > span.stop]

    def _saved_of(self, span: RowRange) -> list[PartialResults]:
        found = ((each, each.within(span.start + 1, span.size)) for each in self._saved)
        return [each.only(places) for each, places in found if len(places)]

    def _rows_done_in(self, span: RowRange) -> int:
        return sum(len(each.within(span.start + 1, span.size)) for each in self._saved)

    def _count_alive(self) -> int:
        """Those that are still loading the model count too, but not those without a machine."""
        if self._pool.launcher.queues:
            return len(self._liveness) - len(self._liveness.waiting)
        return len(self._pool.links)

    @property
    def _work_done(self) -> float:
        return self._done + sum(self._ahead.values())

    def _show_progress(self) -> None:
        self._alive = self._count_alive()
        if isinstance(self._reporter, CountsWorkers):
            self._reporter.count_workers(self._alive, self._redone)
        self._reporter.advance(min(self._work_done, self._parts.total), self._parts.total)


def _usual_rows(setup: Setup) -> int:
    """As many as a single process prepares together, so that feeds are as full."""
    return setup.task.rows_at_once or batch_rows([*setup.kept, *setup.feeder.reads])


def _row_bytes(setup: Setup) -> int:
    """The most that a row's results are likely to take."""
    tokens = np.array([setup.task.most_tokens])
    return sum(int(result.row_bytes(tokens)[0]) for result in setup.layout.results)


def _most_rows(row_bytes: float) -> int:
    return max(1, int(PART_BYTES / max(row_bytes, 1)))
