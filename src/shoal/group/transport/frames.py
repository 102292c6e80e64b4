"""Everything on a link is a frame: a 32-bit length, a `GroupCommMessage`, and perhaps bulk data.

`docs/internals/group-protocol.md` gives the job of each type and field.
"""

import enum
import json
import struct
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError

from shoal.group.messages import Application, Dismissal, Message, Report, Sever, SeverAck, View
from shoal.wire.group import GroupCommMessage

LENGTH = struct.Struct("<I")
# A data frame's last body: the operation's number, and how many bytes follow the message.
TAIL = struct.Struct("<QQ")
HEADER_BYTES = 1024  # the most for a data frame or a handshake, length included
CONTROL_BYTES = 1 << 20


class Kind(enum.IntEnum):
    Scatter, Gather, Broadcast, Reduce, AllGather, AllReduce, ReduceScatter = range(1, 8)
    SourceDead, SourceAdd, ParentAdd, ChildAdd, ParentDead, ChildDead = range(8, 14)
    ParentAdded, ChildAdded, ParentRemoved, ChildRemoved = range(14, 18)
    TopologySetup, UpdateTopology, TopologyUpdated, TopologyChanges = range(18, 22)


# What a data frame belongs to. The text describes the call, and all members must give the same.
Label = tuple[Kind, str]


class Garbled(ConnectionError):
    """The peer sent something that no member would."""


def pack(kind: Kind, source: str, target: str, view: int, *bodies: bytes, name: str = "") -> bytes:
    message = GroupCommMessage(type=int(kind), srcid=source, destid=target, version=view)
    if name:
        message.operatorname = name
    for body in bodies:
        message.msgs.add(data=body)
    encoded: bytes = message.SerializeToString()
    return LENGTH.pack(len(encoded)) + encoded


def parse(encoded: bytes) -> Any:
    try:
        message = GroupCommMessage.FromString(encoded)
    except (DecodeError, UnicodeDecodeError) as error:
        raise Garbled from error
    if not message.IsInitialized():
        raise Garbled
    return message


def data_head(label: Label, source: str, target: str, view: int) -> bytes:
    """A data frame up to its tail, which is all that varies between two calls of one kind."""
    kind, text = label
    return pack(kind, source, target, view, bytes(TAIL.size), name=text)[: -TAIL.size]


def is_for(encoded: bytes, view: int, operation: int) -> bool:
    """Whether a data frame's message passes the fence."""
    try:
        message = parse(encoded)
    except Garbled:
        return False
    tail = message.msgs[-1].data if message.msgs else b""
    return (message.version, len(tail)) == (view, TAIL.size) and TAIL.unpack(tail)[0] == operation


def encode(
    message: Message, view: int, addresses: Mapping[str, str]
) -> tuple[Kind, int, list[bytes]]:
    """The type, view and bodies of a membership message sent during `view`."""
    match message:
        case View(number, members, cut, newcomers):
            book = [[member, addresses.get(member, "")] for member in members]
            return Kind.TopologyUpdated, number, [body(book, cut, newcomers)]
        case Report(number, lost, held, stuck):
            return Kind.SourceDead, number, [body(sorted(lost), held, stuck)]
        case Application(number, unreachable):
            return Kind.SourceAdd, number, [body(*sorted(unreachable))]
        case Dismissal(unreachable):
            return Kind.UpdateTopology, view, [body(*sorted(unreachable))]
        case Sever(senior):
            return Kind.ParentDead if senior else Kind.ChildDead, view, []
        case SeverAck(senior):
            return Kind.ParentRemoved if senior else Kind.ChildRemoved, view, []


def decode(frame: Any, addresses: dict[str, str]) -> Message:
    """The membership message in a frame. A view's addresses are added to `addresses`."""
    match frame.type, fields(frame):
        case Kind.TopologyUpdated, [list(book), int(cut), int(newcomers)]:
            for member, address in book:
                if address:
                    addresses.setdefault(member, address)
            return View(frame.version, tuple(member for member, _ in book), cut, newcomers)
        case Kind.SourceDead, [list(lost), int(held), int(stuck)]:
            return Report(frame.version, frozenset(lost), held, stuck)
        case Kind.SourceAdd, unreachable:
            return Application(frame.version, frozenset(unreachable))
        case Kind.UpdateTopology, unreachable:
            return Dismissal(frozenset(unreachable))
        case Kind.ParentDead | Kind.ChildDead, []:
            return Sever(frame.type == Kind.ParentDead)
        case Kind.ParentRemoved | Kind.ChildRemoved, []:
            return SeverAck(frame.type == Kind.ParentRemoved)
    raise Garbled


def body(*values: object) -> bytes:
    return json.dumps(values, separators=(",", ":")).encode()


def fields(frame: Any) -> list[Any]:
    """The values in a frame's first body."""
    try:
        return list(json.loads(frame.msgs[0].data)) if frame.msgs else []
    except (ValueError, TypeError, RecursionError) as error:
        raise Garbled from error
