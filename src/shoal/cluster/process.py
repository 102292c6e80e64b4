"""A child as a process on this machine."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from shoal.base.settings import ENVIRONMENT
from shoal.cluster.links import LinkLost
from shoal.cluster.messages import Frames, read_frames, write_frames

_LAST_WORDS_BYTES = 300
# Less than a group's timeout, since a pair cannot go on without a senior member that is silent.
_FROZEN_SECONDS = 4.0


class Process:
    """It has a process group of its own, so Ctrl-C reaches only the parent, which then ends it.

    `entry_point` names its service, as MODULE:NAME. Raises `OSError` if it cannot start.
    """

    def __init__(self, entry_point: str) -> None:
        self._socket, theirs = socket.socketpair()
        # Not before: a thread that is about to use its descriptor would get another file's.
        weakref.finalize(self, self._socket.close)
        output = self._output = tempfile.TemporaryFile()  # noqa: SIM115
        ended = self._ended = threading.Event()
        self._ending = threading.Lock()
        self._cause = ""
        self._stopped_since: float | None = None
        started = Future[subprocess.Popen[bytes]]()
        arguments = ["-m", "shoal.cluster.endpoint", entry_point, str(os.getpid())]

        def start_and_stay() -> None:
            """Linux kills the child with the thread that started it, and the caller's may end."""
            try:
                with theirs:
                    process = subprocess.Popen(
                        [sys.executable, "-P", *arguments],
                        stdin=theirs.fileno(),
                        stdout=output,
                        stderr=output,
                        env=_environment(),
                        process_group=0,
                    )
            except Exception as error:
                output.close()
                started.set_exception(error)
            else:
                started.set_result(process)
                ended.wait()

        threading.Thread(target=start_and_stay, daemon=True).start()
        self._process = started.result()

    def send(self, frames: Frames) -> None:
        try:
            write_frames(self._socket, frames)
        except OSError as error:
            self.end()
            raise LinkLost(self._cause) from error

    def receive(self) -> Frames:
        try:
            return read_frames(self._socket)
        except OSError as error:
            self.end()
            raise LinkLost(self._cause) from error

    def end(self) -> None:
        with self._ending:
            if self._ended.is_set():
                return
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            status = self._process.wait()
            self._ended.set()
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            names = {each.value: each.name for each in signal.Signals}
            killed = f"was killed by {names.get(-status, f'signal {-status}')}"
            self._cause = f"exited with status {status}" if status >= 0 else killed
            with self._output as output:
                output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
                if last := output.read().decode(errors="replace").strip().rpartition("\n")[2]:
                    self._cause += f" ({last})"

    def is_frozen(self) -> bool:
        if not self._is_stopped():
            self._stopped_since = None
            return False
        now = time.monotonic()
        self._stopped_since = self._stopped_since or now
        return now - self._stopped_since > _FROZEN_SECONDS

    def _is_stopped(self) -> bool:
        if hasattr(os, "waitid"):
            with suppress(ChildProcessError):
                flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
                return bool(os.waitid(os.P_PID, self._process.pid, flags))
        return False


def _environment() -> dict[str, str]:
    """A child imports from where its parent does, but for the working directory, which may move."""
    own = ENVIRONMENT | os.environ
    home = str(Path(__file__).parents[2])  # The folder that holds `shoal`.
    asked = [*own.get("PYTHONPATH", "").split(os.pathsep), home]
    path = [*(x for x in asked if x not in sys.path), *sys.path]
    return own | {"PYTHONPATH": os.pathsep.join(x for x in path if x and isinstance(x, str))}
