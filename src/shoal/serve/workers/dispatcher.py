"""The backend that has the models in workers, and replaces any that dies.

The calls of a lost worker go to another. One that has been present at two deaths runs with nothing
beside it, and if that worker dies too, it is refused.
"""

import asyncio
import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from shoal.base.notes import Omission
from shoal.base.threads import available_threads
from shoal.cluster.messages import Message, error_in
from shoal.cluster.pool import ChildPool
from shoal.errors import ShoalError
from shoal.job.workers.launchers import LocalLauncher
from shoal.job.workers.messages import plain
from shoal.serve.exchange import Card, Emit, Invocation, Refused, Reply
from shoal.serve.protocols.inference import HEADER_LENGTH
from shoal.serve.settings import ServerSettings

_ENTRY_POINT = "shoal.serve.workers.worker:ServingWorker"
# All that a handler reads. So no key reaches a worker.
_PASSED_HEADERS = {"content-type", "accept", HEADER_LENGTH}
_DEATHS_IN_COMPANY = 2
_RESTART_SECONDS = 1.0
_MOST_FAILED_STARTS = 3


@dataclass(eq=False)
class _Ticket:
    number: int
    call: Invocation
    emit: Emit
    reply: asyncio.Future[Reply]
    deaths: int = 0

    @property
    def is_suspect(self) -> bool:
        return self.deaths >= _DEATHS_IN_COMPANY


@dataclass(eq=False)
class _Worker:
    place: int
    is_ready: bool = False
    tickets: dict[int, _Ticket] = field(default_factory=dict)


