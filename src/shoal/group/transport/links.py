"""Data links: frames of at most one piece, between two members, for the length of one view.

`send` returns once the frame is on its way, and blocks only while earlier ones are in the way. What
`receive` returns is valid until the next `receive` on that link.
"""

import mmap
import os
import select
import socket
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.base.memory import address_of, allocate
from shoal.base.recent import Recent
from shoal.group.errors import Interrupted, OtherCall
from shoal.group.transport import frames, native
from shoal.group.transport.frames import HEADER_BYTES, LENGTH, TAIL, Label

Array = NDArray[Any]

PIECE_BYTES = 1 << 20
_SHARED_BYTES = 32 << 20  # for all of a member's links together
# Polling covers the usual lag between members, and only pays where each has a core.
_SPINS, _SPIN_SECONDS, _YIELDS = 4000, 200e-6, 20
_NAP_SECONDS = 0.02


def piece_bytes(members: int) -> int:
    fair = _SHARED_BYTES // (2 * native.SLOTS * max(1, members - 1))
    return min(PIECE_BYTES, max(4096, 1 << fair.bit_length() - 1))


@dataclass(slots=True)
class Wiring:
    """What a member's links in one view have in common."""

    me: str
    view: int
    piece: int
    operation: int = 0
    crowded: bool = False  # more members than cores on this machine
    abandon_at: float = float("inf")  # when waits give up
    backlog: set["TcpLink"] = field(default_factory=set)

    def flush(self, link: "TcpLink | None" = None) -> None:
        """Wait until this link, or every link, has handed its frame to the kernel."""
        while link in self.backlog if link else self.backlog:
            self.wait(None, _NAP_SECONDS)

    def wait(self, readable: socket.socket | None, seconds: float) -> None:
        """Every wait keeps unfinished sends moving, or two senders could block each other."""
        if time.monotonic() > self.abandon_at:
            raise Interrupted
        events = {link.socket: select.POLLOUT for link in self.backlog}
        if readable:
            events[readable] = events.get(readable, 0) | select.POLLIN
        if events:
            poll = select.poll()
            for item in events.items():
                poll.register(*item)
            poll.poll(seconds * 1000)
        for link in list(self.backlog):
            link.push()


class Link(ABC):
    def __init__(self, wiring: Wiring, peer: str) -> None:
        self.peer, self._wiring = peer, wiring
        self._heads: Recent[tuple[bytes, bytes]] = Recent()

    def _learn(self, label: Label) -> tuple[bytes, bytes]:
        """How frames with this label start: those sent, and those received."""
        me, view = self._wiring.me, self._wiring.view
        outward = frames.data_head(label, me, self.peer, view)
        return self._heads.put(label, (outward, frames.data_head(label, self.peer, me, view)))

    def _unexpected(self, message: bytes) -> Interrupted:
        current = frames.is_for(message, self._wiring.view, self._wiring.operation)
        return OtherCall(self.peer) if current else Interrupted(self.peer)

    @abstractmethod
    def send(self, label: Label, data: Array) -> None:
        """`data` is contiguous, and stays as it is until the peer has it or the operation ends."""

    @abstractmethod
    def receive(self, label: Label, dtype: np.dtype[Any]) -> Array: ...

    @abstractmethod
    def receive_into(self, label: Label, target: Array) -> None: ...

    @abstractmethod
    def wake(self) -> None:
        """Make a wait in another thread look at `abandon_at`."""

    @abstractmethod
    def close(self) -> None: ...


