"""Runs the application on uvicorn: listens at once, loads meanwhile, and drains on a signal."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial
from typing import cast

import uvicorn
import uvloop

from shoal.errors import InputError
from shoal.serve.http.application import AsgiApplication
from shoal.serve.http.connection import Connection, Outbox

# Longer than clients and load balancers keep a connection, so that they are the ones to close it.
_KEEP_ALIVE_SECONDS = 75
_DRAIN_SECONDS = 600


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
        http=cast(type[asyncio.Protocol], partial(Connection, Outbox())),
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