class Dispatcher:
    def __init__(
        self,
        settings: ServerSettings,
        note: Callable[[str], None],
        count_batch: Callable[[str, int], None],
        count_loss: Callable[[], None],
    ) -> None:
        job = settings.job
        self._count = job.workers or 1
        threads = job.threads or max(1, available_threads() // (self._count * (job.shards or 1)))
        self._settings = replace(settings, job=replace(job, threads=threads, workers=None))
        self._launcher, self._pool = LocalLauncher(job, self._count, _ENTRY_POINT), ChildPool()
        self._note, self._count_batch, self._count_loss = note, count_batch, count_loss
        self._workers: dict[int, _Worker] = {}
        self._waiting: list[_Ticket] = []
        self._numbers, self._closed = itertools.count(), threading.Event()
        self._failed_starts = 0
        self.cards: dict[str, Card] = {}
        self.has_started = False

    @property
    def is_ready(self) -> bool:
        return self.has_started and any(worker.is_ready for worker in self._workers.values())

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._started = self._loop.create_future()
        for place in range(self._count):
            self._launch(place)
        threading.Thread(target=self._listen, daemon=True).start()
        self._look_for_frozen()
        await self._started
        self.has_started = True

    async def answer(self, call: Invocation, emit: Emit) -> Reply:
        ticket = _Ticket(next(self._numbers), call, emit, self._loop.create_future())
        self._waiting.append(ticket)
        self._assign()
        try:
            return await ticket.reply
        except asyncio.CancelledError:
            for child, worker in self._workers.items():
                if ticket.number in worker.tickets:
                    self._pool.send(child, [Message("cancel", ticket=ticket.number)])
            self._assign()
            raise

    async def close(self) -> None:
        self._closed.set()
        self._workers.clear()
        self._pool.close()

    def _launch(self, place: int) -> None:
        if self._closed.is_set():
            return
        try:
            child = self._pool.add(self._launcher.launch())
        except ShoalError as error:
            self._fail_to_start(place, error)
            return
        self._workers[child] = _Worker(place)
        job = replace(self._settings.job, device=self._launcher.device(place))
        self._pool.send(child, [Message("start", settings=plain(replace(self._settings, job=job)))])

    def _listen(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            while not self._closed.is_set():
                self._loop.call_soon_threadsafe(self._take, self._pool.events(1.0))

    def _take(self, events: list[tuple[int, Message]]) -> None:
        for child, message in events:
            if worker := self._workers.get(child):
                self._hear(child, worker, message)
        self._assign()

    def _look_for_frozen(self) -> None:
        for child in [each for each in self._workers if self._pool.links[each].is_frozen()]:
            self._lose(child, ShoalError("a worker stopped running", "try without --workers"))
        self._assign()
        self._loop.call_later(1.0, self._look_for_frozen)

    def _hear(self, child: int, worker: _Worker, message: Message) -> None:
        match message.kind:
            case "part":
                ticket, part = worker.tickets.get(message["ticket"]), bytes(message.bodies[0])
                if ticket and not ticket.reply.done():
                    ticket.call.sent.append(part)
                    ticket.emit(part)
            case "done":
                ticket = worker.tickets.pop(message["ticket"], None)
                if ticket and not ticket.reply.done():
                    _settle(ticket.reply, message)
            case "batch":
                self._count_batch(message["model"], message["rows"])
            case "note" if worker.is_ready or child == 1:  # All say the same as they load.
                self._note((Omission if message["is_omission"] else str)(message["text"]))
            case "ready":
                worker.is_ready, self.cards, self._failed_starts = True, message["cards"], 0
                is_all = sum(each.is_ready for each in self._workers.values()) == self._count
                if is_all and not self._started.done():
                    self._started.set_result(None)
            case "refused":
                self._lose(child, error_in(message))
            case "crashed":
                # Its last words may quote a request.
                cause = message["cause"]
                cause = cause.partition(" (")[0].partition(":")[0] if worker.is_ready else cause
                self._lose(child, ShoalError(f"a worker {cause}", "try without --workers"))

    def _lose(self, child: int, error: ShoalError) -> None:
        worker = self._workers.pop(child)
        self._pool.dismiss(child)
        self._count_loss()
        if not worker.is_ready:
            self._fail_to_start(worker.place, error)
            return
        self._note(Omission(f"{error.message}; starting another"))
        for ticket in worker.tickets.values():
            if ticket.is_suspect and not ticket.reply.done():
                ticket.reply.set_exception(Refused(422, "this request makes workers crash"))
            ticket.deaths += 1
        self._waiting[:0] = worker.tickets.values()
        self._launch(worker.place)

    def _fail_to_start(self, place: int, error: ShoalError) -> None:
        if not self._started.done():
            self._started.set_exception(error)
        elif self.has_started:
            self._failed_starts += 1
            self._note(Omission(f"cannot start a worker: {error.message}"))
            self._loop.call_later(_RESTART_SECONDS, self._launch, place)

    def _assign(self) -> None:
        def is_open(worker: _Worker) -> bool:
            # A suspect is alone, so it is the first.
            first = next(iter(worker.tickets.values()), None)
            return worker.is_ready and not (first and first.is_suspect)

        if not self._waiting:
            return
        free = {child: worker for child, worker in self._workers.items() if is_open(worker)}
        waiting, self._waiting = self._waiting, []
        for ticket in (each for each in waiting if not each.reply.done()):
            child = min(free, key=lambda child: len(free[child].tickets), default=None)
            if child is None:
                self._hold(ticket)
            # A suspect keeps others from its worker, both until that is idle and after.
            elif ticket.is_suspect and free.pop(child).tickets:
                self._waiting.append(ticket)
            else:
                self._workers[child].tickets[ticket.number] = ticket
                self._pool.send(child, [_call_message(ticket)])

    def _hold(self, ticket: _Ticket) -> None:
        if self.is_ready or self._failed_starts < _MOST_FAILED_STARTS:
            self._waiting.append(ticket)
        else:
            ticket.reply.set_exception(Refused(503, "no worker can start"))


def _call_message(ticket: _Ticket) -> Message:
    call = ticket.call
    head = {name: getattr(call, name) for name in ("endpoint", "model", "number")}
    head["headers"] = {name: call.headers[name] for name in _PASSED_HEADERS & call.headers.keys()}
    return Message("call", [call.body, *call.sent], ticket=ticket.number, call=head)


def _settle(reply: asyncio.Future[Reply], message: Message) -> None:
    if "refusal" in message.head:
        reply.set_exception(Refused(*message["refusal"]))
    else:
        reply.set_result(Reply(bytes(message.bodies[0]), **message["reply"]))