class TcpLink(Link):
    def __init__(self, wiring: Wiring, peer: str, link: socket.socket) -> None:
        super().__init__(wiring, peer)
        self.socket = link
        self._unsent: list[memoryview] = []
        self._header = memoryview(bytearray(HEADER_BYTES))
        self._scratch = allocate(wiring.piece)

    def send(self, label: Label, data: Array) -> None:
        wiring = self._wiring
        if self._unsent:
            wiring.flush(self)
        head = (self._heads.get(label) or self._learn(label))[0]
        header = head + TAIL.pack(wiring.operation, data.nbytes)
        self._unsent = [memoryview(header), data.ravel().view(np.uint8).data]
        self.push()

    def push(self) -> None:
        unsent = self._unsent
        try:
            sent = self.socket.sendmsg(unsent)
        except BlockingIOError:
            sent = 0
        except OSError as error:
            raise Interrupted(self.peer) from error
        while unsent and sent >= len(unsent[0]):
            sent -= len(unsent.pop(0))
        if unsent:
            unsent[0] = unsent[0][sent:]
            self._wiring.backlog.add(self)
        else:
            self._wiring.backlog.discard(self)

    def receive(self, label: Label, dtype: np.dtype[Any]) -> Array:
        data = self._scratch[: self._read_header(label)]
        self._read(data.data)
        return data.view(dtype)

    def receive_into(self, label: Label, target: Array) -> None:
        if self._read_header(label) != target.nbytes:
            raise Interrupted(self.peer)
        self._read(target.view(np.uint8).data)

    def _read_header(self, label: Label) -> int:
        """Returns how many bytes follow. An unexpected frame is read to its end."""
        header = self._header
        self._read(header[: LENGTH.size])
        end = LENGTH.size + LENGTH.unpack_from(header)[0]
        if not LENGTH.size + TAIL.size < end <= HEADER_BYTES:
            raise Interrupted(self.peer)
        self._read(header[LENGTH.size : end])
        operation, size = TAIL.unpack_from(header, end - TAIL.size)
        if size > self._wiring.piece:
            raise Interrupted(self.peer)
        head = (self._heads.get(label) or self._learn(label))[1]
        if operation != self._wiring.operation or head != bytes(header[: end - TAIL.size]):
            self._read(self._scratch[:size].data)
            raise self._unexpected(bytes(header[LENGTH.size : end]))
        return int(size)

    def _read(self, target: memoryview) -> None:
        wiring, idle_since = self._wiring, 0.0
        while target:
            try:
                count = self.socket.recv_into(target)
            except BlockingIOError:
                idle_since = idle_since or time.monotonic()
                if wiring.backlog or time.monotonic() - idle_since > _SPIN_SECONDS:
                    wiring.wait(self.socket, _NAP_SECONDS)
                else:
                    os.sched_yield()  # The peer may be waiting for this core.
                continue
            except OSError as error:
                raise Interrupted(self.peer) from error
            if not count:
                raise Interrupted(self.peer)
            target = target[count:]

    def wake(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._unsent = []
        self.socket.close()


def _ring_bytes(piece: int) -> int:
    return native.RING_WORDS * 8 + native.SLOTS * (HEADER_BYTES + piece)


def new_segment(piece: int) -> int:
    """Memory with no name, which the kernel frees when its last user ends in any way."""
    descriptor = os.memfd_create("shoal-group")
    os.ftruncate(descriptor, 2 * _ring_bytes(piece))
    return descriptor


class SharedLink(Link):
    def __init__(self, wiring: Wiring, peer: str, segment: int) -> None:
        super().__init__(wiring, peer)
        memory = np.frombuffer(mmap.mmap(segment, 2 * _ring_bytes(wiring.piece)), np.uint8)
        mine, theirs = memory.reshape(2, -1)[:: 1 if wiring.me < peer else -1]
        self._slots = theirs[native.RING_WORDS * 8 :].reshape(native.SLOTS, -1)
        self._end = np.zeros(native.END_WORDS, np.int64)
        self._end[[native.MINE, native.THEIRS]] = address_of(mine), address_of(theirs)
        self._end[native.SLOT_BYTES] = HEADER_BYTES + wiring.piece
        self._end[native.YIELDS] = _YIELDS
        self._views: Recent[Array] = Recent()
        self._post, self._take = native.load()["post"], native.load()["take"]
        self.choose_wait()

    def choose_wait(self) -> None:
        """With a send unfinished elsewhere, naps must be short."""
        wiring = self._wiring
        self._end[native.SPINS] = 0 if wiring.crowded else _SPINS
        self._end[native.NAP] = 1e9 * (_SPIN_SECONDS if wiring.backlog else _NAP_SECONDS)

    def _retry(self, function: Any, arguments: tuple[object, ...]) -> int:
        while True:
            for link in list(self._wiring.backlog):
                link.push()
            self.choose_wait()
            abandon = time.monotonic() > self._wiring.abandon_at
            if (result := function(arguments)) != native.NOT_YET:
                return int(result)
            if abandon:
                raise Interrupted

    def send(self, label: Label, data: Array) -> None:
        head = (self._heads.get(label) or self._learn(label))[0]
        arguments = (self._end, head, self._wiring.operation, data, data.nbytes)
        if self._wiring.backlog or self._post(arguments):
            self._retry(self._post, arguments)

    def receive(self, label: Label, dtype: np.dtype[Any]) -> Array:
        head = (self._heads.get(label) or self._learn(label))[1]
        arguments = (self._end, head, self._wiring.operation)
        if self._wiring.backlog or (found := self._take(arguments)) == native.NOT_YET:
            found = self._retry(self._take, arguments)
        view = self._views.get((found, dtype))
        return self._view(found, dtype) if view is None else view

    def _view(self, found: int, dtype: np.dtype[Any]) -> Array:
        if found == native.UNEXPECTED:
            header = bytes(self._slots[(self._end[native.TAKEN] - 1) % native.SLOTS, :HEADER_BYTES])
            raise self._unexpected(header[LENGTH.size :][: LENGTH.unpack_from(header)[0]])
        size, slot = divmod(found, native.SLOTS)
        return self._views.put((found, dtype), self._slots[slot, HEADER_BYTES:][:size].view(dtype))

    def receive_into(self, label: Label, target: Array) -> None:
        target[:] = self.receive(label, target.dtype)

    def wake(self) -> None:
        native.load()["alarm"]((self._end,))

    def close(self) -> None:
        """The mapping goes with the last reference, so no thread can be left inside it."""
        self._views.clear()
