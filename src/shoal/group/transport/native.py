"""The two things that Python cannot do: order memory accesses, and run while the GIL is held.

A shared link is two rings of slots, one for each direction. The writer fills a slot and then raises
its count of frames sent; the reader uses the slot and then raises its count of frames freed. The
counts are sequentially consistent atomics, so nothing rests on a CPU's own ordering. A waiter polls
briefly, then raises its `asleep` word, looks once more, and sleeps on that word with a futex.

The heartbeat is a thread that sends heartbeats. It stops only if the whole process does.
"""

import ctypes
import functools
import platform
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shoal.backends.cpu.language import (
    Cpu,
    Function,
    Operand,
    Pointer,
    Value,
    compile_module,
    host,
    link,
)
from shoal.group.transport.frames import HEADER_BYTES, TAIL

_FUTEX = {"x86_64": 202, "aarch64": 98}.get(platform.machine(), 0)
CAN_SHARE = sys.platform == "linux" and bool(_FUTEX)

SLOTS = 4
# The words at the start of a ring, which only its writer raises. No two share a cache line.
_SENT, _FREED, _ASLEEP, _CORE, RING_WORDS = 0, 16, 32, 48, 64
_FRAME, _ROOM = 1, 2  # what a sleeper waits for
# The words of one end of a link, in private memory. The last two are a timespec.
MINE, THEIRS, SLOT_BYTES, SPINS, YIELDS, _ALARM, _POSTED, TAKEN, _SECONDS, NAP = range(10)
END_WORDS = 10
NOT_YET, UNEXPECTED = -1, -2
# The words of a heartbeat. The first is a pollfd, and the addresses of its targets follow the last.
STOP, MILLISECONDS, FRAME, FRAME_BYTES, _LOCK, _COUNT, HEARTBEAT_WORDS = range(7)
# The words of a target: a pollfd, and a timespec for when a beat first found the socket broken.
SOCKET, BROKEN_SECONDS, BROKEN_NANOSECONDS, TARGET_WORDS = range(4)


def functions(cpu: Cpu) -> list[Function]:
    shared = [_post(cpu), _take(cpu), _alarm(cpu)] if CAN_SHARE else []
    return [*shared, _beat(cpu), _enrol(cpu)]


@functools.cache
def load() -> dict[str, Callable[[tuple[object, ...]], int]]:
    built = functions(host())
    addresses = link(compile_module(built, host()), [k.name for k in built])
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object)
    return {name: prototype(address) for name, address in addresses.items()}


# ctypes takes longer over each argument than these functions take to run. So each gets one tuple,
# and reads its items where CPython's and NumPy's own inline accessors do.
def _item(k: Function, index: int) -> Value:
    return (k.arguments[0] + tuple.__basicsize__).as_pointer("int64")[index]


def _first_field(thing: Value) -> Value:
    """An array's data, or the length of a bytes object."""
    return (thing + object.__basicsize__).as_pointer("int64")[0]


def _array(k: Function, index: int) -> Pointer:
    return _first_field(_item(k, index)).as_pointer("int64")


def _bytes(k: Function, index: int) -> tuple[Value, Value]:
    return _item(k, index) + (bytes.__basicsize__ - 1), _first_field(_item(k, index))


def _integer(k: Function, index: int) -> Value:
    """Needs no GIL, since an int never changes and these cannot overflow."""
    return k.call("PyLong_AsLongLong", [_item(k, index)])


def _futex(k: Function, word: Pointer, *arguments: Operand) -> None:
    k.call("syscall", [k.value(x) for x in (_FUTEX, word.address(), *arguments)])


def _wake(k: Function, ring: Pointer, reason: int) -> None:
    with k.when(((ring + _ASLEEP).atomic_load() & reason) > 0):
        (ring + _ASLEEP).atomic("xchg", 0)
        _futex(k, ring + _ASLEEP, 1, 1, 0)


def _wait(k: Function, end: Pointer, reason: int, blocked: Callable[[], Value]) -> None:
    """Leave with NOT_YET if still blocked after an alarm or one nap."""
    asleep = end[MINE].as_pointer("int64") + _ASLEEP
    core, said = k.call("sched_getcpu", [], "int32").cast("int64"), asleep + (_CORE - _ASLEEP)
    with k.when(~said.atomic_load().equals(core)):
        said.atomic("xchg", core)
    # Polling for a peer that last ran on this very core would only keep it from running. Yielding
    # leaves both runnable, which shows the scheduler that it should part them.
    same = (end[THEIRS].as_pointer("int64") + _CORE).atomic_load().equals(core)
    turns = k.variable(k.where(same, end[SPINS], 0))
    with k.while_(lambda: blocked() & (turns.value < end[SPINS] + end[YIELDS])):
        k.pause()
        with k.when(turns.value >= end[SPINS]):
            k.call("sched_yield", [], "int32")
        turns.value += 1
    with k.when(blocked()):
        asleep.atomic("xchg", reason)
        with k.when(blocked() & (end + _ALARM).atomic_load().equals(0)):
            _futex(k, asleep, 0, reason, (end + _SECONDS).address())
        asleep.atomic("xchg", 0)
        with k.when(blocked()):
            k.leave(NOT_YET)


