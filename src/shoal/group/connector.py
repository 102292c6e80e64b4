"""Makes and accepts a member's connections, and keeps strangers out."""

import asyncio
import os
import socket
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from shoal.group.epoch import Epoch
from shoal.group.transport import handshake, sockets
from shoal.group.transport.handshake import CONTROL, Identity
from shoal.group.transport.links import Link, SharedLink, TcpLink, new_segment

_MOST_STRANGERS = 128
_STRANGER_SECONDS = 10.0
_ATTEMPTS = 5


class Connector:
    """It lives in the agent's event loop."""

    def __init__(
        self,
        me: Identity,
        secret: bytes,
        share: bool,
        on_control: Callable[[Identity, socket.socket], None],
    ) -> None:
        self.me, self.address = me, ""
        self.addresses: dict[str, str] = {}  # as they are reached from here
        self._secret, self._share, self._on_control = secret, share, on_control
        self._listeners: list[socket.socket] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._strangers: dict[asyncio.Task[Any], float] = {}
        self._epoch: Epoch | None = None
        self._moved_on = asyncio.Event()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def listen(self, host: str, port: int) -> None:
        self._listeners.append(sockets.listen(host, port))
        host, port = self._listeners[0].getsockname()[:2]
        self.me = replace(self.me, host="" if sockets.is_wildcard(host) else host, port=port)
        self.address = sockets.spell(self.me.host or socket.gethostname(), port)
        if self._share:
            self._listeners.append(sockets.listen_locally(self.me.id))
        for listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)

    def enter(self, epoch: Epoch) -> None:
        self._epoch = epoch
        self._moved_on.set()
        self._moved_on = asyncio.Event()

    def tick(self, elapsed: float) -> None:
        for task in self._strangers:
            self._strangers[task] += elapsed
            if self._strangers[task] > _STRANGER_SECONDS:
                task.cancel()

    async def close(self) -> None:
        for listener in self._listeners:
            asyncio.get_running_loop().remove_reader(listener.fileno())
            listener.close()
        await asyncio.sleep(0)  # A task cancelled before its first step would not clean up.
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            self.spawn(self._answer(listener.accept()[0]))

    async def _answer(self, link: socket.socket) -> None:
        with suppress(OSError), ExitStack() as cleanup:
            cleanup.enter_context(link)
            child, view = await self._vet(sockets.own(link))
            if view == CONTROL:
                where = sockets.spell(child.host or link.getpeername()[0], child.port)
                self.addresses.setdefault(child.id, where)
            segments = await handshake.confirmation(link)
            for segment in segments:
                cleanup.callback(os.close, segment)
            if view == CONTROL:
                cleanup.pop_all()
                self._on_control(child, link)
                return
            while self._epoch is None or self._epoch.view.number < view:
                await self._moved_on.wait()
            epoch = self._epoch
            if epoch.view.number == view and child.id in epoch.view.members:
                if link.family != socket.AF_UNIX:
                    cleanup.pop_all()
                    epoch.add(TcpLink(epoch.wiring, child.id, link))
                elif segments:
                    epoch.add(SharedLink(epoch.wiring, child.id, segments[0]))

    async def _vet(self, link: socket.socket) -> tuple[Identity, int]:
        """Until it has proved the secret, a connection has a short life and a place in a queue."""
        task = asyncio.current_task()
        assert task
        if len(self._strangers) >= _MOST_STRANGERS:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.cancel()
        self._strangers[task] = 0.0
        try:
            return await handshake.as_parent(link, self._secret, self.me)
        finally:
            self._strangers.pop(task, None)

    async def introduce(self, link: socket.socket, address: str, peer: str | None = None) -> None:
        """Make a new connection a control link."""
        with ExitStack() as cleanup:
            cleanup.enter_context(link)
            parent = await handshake.as_child(link, self._secret, self.me, CONTROL, peer)
            cleanup.pop_all()
        self.addresses[parent.id] = address
        self._on_control(parent, link)

    async def dial_control(self, peer: str) -> bool:
        async def attempt() -> None:
            address = self.addresses[peer]
            await self.introduce(await handshake.connect(address, self.me.timeout), address, peer)

        return peer in self.addresses and await _persist(attempt)

    async def dial_data(self, epoch: Epoch, peer: str) -> bool:
        async def attempt() -> None:
            epoch.add(await self._dial_shared(epoch, peer) or await self._dial_tcp(epoch, peer))

        return await _persist(attempt)

    async def _dial_shared(self, epoch: Epoch, peer: str) -> Link | None:
        """Whoever answers at the peer's local name, and knows the secret, is on this machine."""
        if not self._share:
            return None
        with suppress(OSError), ExitStack() as cleanup:
            link = cleanup.enter_context(sockets.own(socket.socket(socket.AF_UNIX)))
            link.connect(sockets.local_name(peer))
            segment = new_segment(epoch.wiring.piece)
            cleanup.callback(os.close, segment)
            shared = SharedLink(epoch.wiring, peer, segment)
            await handshake.as_child(
                link, self._secret, self.me, epoch.view.number, peer, [segment]
            )
            return shared
        return None

    async def _dial_tcp(self, epoch: Epoch, peer: str) -> Link:
        with ExitStack() as cleanup:
            link = await handshake.connect(self.addresses[peer], self.me.timeout)
            cleanup.enter_context(link)
            await handshake.as_child(link, self._secret, self.me, epoch.view.number, peer)
            cleanup.pop_all()
        return TcpLink(epoch.wiring, peer, link)


async def _persist(attempt: Callable[[], Coroutine[Any, Any, None]]) -> bool:
    """A crowd can push a member's handshake out of the queue, so one failure proves little."""
    for number in range(_ATTEMPTS):
        await asyncio.sleep(0.01 * number**2)
        with suppress(OSError):
            await attempt()
            return True
    return False
