import contextlib
import dataclasses
import random
import socket
import struct
import threading

import numpy as np
import pytest
from group.teams import PATIENCE, SECRET, team

from shoal import ShoalError, group, wire
from shoal.backends.cpu.language import compile_module, host
from shoal.group import messages
from shoal.group.errors import Interrupted, OtherCall
from shoal.group.transport import frames, native, sockets
from shoal.group.transport.frames import Kind
from shoal.group.transport.links import SharedLink, TcpLink, Wiring, new_segment, piece_bytes

GARBAGE = [
    b"GET / HTTP/1.1\r\n\r\n",
    struct.pack("<I", 0xFFFFFFFF),
    struct.pack("<I", 0),
    *(struct.pack("<I", n) + random.Random(n).randbytes(n) for n in (1, 9, 1000)),
    frames.pack(Kind.ParentAdd, "x", "y", 0),
    frames.pack(Kind.ParentAdd, "x", "y", 0, frames.body("", "x", 1.0, "", 1, 0), bytes(32)),
    frames.pack(Kind.TopologyUpdated, "x", "y", 2, frames.body([["x", ""]], 0, 0)),
]
needs_linux = pytest.mark.skipif(not native.CAN_SHARE, reason="shared memory needs Linux")


def dial(g):
    return socket.create_connection(sockets.split(g.address), PATIENCE)


def read_to_end(link):
    heard = b""
    with contextlib.suppress(ConnectionResetError):
        while more := link.recv(4096):
            heard += more
    return heard


def test_a_stranger_is_dropped_having_learnt_only_a_nonce():
    with team("auto", "auto") as members:
        assert all(g.address.startswith("127.0.0.1:") for g in members)
        for garbage in GARBAGE:
            with dial(members[1]) as link:
                link.sendall(garbage)
                greeting = frames.parse(read_to_end(link)[4:])
            assert (greeting.type, len(greeting.msgs)) == (Kind.ChildAdd, 1)
        assert members.each(lambda g: g.changes_pending()) == [False, False]
        assert members.each(lambda g: g.all_reduce(1)) == [2, 2]


def test_a_crowd_of_silent_strangers_is_bounded_and_keeps_nobody_out():
    with team("auto") as members, contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(dial(members[0])) for _ in range(200)]
        read_to_end(crowd[0])
        members.admit(members.knock())
        assert members.each(lambda g: g.all_reduce(1)) == [2, 2]


def test_a_wrong_secret_is_refused():
    with team("auto") as (g,):
        with pytest.raises(ShoalError, match="does not share this secret"):
            group.join(g.address, secret="wrong")
        assert not g.changes_pending()


def test_an_impostor_neither_hears_the_secret_nor_is_believed():
    heard = []

    def impostor():
        with server.accept()[0] as link:
            link.sendall(
                frames.pack(Kind.ChildAdd, "x", "", 0, frames.body("shoal group 1", "", "x"))
            )
            heard.append(link.recv(4096))
            link.sendall(frames.pack(Kind.ParentAdded, "x", "", 0, frames.body(1.0), bytes(32)))
            heard.append(read_to_end(link))

    with socket.create_server(("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=impostor)
        thread.start()
        with pytest.raises(ShoalError, match="does not share this secret"):
            group.join(sockets.spell(*server.getsockname()), secret=SECRET)
        thread.join()
    assert SECRET.encode() not in heard[0]
    assert heard[1] == b""


def test_an_address_with_no_member_is_an_error():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = sockets.spell(*taken.getsockname())
        with pytest.raises(ShoalError, match="no member answers"):
            group.join(address, secret=SECRET)
        taken.listen()
        with pytest.raises(ShoalError, match="no member answers"):
            group.join(address, secret=SECRET, timeout=0.1)
        with pytest.raises(ShoalError, match="cannot listen"):
            group.create(port=taken.getsockname()[1], secret=SECRET)


@pytest.mark.parametrize(
    "bad",
    [{"secret": ""}, {"secret": None}, {"timeout": 0}, {"transport": "udp"}, {"port": -1}],
    ids=str,
)
def test_bad_options_are_named(bad):
    with pytest.raises(ShoalError, match=next(iter(bad))):
        group.create(**{"secret": SECRET} | bad)


@pytest.mark.parametrize("address", ["", "127.0.0.1", "127.0.0.1:x", "127.0.0.1:99999", None])
def test_a_bad_address_is_named(address):
    with pytest.raises(ShoalError, match="not a member's address"):
        group.join(address, secret=SECRET)


def test_the_types_are_reefs():
    assert {kind.name: kind.value for kind in Kind} == dict(wire.GroupCommMessage.Type.items())


@pytest.mark.parametrize(
    "message",
    [
        messages.View(3, ("a", "b"), 1 << 40, 1),
        messages.Report(3, frozenset("ab"), 5, 6),
        messages.Application(3, frozenset("a")),
        messages.Dismissal(frozenset()),
        *(kind(flag) for kind in (messages.Sever, messages.SeverAck) for flag in (True, False)),
    ],
    ids=lambda message: type(message).__name__,
)
def test_membership_messages_survive_the_wire(message):
    kind, view, bodies = frames.encode(message, 3, {})
    frame = wire.from_binary(wire.GroupCommMessage, frames.pack(kind, "a", "b", view, *bodies)[4:])
    assert frames.decode(frame, {}) == message


@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=needs_linux)])
@pytest.mark.parametrize(
    ("view", "operation", "text", "error"),
    [(1, 5, "call", Interrupted), (2, 4, "call", Interrupted), (2, 5, "other", OtherCall)],
)
def test_a_frame_of_another_view_operation_or_call_is_never_data(
    shared, view, operation, text, error
):
    theirs, mine = Wiring("a", view, 4096, operation), Wiring("b", 2, 4096, 5)
    with contextlib.ExitStack() as stack:
        if shared:
            ends = [stack.enter_context(open(new_segment(4096), "rb")).fileno()] * 2
        else:
            ends = [stack.enter_context(end) for end in socket.socketpair()]
        kind = SharedLink if shared else TcpLink
        kind(theirs, "b", ends[0]).send((Kind.Gather, text), np.ones(2))
        with pytest.raises(Interrupted) as raised:
            kind(mine, "a", ends[1]).receive((Kind.Gather, "call"), np.dtype(float))
    assert raised.type is error


@needs_linux
def test_shared_memory_is_ordered_on_a_weakly_ordered_cpu():
    arm = dataclasses.replace(
        host(), triple="aarch64-unknown-linux-gnu", name="generic", features=""
    )
    listing = compile_module(native.functions(arm)[:2], arm, assembly=True)
    assert b"ldar" in listing
    assert b"stlxr" in listing or b"swp" in listing


@pytest.mark.parametrize("members", [2, 5, 17, 100, 256])
def test_a_members_rings_fit_in_the_memory_budget(members):
    assert 2 * native.SLOTS * (piece_bytes(members) + 1024) * (members - 1) < 40 << 20
