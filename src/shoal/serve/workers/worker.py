"""A `Service` at the far end of a link."""

import asyncio
import gc
import logging

import msgspec
import uvloop

from shoal.base.notes import Omission
from shoal.cluster.endpoint import Send
from shoal.cluster.messages import Message, error_message
from shoal.errors import ShoalError
from shoal.job.workers.messages import restored
from shoal.serve.exchange import Invocation, Refused
from shoal.serve.garbage_collector import GarbageCollector
from shoal.serve.service import Service


class ServingWorker(logging.Handler):
    def __init__(self, send: Send, host: str) -> None:
        super().__init__(logging.WARNING)
        self._send, self._loop = send, uvloop.new_event_loop()
        self._inbox, self._garbage = asyncio.Queue[Message](), GarbageCollector()
        self._running: dict[int, asyncio.Task[None]] = {}

    def receive(self, message: Message) -> None:
        self._loop.call_soon_threadsafe(self._inbox.put_nowait, message)

    def serve(self) -> None:
        logging.getLogger("shoal").addHandler(self)
        try:
            self._loop.run_until_complete(self._serve())
        except ShoalError as error:
            self._send(error_message("refused", error))

    def emit(self, record: logging.LogRecord) -> None:
        self._note(Omission(record.getMessage()))

    async def _serve(self) -> None:
        start = await self._inbox.get()
        service = Service(restored(start["settings"]), self._note, self._count_batch)
        await service.start()
        gc.freeze()
        self._send(Message("ready", cards=service.cards))
        while True:
            message = await self._inbox.get()
            ticket = message["ticket"]
            if message.kind == "call":
                self._garbage.add(len(message.bodies[0]))
                self._running[ticket] = asyncio.create_task(self._answer(service, message))
            elif task := self._running.pop(ticket, None):
                task.cancel()
                self._send(Message("done", ticket=ticket))

    async def _answer(self, service: Service, message: Message) -> None:
        ticket, (body, *sent) = message["ticket"], map(bytes, message.bodies)
        call = Invocation(body=body, sent=sent, **message["call"])
        try:
            reply = await service.answer(
                call, lambda x: self._send(Message("part", [x], ticket=ticket))
            )
            head = msgspec.structs.asdict(reply)
            self._send(Message("done", [head.pop("body")], ticket=ticket, reply=head))
        except Refused as refusal:
            self._send(Message("done", ticket=ticket, refusal=refusal.args))
        del self._running[ticket]

    def _note(self, text: str) -> None:
        self._send(Message("note", text=text, is_omission=isinstance(text, Omission)))

    def _count_batch(self, model: str, rows: int) -> None:
        self._send(Message("batch", model=model, rows=rows))
