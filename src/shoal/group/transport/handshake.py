"""Opens a link. The end that listens is the parent, and the end that dials is the child.

    parent: ChildAdd      a nonce
    child:  ParentAdd     a nonce, who it is and what the link is for; proof
    parent: ParentAdded   its timeout; proof
    child:  ChildAdded    it accepts the proof; shared memory, on a local link

A proof is an HMAC, keyed by the secret, of all that was said so far. The child proves itself first,
so a stranger that dials gets nothing to try guesses against.
"""

import asyncio
import hmac
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shoal.group.transport import frames, sockets
from shoal.group.transport.frames import Garbled, Kind

_PROTOCOL = "shoal group 1"
CONTROL = 0  # in place of a view's number: the link is for membership, and outlasts views


class WrongSecret(ConnectionError):
    """The other end is a member, but one of the two has the wrong secret."""


@dataclass(frozen=True)
class Identity:
    id: str
    timeout: float
    host: str = ""  # empty if any of its addresses will do
    port: int = 0


async def connect(address: str, timeout: float) -> socket.socket:
    loop = asyncio.get_running_loop()
    host, port = sockets.split(address)
    try:
        places = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
        )
    except socket.gaierror:
        places = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    *others, last = places
    for family, *_, where in others:
        try:
            return await open_link(family, where, timeout)
        except OSError:
            continue
    return await open_link(last[0], last[4], timeout)


async def open_link(family: int, where: Any, timeout: float) -> socket.socket:
    link = sockets.own(socket.socket(family))
    try:
        async with asyncio.timeout(timeout):
            await asyncio.get_running_loop().sock_connect(link, where)
    except BaseException:
        link.close()
        raise
    return link


async def as_parent(link: socket.socket, secret: bytes, me: Identity) -> tuple[Identity, int]:
    """Returns the child and the link's view. `confirmation` must follow."""
    nonce = frames.body(_PROTOCOL, secrets.token_hex(16), me.id)
    _send(link, frames.pack(Kind.ChildAdd, me.id, "", 0, nonce))
    frame, _ = await _receive(link, Kind.ParentAdd)
    claim = _proven(frame, secret, b"child", nonce)
    match frames.fields(frame):
        case [str(), str(child), float(timeout), str(host), int(port), int(view)]:
            reply = frames.body(me.timeout)
            proof = _prove(secret, b"parent", nonce, claim, reply)
            _send(link, frames.pack(Kind.ParentAdded, me.id, child, view, reply, proof))
            return Identity(child, timeout, host, port), view
    raise Garbled


async def confirmation(link: socket.socket) -> list[int]:
    """The descriptors that came with the child's last word."""
    return (await _receive(link, Kind.ChildAdded, descriptors=link.family == socket.AF_UNIX))[1]


async def as_child(
    link: socket.socket,
    secret: bytes,
    me: Identity,
    view: int,
    expected: str | None = None,
    descriptors: Sequence[int] = (),
) -> Identity:
    frame, _ = await _receive(link, Kind.ChildAdd)
    parent = frame.srcid
    if frames.fields(frame)[::2] != [_PROTOCOL, expected or parent]:
        raise Garbled
    nonce = frame.msgs[0].data
    claim = frames.body(secrets.token_hex(16), me.id, me.timeout, me.host, me.port, view)
    proof = _prove(secret, b"child", nonce, claim)
    _send(link, frames.pack(Kind.ParentAdd, me.id, parent, view, claim, proof))
    try:
        frame, _ = await _receive(link, Kind.ParentAdded)
    except ConnectionError as error:
        raise WrongSecret from error
    _proven(frame, secret, b"parent", nonce, claim)
    _send(link, frames.pack(Kind.ChildAdded, me.id, parent, view), descriptors)
    return Identity(parent, frames.fields(frame)[0])


def _prove(secret: bytes, *said: bytes) -> bytes:
    return hmac.digest(secret, b"".join(frames.LENGTH.pack(len(x)) + x for x in said), "sha256")


def _proven(frame: Any, secret: bytes, *said: bytes) -> bytes:
    if len(frame.msgs) != 2:
        raise Garbled
    claim: bytes = frame.msgs[0].data
    if not hmac.compare_digest(frame.msgs[1].data, _prove(secret, *said, claim)):
        raise WrongSecret
    return claim


def _send(link: socket.socket, frame: bytes, descriptors: Sequence[int] = ()) -> None:
    """A new socket's buffer always has room for these few bytes."""
    if descriptors:
        socket.send_fds(link, [frame], descriptors)
    else:
        link.sendall(frame)


async def _receive(
    link: socket.socket, kind: Kind, *, descriptors: bool = False
) -> tuple[Any, list[int]]:
    received: list[int] = []

    async def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            await _readable(link)
            more, passed, _, _ = socket.recv_fds(link, size - len(data), int(descriptors))
            if not more:
                raise ConnectionResetError("it closed the connection")
            data += more
            received.extend(passed)
        return data

    (size,) = frames.LENGTH.unpack(await read(frames.LENGTH.size))
    if size > frames.HEADER_BYTES or (frame := frames.parse(await read(size))).type != kind:
        raise Garbled
    return frame, received


async def _readable(link: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(link.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(link.fileno())
