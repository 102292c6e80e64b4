"""Runs the application on uvicorn: listens at once, loads meanwhile, and drains on a signal."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shoal.errors import InputError
from shoal.serve.http.application import AsgiApplication
from shoal.serve.http.conversation import PATIENCE_SECONDS

MOST_HEAD_BYTES = 64 << 10
# Longer than clients and load balancers keep a connection, so that they are the ones to close it.
_KEEP_ALIVE_SECONDS = 75
_DRAIN_SECONDS = 600
_MOST_HELD_BYTES = 16 << 10


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"cannot listen on {host}, port {port}: {error.strerror}".partition(" (while")[0],
            hint="give another --port or --host",
        ) from None


def serve(
    application: AsgiApplication, listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    """Returns once a signal has come and all that was accepted is answered."""
    config = uvicorn.Config(
        application,
        http=cast(type[asyncio.Protocol], partial(_Protocol, _Outbox())),
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        # Its lines would tell of clients' faults, and quote their requests.
        log_level="critical",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )

    async def run() -> None:
        server = _Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        loading = asyncio.create_task(application.backend.start())
        try:
            await asyncio.wait([serving, loading], return_when=asyncio.FIRST_COMPLETED)
            if loading.done():
                server.should_exit |= loading.exception() is not None
                if not server.should_exit:
                    gc.freeze()  # The models' objects need never be traced again.
                    on_ready()
                await serving
                await loading
        finally:
            loading.cancel()
            await application.backend.close()

    uvloop.run(run())


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """A server that was asked to stop has done its job, so the signal is not raised again."""
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, self.handle_exit) for number in heeded}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class _Outbox:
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

    def __init__(self, transport: asyncio.Transport, outbox: _Outbox) -> None:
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


class _Protocol(HttpToolsProtocol):
    """uvicorn would wait for a request's headers for ever, and keep any amount of them."""

    _head_bytes: int | None = 0
    _deadline: asyncio.TimerHandle | None = None

    def __init__(self, outbox: _Outbox, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._outbox = outbox

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _Corked(transport, self._outbox)))
        self._deadline = self.loop.call_later(PATIENCE_SECONDS, transport.abort)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            self._deadline = self._deadline or self.loop.call_later(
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
        super().connection_lost(exc)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._head_bytes = self._deadline = None
