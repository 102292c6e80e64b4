"""A thread that does the membership machine's I/O, whatever the caller's thread is doing."""

import asyncio
import math
import secrets
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from shoal.errors import ShoalError
from shoal.group import messages
from shoal.group.connector import Connector
from shoal.group.epoch import Epoch
from shoal.group.errors import Evicted
from shoal.group.membership import BEATS_PER_TIMEOUT, Membership
from shoal.group.transport import frames, handshake, sockets
from shoal.group.transport.frames import LENGTH, Garbled, Kind
from shoal.group.transport.handshake import Identity
from shoal.group.transport.heartbeat import Heartbeat

DEFAULT_TIMEOUT = 10.0
_LONGEST_BEAT = 0.25


class Agent:
    """Other threads may read the public fields, and wait on `changed` for them to change."""

    def __init__(self, secret: bytes, timeout: float | None, *, share: bool, founder: bool) -> None:
        self.id = secrets.token_hex(6)
        self.changed = threading.Condition()
        self.first: Epoch | None = None  # until the caller takes it
        self.applicants: list[str] = []
        self.ending: ShoalError | None = None
        self.lease = 0.0  # Until then, no peer can have severed this member for its silence.
        self._inherits_timeout = timeout is None and not founder
        self._timeout = timeout or DEFAULT_TIMEOUT
        self._machine = Membership(self.id, self._timeout, founder=founder)
        self._connector = Connector(Identity(self.id, self._timeout), secret, share, self._attach)
        self._epoch: Epoch | None = None
        # Two newcomers dial each other. Each writes to its first link, and reads from both.
        self._links: dict[str, list[socket.socket]] = {}
        self._beating: dict[str, socket.socket] = {}
        self._last_signs: dict[str, tuple[float, float]] = {}  # while one of two links is left
        self._neighbours = {self.id}
        self._dials: list[asyncio.Task[None]] = []
        self._heartbeat = Heartbeat(frames.pack(Kind.TopologyChanges, self.id, "", 0), self._beat)
        self._loop = asyncio.new_event_loop()
        self._done = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="shoal-group", daemon=True)
        self._thread.start()

    @property
    def address(self) -> str:
        return self._connector.address

    @property
    def _beat(self) -> float:
        return min(self._timeout / BEATS_PER_TIMEOUT, _LONGEST_BEAT)

    def neighbours(self, epoch: Epoch) -> int:
        return sum(member in self._neighbours for member in epoch.view.members)

    # Called from other threads

    def found(self, host: str, port: int) -> None:
        async def listen() -> None:
            self._connector.listen(host, port)

        self._post(self._start, listen)

    def join(self, address: str, host: str | None, port: int) -> None:
        self._post(self._start, lambda: self._join(address, host, port))

    def stuck(self, epoch: Epoch, suspect: str | None) -> None:
        self._post(self._machine.stuck, epoch.view.number, epoch.wiring.operation, suspect)

    def admit(self, epoch: Epoch, newcomers: list[str]) -> None:
        self._post(self._machine.admit, epoch.view.number, epoch.wiring.operation, newcomers)

    def ask(self, epoch: Epoch, question: tuple[int, int]) -> None:
        body = frames.body(*question)
        self._post(self._send, epoch.view.members[0], Kind.TopologyChanges, epoch.view.number, body)

    def close(self) -> None:
        hint = "create or join another; an interrupted call closes a group, as `close` does"
        self._post(self._end, ShoalError("the group is closed", hint))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def disown(self) -> None:
        self.changed = threading.Condition()
        self.ending = ShoalError("a forked process cannot use its parent's group", "call `join`")

    def _post(self, event: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # The loop has ended, and `ending` says why.
            if not self.ending:
                self._loop.call_soon_threadsafe(self._handle, event, *arguments)

    # The thread

    def _run(self) -> None:
        self._loop.set_exception_handler(self._crash)
        try:
            self._loop.run_until_complete(self._done.wait())
            self._loop.run_until_complete(self._connector.close())
        finally:
            self._heartbeat.close()
            self._loop.close()
            for links in self._links.values():
                for link in links:
                    link.close()

    def _crash(self, _: object, context: dict[str, Any]) -> None:
        """A member that stops is survivable; one that beats but no longer answers is not."""
        error = ShoalError(f"this member failed: {context.get('exception') or context['message']}")
        error.__cause__ = context.get("exception")
        self._end(error)

    def _end(self, error: ShoalError) -> None:
        with self.changed:
            self.ending = self.ending or error
            if self._epoch:
                self._epoch.halt()
            self.changed.notify_all()
        self._done.set()

    def _start(self, opening: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def start() -> None:
            try:
                await opening()
            except ShoalError as error:
                self._end(error)
                return
            last = time.monotonic()
            while True:
                now = time.monotonic()
                # After a stall, what the peers sent meanwhile must be read before judging them.
                elapsed = min(now - last, 2 * self._beat)
                self.lease = last + self._timeout / 2
                self._connector.tick(elapsed)
                self._handle(self._machine.tick, elapsed)
                last = now
                await asyncio.sleep(self._beat / 2 if now < self.lease - self._beat else 0.001)

        self._connector.spawn(start())

    async def _join(self, address: str, host: str | None, port: int) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                link = await handshake.connect(address, self._timeout)
                try:
                    self._connector.listen(host or link.getsockname()[0], port)
                except ShoalError:
                    link.close()
                    raise
                await self._connector.introduce(link, address)
        except handshake.WrongSecret:
            raise ShoalError(
                f"the member at {address} does not share this secret, or has just gone away",
                hint="pass the `secret` that the group was created with",
            ) from None
        except (OSError, UnicodeError) as error:
            raise ShoalError(
                f"no member answers at {address}: {str(error) or 'it is silent or foreign'}",
                hint="pass a living member's `g.address`; across machines, create with `host=`",
            ) from None

    def _handle(self, event: Callable[..., None], *arguments: object) -> None:
        if self.ending:
            return
        event(*arguments)
        if not self.address:  # Nothing may be seen of a member that could not listen.
            return
        while not self.ending and (effects := self._machine.effects()):
            for effect in effects:
                self._carry_out(effect)
        with self.changed:
            self.applicants = self._machine.applicants
            self.changed.notify_all()

    def _carry_out(self, effect: messages.Effect) -> None:
        match effect:
            case messages.Send(peers, message):
                current = self._epoch.view.number if self._epoch else 0
                kind, view, bodies = frames.encode(message, current, self._connector.addresses)
                for peer in peers:
                    self._send(peer, kind, view, *bodies)
            case messages.Dial(peer):
                self._connector.spawn(self._dial_control(peer))
            case messages.Mute(peer):
                self._mute(peer)
            case messages.HangUp(peer):
                for link in list(self._links.get(peer, ())):
                    self._detach(peer, link)
            case messages.Halt() if self._epoch:
                alone = self._epoch.size == 2 and self._machine.dead & {*self._epoch.view.members}
                self._machine.halted(self._epoch.halt(drain=self._timeout if alone else 0.0))
            case messages.Install(view):
                self._install(view)
            case messages.Quit(reason):
                hint = "join the group again as a new member"
                self._end(Evicted(f"member {self.id} is out of the group: {reason}", hint))

    def _install(self, view: messages.View) -> None:
        previous, epoch = self._epoch, Epoch(view, self.id, self.changed)
        with self.changed:
            self._epoch, self.applicants = epoch, self._machine.applicants
            if previous:
                previous.silent = self._machine.severed.intersection(previous.view.members)
                previous.successor = epoch
                previous.halt()
            else:
                self.first = epoch
        self._connector.enter(epoch)
        for dial in self._dials:
            dial.cancel()
        seniors = view.members[: epoch.rank]
        self._dials = [self._connector.spawn(self._dial_data(epoch, peer)) for peer in seniors]

    # Links

    async def _dial_control(self, peer: str) -> None:
        if not await self._connector.dial_control(peer) and peer not in self._links:
            self._handle(self._machine.closed, peer)

    async def _dial_data(self, epoch: Epoch, peer: str) -> None:
        while peer not in self._links and not epoch.halted:
            await asyncio.sleep(0.002)
        if not epoch.halted and not await self._connector.dial_data(epoch, peer):
            self._handle(self._machine.sever, peer)

    def _attach(self, peer: Identity, link: socket.socket) -> None:
        # A timeout means little unless all beat fast enough for it, so the shortest prevails.
        if self._inherits_timeout or peer.timeout < self._timeout:
            self._adopt(peer.timeout)
        if link.getsockname()[0] == link.getpeername()[0]:
            self._neighbours.add(peer.id)
        self._links.setdefault(peer.id, []).append(link)
        self._loop.add_reader(link.fileno(), self._handle, self._read, peer.id, link, bytearray())
        if len(self._links[peer.id]) == 1:
            if peer.id not in self._machine.severed:
                self._beating[peer.id] = link
                self._heartbeat.enrol(self._beating.values())
                self._send(peer.id, Kind.TopologyChanges, 0)
            self._handle(self._machine.linked, peer.id)

    def _adopt(self, timeout: float) -> None:
        self._inherits_timeout = False
        self._timeout = self._machine.timeout = timeout
        me = self._connector.me
        self._connector.me = Identity(me.id, timeout, me.host, me.port)
        self._heartbeat.set_interval(self._beat)

    def _mute(self, peer: str) -> None:
        if self._beating.pop(peer, None):
            self._heartbeat.enrol(self._beating.values())

    def _detach(self, peer: str, link: socket.socket) -> None:
        self._mute(peer)
        self._loop.remove_reader(link.fileno())
        self._links[peer].remove(link)
        # The silence that counts lies between the last word on any link and the first break,
        # however much later this thread gets to see either.
        heard, broken = self._last_signs.pop(peer, (-math.inf, math.inf))
        heard = max(heard, time.monotonic() - sockets.silence(link))
        broken = min(broken, self._heartbeat.forget(link))
        if self._links[peer]:
            self._last_signs[peer] = heard, broken
        else:
            del self._links[peer]
            self._machine.closed(peer, broken - heard)
        link.close()

    def _send(self, peer: str, kind: Kind, view: int, *bodies: bytes) -> None:
        """One call a frame, so that heartbeats cannot land inside it."""
        if peer in self._links:
            frame = frames.pack(kind, self.id, peer, view, *bodies)
            try:
                whole = self._links[peer][0].send(frame) == len(frame)
            except BlockingIOError:
                whole = False
            except OSError:
                return  # Reading will find the link closed.
            if not whole:  # It has left a whole buffer of small messages unread.
                self._machine.sever(peer)

    def _read(self, peer: str, link: socket.socket, unread: bytearray) -> None:
        try:
            data = link.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._detach(peer, link)
            return
        unread += data
        try:
            while len(unread) >= LENGTH.size:
                end = LENGTH.size + LENGTH.unpack_from(unread)[0]
                if end > frames.CONTROL_BYTES:
                    raise Garbled
                if end > len(unread):
                    break
                self._dispatch(peer, frames.parse(bytes(unread[LENGTH.size : end])))
                del unread[:end]
                self._handle(self._machine.heard, peer)
        except Garbled:
            unread.clear()
            self._machine.sever(peer)

    def _dispatch(self, peer: str, frame: Any) -> None:
        if frame.type != Kind.TopologyChanges:
            self._machine.receive(peer, frames.decode(frame, self._connector.addresses))
            return
        epoch = self._epoch
        match frames.fields(frame):
            case [int(operation), int(count)] if epoch and epoch.view.number == frame.version:
                answer = epoch.rule((operation, count), bool(self.applicants))
                self._send(peer, Kind.TopologyChanges, frame.version, frames.body(answer))
            case [bool(answer)] if epoch and epoch.view.number == frame.version:
                epoch.answer = answer
