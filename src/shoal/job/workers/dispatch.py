"""What the driver sends: the job to a worker that starts, and then the rows of each part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from shoal.base.cache import Cache
from shoal.batching.partial_results import PartialResults
from shoal.cluster.messages import Message
from shoal.job.resume.checkpoint import to_arrow
from shoal.job.setup import Setup
from shoal.job.workers import messages
from shoal.job.workers.pool import WorkerPool
from shoal.job.workers.schedule import RowRange
from shoal.job.workers.shared_tuning import Entries
from shoal.job.workers.transfer import linked_files
from shoal.job.workers.transfer.bundle import Bundle
from shoal.job.workers.transfer.parts import PartSupply
from shoal.job.workers.transfer.proxy_source import columns_of, outline


class Dispatch:
    """`blind` are the workers for whom the driver's paths lead to no files."""

    def __init__(self, pool: WorkerPool, setup: Setup, skip: int) -> None:
        self.blind: set[int] = set()
        self._pool, self._schema = pool, setup.schema
        job, fields = pool.job, [*setup.kept, *setup.feeder.reads]
        self._bundle = Bundle(replace(job, cache_dir=Cache(job.cache_dir).folder), setup)
        sketch, bodies = outline(setup.source, fields)
        self._bodies = [columns_of(setup).serialize(), *bodies]
        self._linked = setup.task.linked_files
        self.parts = PartSupply(setup.source, fields, skip, [field.name for field in setup.kept])
        self._briefing = {
            "code": messages.code_version(),
            "items": self._bundle.items,
            "outline": sketch,
            # The driver has to see the paths of files, to tell whether a worker can follow them.
            "table": None if self._linked else self.parts.address(job.data),
            "folder": pool.folder and str(pool.folder),
            "digests": setup.engine.info.digests,
        }

    def send_job(self, worker: int, entries: Entries) -> None:
        job = messages.plain(replace(self._bundle.job, device=self._pool.device_of(worker)))
        start = Message("start", self._bodies, job=job, entries=entries, **self._briefing)
        self._pool.send(worker, [start])

    def send_files(self, worker: int) -> None:
        self._pool.send(worker, self._bundle.pieces())

    def send_rows(
        self, kind: str, worker: int, span: RowRange, saved: Sequence[PartialResults], **head: Any
    ) -> None:
        batches, is_blind = self.parts.cells_for(worker, span), worker in self.blind
        head.update(span=span, batches=len(batches), bad_rows=self.parts.bad_rows(span))

        def made_by_the_sender() -> Iterator[Message]:
            bodies = [to_arrow(each.as_batch(self._schema)) for each in saved]
            bodies += map(messages.columns_body, batches)
            part = Message(kind, bodies, saved=list(map(messages.partial_head, saved)), **head)
            if self._linked:
                add = linked_files.add_content if is_blind else linked_files.add_stamp
                add(self._linked, part, batches)
            yield part

        self._pool.send(worker, made_by_the_sender())
