"""Heartbeats that go on while the member computes, even in a call that never lets go of the GIL."""

import select
import socket
import threading
import time
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from shoal.base.memory import address_of
from shoal.group.transport import native, sockets

MOST_PEERS = 4096


class Heartbeat:
    def __init__(self, frame: bytes, interval: float) -> None:
        self.frame = frame
        self._frame = np.frombuffer(frame, np.uint8)
        self._stop, self._stopped = map(sockets.own, socket.socketpair())
        self._words = np.zeros(native.HEARTBEAT_WORDS + MOST_PEERS, np.int64)
        self._words[native.STOP] = self._stopped.fileno() | select.POLLIN << 32
        self._words[[native.FRAME, native.FRAME_BYTES]] = address_of(self._frame), len(frame)
        self._targets: dict[socket.socket, NDArray[np.int64]] = {}
        self.set_interval(interval)
        self._native = native.load()
        self._thread = threading.Thread(target=self._beat, name="shoal-heartbeat", daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        self._native["beat"]((self._words,))

    def set_interval(self, seconds: float) -> None:
        self._words[native.MILLISECONDS] = max(1, int(seconds * 1000))

    def enrol(self, links: Collection[socket.socket]) -> None:
        """Beat on these and no others."""
        for link in links:
            if link not in self._targets:
                self._targets[link] = np.zeros(native.TARGET_WORDS, np.int64)
                self._targets[link][native.SOCKET] = link.fileno()
        addresses = [address_of(self._targets[link]) for link in links][:MOST_PEERS]
        self._native["enrol"]((self._words, np.array(addresses, np.int64), len(addresses)))

    def forget(self, link: socket.socket) -> float:
        """For a link no longer enrolled: when a beat first found it broken, or else now."""
        target = self._targets.pop(link, None)
        if target is None or not target[native.BROKEN_SECONDS]:
            return time.monotonic()
        return float(target[native.BROKEN_SECONDS] + target[native.BROKEN_NANOSECONDS] / 1e9)

    def close(self) -> None:
        self.enrol([])
        self._stop.send(b"\0")
        self._thread.join()
        self._stop.close()
        self._stopped.close()