def _slot(end: Pointer, ring: Pointer, number: Value) -> Value:
    return (ring + RING_WORDS).address() + number % SLOTS * end[SLOT_BYTES]


def _tail(k: Function) -> Pointer:
    """Room for a frame's tail, which is not aligned where it lies in a slot."""
    return Pointer(k, k.reserve("[2 x i64]"), "int64")


def _copy(k: Function, target: Value, source: Value, size: Operand) -> None:
    k.call("memcpy", [target.as_pointer("uint8"), source.as_pointer("uint8"), k.value(size)])


def _post(cpu: Cpu) -> Function:
    """(end, head, operation, array, bytes): send a frame, and return 0 or NOT_YET."""
    k = Function("post", 1, cpu)
    end, (head, length), tail = _array(k, 0), _bytes(k, 1), _tail(k)
    mine, theirs = end[MINE].as_pointer("int64"), end[THEIRS].as_pointer("int64")
    _wait(k, end, _ROOM, lambda: end[_POSTED] - (theirs + _FREED).atomic_load() >= SLOTS)
    slot = _slot(end, mine, end[_POSTED])
    tail[0], tail[1] = _integer(k, 2), _integer(k, 4)
    _copy(k, slot + HEADER_BYTES, _array(k, 3).address(), tail[1])
    _copy(k, slot, head, length)
    _copy(k, slot + length, tail.address(), TAIL.size)
    end[_POSTED] += 1
    (mine + _SENT).atomic("xchg", end[_POSTED])
    _wake(k, theirs, _FRAME)
    return k


def _take(cpu: Cpu) -> Function:
    """(end, head, operation): free the last frame; return the next one's bytes × SLOTS + slot."""
    k = Function("take", 1, cpu)
    end, (head, length), tail = _array(k, 0), _bytes(k, 1), _tail(k)
    mine, theirs = end[MINE].as_pointer("int64"), end[THEIRS].as_pointer("int64")
    taken = end[TAKEN]
    (mine + _FREED).atomic("xchg", taken)
    _wake(k, theirs, _ROOM)
    _wait(k, end, _FRAME, lambda: (theirs + _SENT).atomic_load() <= taken)
    end[TAKEN] = taken + 1
    slot = _slot(end, theirs, taken)
    _copy(k, tail.address(), slot + length, TAIL.size)
    order = k.call("memcmp", [slot.as_pointer("uint8"), head.as_pointer("uint8"), length], "int32")
    fits = (tail[1] >= 0) & (tail[1] <= end[SLOT_BYTES] - HEADER_BYTES)
    expected = order.equals(0) & tail[0].equals(_integer(k, 2)) & fits
    k.leave(k.where(expected, tail[1] * SLOTS + taken % SLOTS, UNEXPECTED))
    return k


def _alarm(cpu: Cpu) -> Function:
    """(end,): end this side's sleep, and any later one."""
    k = Function("alarm", 1, cpu)
    end = _array(k, 0)
    (end + _ALARM).atomic("xchg", 1)
    _wake(k, end[MINE].as_pointer("int64"), _FRAME | _ROOM)
    return k


@contextmanager
def _locked(k: Function, heartbeat: Pointer) -> Iterator[None]:
    with k.while_(lambda: (heartbeat + _LOCK).atomic("xchg", 1) > 0):
        k.call("sched_yield", [], "int32")
    yield
    (heartbeat + _LOCK).atomic("xchg", 0)


def _beat(cpu: Cpu) -> Function:
    """(heartbeat,): send the frame to every target at intervals, until STOP can be read."""
    k = Function("beat", 1, cpu)
    heartbeat = _array(k, 0)
    flags = k.constant(socket.MSG_DONTWAIT | getattr(socket, "MSG_NOSIGNAL", 0), "int32")

    def running() -> Value:
        milliseconds = (heartbeat + MILLISECONDS).atomic_load().cast("int32")
        return k.call("poll", [heartbeat + STOP, k.value(1), milliseconds], "int32") < 1

    with k.while_(running), _locked(k, heartbeat), k.loop(heartbeat[_COUNT]) as i:
        target = heartbeat[i + HEARTBEAT_WORDS].as_pointer("int64")
        frame = [target[SOCKET].cast("int32"), heartbeat[FRAME], heartbeat[FRAME_BYTES], flags]
        with k.when((k.call("send", frame) < 0) & target[BROKEN_SECONDS].equals(0)):
            # A full buffer also fails a send. With no events asked for, poll tells only of a break.
            broken = k.call("poll", [target + SOCKET, k.value(1), k.constant(0, "int32")], "int32")
            with k.when(broken > 0):
                clock = k.constant(time.CLOCK_MONOTONIC, "int32")
                k.call("clock_gettime", [clock, target + BROKEN_SECONDS], "int32")
    return k


def _enrol(cpu: Cpu) -> Function:
    """(heartbeat, targets, count): replace the targets. Afterwards the old ones may be closed."""
    k = Function("enrol", 1, cpu)
    heartbeat = _array(k, 0)
    with _locked(k, heartbeat):
        heartbeat[_COUNT] = _integer(k, 2)
        _copy(
            k,
            (heartbeat + HEARTBEAT_WORDS).address(),
            _array(k, 1).address(),
            heartbeat[_COUNT] * 8,
        )
    return k
