"""A child's end of its link. Run as a program, this module is a child on its parent's machine.

    python -m shoal.cluster.endpoint MODULE:NAME PARENT

`MODULE:NAME` is the service's entry point, and standard input is a socket to the process `PARENT`.
"""

import ctypes
import os
import pkgutil
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Protocol, cast

from shoal.base.settings import configure_process
from shoal.cluster.messages import Frames, Message, crash_message, read_frames, write_frames

_HEARTBEAT_SECONDS = 1.0
_PR_SET_PDEATHSIG = 1


class ChildService(Protocol):
    def receive(self, message: Message) -> None:
        """Called from another thread than `serve`, and must not wait."""

    def serve(self) -> None: ...


Send = Callable[[Message], None]
# It is given the way to the parent, and the address at which other children can reach this one.
EntryPoint = Callable[[Send, str], ChildService]


class ChildEndpoint:
    """`serve`, `give` and `take` each need a thread, so a child speaks however busy it is."""

    def __init__(self, entry_point: EntryPoint, host: str) -> None:
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._service = entry_point(self._outbox.put, host)

    def serve(self) -> None:
        try:
            self._service.serve()
        except BaseException as error:  # Rust's panics are no `Exception`.
            self._outbox.put(crash_message("failed with", error))

    def give(self, frames: Frames) -> None:
        self._service.receive(Message.from_frames(frames))

    def take(self) -> Frames:
        try:
            return self._outbox.get(timeout=_HEARTBEAT_SECONDS).frames()
        except queue.Empty:
            return Message("alive").frames()


def prepared(entry_point: str) -> EntryPoint:
    """Imports MODULE:NAME, after the process's settings that its libraries read."""
    configure_process()
    return cast(EntryPoint, pkgutil.resolve_name(entry_point))


def _main(entry_point: str, parent: int) -> None:
    """Until the parent's end closes, however that comes about."""
    if sys.platform == "linux":  # Which also ends a child that is frozen.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    link = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    endpoint = ChildEndpoint(prepared(entry_point), "127.0.0.1")

    def listen() -> None:
        while True:
            endpoint.give(read_frames(link))

    def speak() -> None:
        # A process that the parent forked may hold the socket open.
        while os.getppid() == parent:
            write_frames(link, endpoint.take())

    for loop in (listen, speak):
        threading.Thread(target=_exit_after, args=(loop,), daemon=True).start()
    # In the main thread, whose heap the C library can give back to the system in full.
    endpoint.serve()
    threading.Event().wait()  # Its last words have yet to be sent.


def _exit_after(loop: Callable[[], None]) -> None:
    status = 0
    try:
        loop()
    except OSError:
        pass
    except Exception as error:
        status = 1
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(status)


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
