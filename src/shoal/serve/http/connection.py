"""uvicorn's protocol for one connection, with limits on headers and less cost for a request."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Self, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shoal.serve.http.conversation import PATIENCE_SECONDS

MOST_HEAD_BYTES = 64 << 10
_MOST_HELD_BYTES = 16 << 10


class Outbox:
    """Has all connections send at once, as the loop's turn ends.

    A reply's head and body then take one system call, and a client is woken once for many replies.
    """

    def __init__(self) -> None:
        self._flushes: list[Callable[[], None]] = []

    def add(self, flush: Callable[[], None]) -> None:
        if not self._flushes:
            asyncio.get_running_loop().call_soon(self._send)
        self._flushes.append(flush)

    def _send(self) -> None:
        flushes, self._flushes = self._flushes, []
        for flush in flushes:
            flush()


class _Corked:
    """A transport that holds what is written until its outbox is sent."""

    def __init__(self, transport: asyncio.Transport, outbox: Outbox) -> None:
        self._transport, self._outbox, self._held = transport, outbox, b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._held:
            self._outbox.add(self._flush)
        self._held += data
        # Only the transport can make a writer wait for a slow client.
        if len(self._held) > _MOST_HELD_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self.is_closing():
            self._transport.write(held)


class _LazyLoop:
    """uvicorn sets and cancels a timer for every request, to close a connection that stays idle.

    On this stand-in for its loop that only moves a deadline, which one timer looks at now and then.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.create_task, self._loop = loop.create_task, loop
        self._callback: Callable[[], None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Self:
        self._deadline, self._callback = time.monotonic() + seconds, callback
        self._timer = self._timer or self._loop.call_later(seconds, self._look)
        return self

    def cancel(self) -> None:
        self._callback = None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _look(self) -> None:
        self._timer, seconds = None, self._deadline - time.monotonic()
        if self._callback and seconds > 0:
            self.call_later(seconds, self._callback)
        elif self._callback:
            self._callback()


class Connection(HttpToolsProtocol):
    """uvicorn would wait for a request's headers for ever, and keep any amount of them."""

    _head_bytes: int | None = 0
    _deadline: asyncio.TimerHandle | None = None

    def __init__(self, outbox: Outbox, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._outbox, self._call_later = outbox, self.loop.call_later
        self._lazy = _LazyLoop(self.loop)
        self.loop = cast(asyncio.AbstractEventLoop, self._lazy)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _Corked(transport, self._outbox)))
        self._deadline = self._call_later(PATIENCE_SECONDS, transport.abort)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            self._deadline = self._deadline or self._call_later(
                PATIENCE_SECONDS, self.transport.abort
            )
            if self._head_bytes > MOST_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's headers are too large.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._stop_waiting()
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        self._lazy.close()
        super().connection_lost(exc)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._head_bytes = self._deadline = None
