"""Shards as processes on this machine. Run as a program, this module is one of them."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from shoal.sharding.links import Link, Lost

_PR_SET_PDEATHSIG = 1
# Less than a group's timeout, since a pair cannot go on without a senior member that is silent.
_FROZEN_SECONDS = 4.0


def processes(count: int) -> list[Link]:
    return [ShardProcess() for _ in range(count)]


class ShardProcess(Link):
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped_since: float | None = None
        self._pipe, self._theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__()

    def start(self) -> None:
        """In the link's thread, with whose end Linux kills the process."""
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        with self._theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(os.getpid())],
                stdin=self._theirs.fileno(),
                stdout=self._output,
                stderr=self._output,
                env=os.environ | settings,
                process_group=0,  # Ctrl-C is for the job.
            )

    def call(self, order: bytes) -> bytes:
        assert self._process
        with suppress(OSError, EOFError):
            self._pipe.send_bytes(order)
            return self._pipe.recv_bytes()
        status = self._process.wait()
        if status < 0:
            raise Lost(f"was killed by signal {-status}")
        self._output.seek(0)
        last_words = self._output.read().decode(errors="replace").strip().splitlines()[-1:]
        raise Lost(": ".join([f"exited with status {status}", *last_words]))

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def release(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._pipe.close()
        self._output.close()

    def is_frozen(self) -> bool:
        is_stopped, now = False, time.monotonic()
        if self._process and hasattr(os, "waitid"):
            with suppress(ChildProcessError):
                flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
                is_stopped = bool(os.waitid(os.P_PID, self._process.pid, flags))
        self._stopped_since = (self._stopped_since or now) if is_stopped else None
        return now - (self._stopped_since or now) > _FROZEN_SECONDS


def _serve(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=end_with_parent, daemon=True).start()
    from shoal.sharding.shard import Shard

    shard, pipe = Shard("127.0.0.1"), Connection(0)
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(shard.obey(pipe.recv_bytes()))


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
