"""A message has a kind, a head of JSON, and bodies of plain bytes.

A service has kinds of its own. These three can come from any child:

    alive    There was nothing else to say for a second.
    refused  It cannot start, and why.
    crashed  It is lost or about to end, and why.
"""

import json
import socket
import struct
from collections.abc import Sequence
from typing import Any

from shoal.errors import ShoalError, error_named

# A message as it travels: its head, then its bodies.
Frames = Sequence[Any]

_COUNT = struct.Struct("<Q")


class Message:
    def __init__(self, kind: str, bodies: Sequence[Any] = (), **head: Any) -> None:
        self.kind, self.bodies, self.head = kind, bodies, head

    def __getitem__(self, name: str) -> Any:
        return self.head[name]

    def frames(self) -> Frames:
        return [json.dumps({"kind": self.kind, **self.head}).encode(), *self.bodies]

    @classmethod
    def from_frames(cls, frames: Frames) -> "Message":
        return cls(bodies=frames[1:], **json.loads(bytes(frames[0])))


def error_message(kind: str, error: ShoalError, **head: Any) -> Message:
    return Message(kind, error=[type(error).__name__, error.message, error.hint], **head)


def error_in(message: Message) -> ShoalError:
    return error_named(*message["error"])


def crash_message(what: str, error: BaseException) -> Message:
    cause = f"{what} {type(error).__name__}: {error}".removesuffix(": ")
    return Message("crashed", cause=cause.partition("\n")[0])


def write_frames(link: socket.socket, frames: Frames) -> None:
    link.sendall(b"".join(map(_COUNT.pack, [len(frames), *map(len, frames)])) + frames[0])
    for frame in frames[1:]:
        link.sendall(frame)


def read_frames(link: socket.socket) -> Frames:
    [count] = _COUNT.unpack(_read(link, _COUNT.size))
    return [_read(link, size) for [size] in _COUNT.iter_unpack(_read(link, count * _COUNT.size))]


def _read(link: socket.socket, size: int) -> bytearray:
    left = memoryview(content := bytearray(size))
    while left:
        if not (count := link.recv_into(left, len(left), socket.MSG_WAITALL)):
            raise ConnectionError
        left = left[count:]
    return content
