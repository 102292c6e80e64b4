"""One view as the operations see it: its links, its count of operations, and how it ended.

Two threads meet here. The caller's raises `held` and then looks at `halted`; the agent's raises
`halted` and then reads `held`. So a member never says that it holds more than it will report.
"""

import threading
import time
from collections.abc import Collection

from shoal.base.threads import available_threads
from shoal.group.errors import Interrupted
from shoal.group.messages import View
from shoal.group.transport.links import Link, SharedLink, Wiring, piece_bytes


class Epoch:
    def __init__(self, view: View, me: str, changed: threading.Condition) -> None:
        self.view, self.rank, self.size = view, view.members.index(me), len(view.members)
        self.wiring = Wiring(me, view.number, piece_bytes(self.size))
        self.links: dict[int, Link] = {}  # by rank, once all have arrived
        self.connected = False
        self.held = 0
        self.halted = False
        self.draining = False
        self.successor: Epoch | None = None
        self.silent: Collection[str] = ()  # of those that the successor lacks
        self.answer: bool | None = None  # to this member's last question
        self.changed = changed
        self._arrived: dict[str, Link] = {}
        self._last_no = (0, 0)
        self._said_yes = False

    def add(self, link: Link) -> None:
        with self.changed:
            if self.halted or link.peer in self._arrived:
                link.close()
            else:
                self._arrived[link.peer] = link
                self.changed.notify_all()

    def connect(self, neighbours: int) -> None:
        """Wait for the links. `neighbours` counts the members known to be on this machine."""
        with self.changed:
            self.changed.wait_for(lambda: self.halted or len(self._arrived) == self.size - 1)
            if len(self._arrived) < self.size - 1:
                raise Interrupted
            ranks = enumerate(self.view.members)
            self.links = {rank: self._arrived[peer] for rank, peer in ranks if rank != self.rank}
        shared = [link for link in self.links.values() if isinstance(link, SharedLink)]
        self.wiring.crowded = max(neighbours, len(shared) + 1) > available_threads()
        for link in shared:
            link.choose_wait()
        self.connected = True

    def halt(self, drain: float = 0.0) -> int:
        """Stop the operations, and return how many are held.

        A pair has no round of holding, so a partner may return and exit while its last frames are
        under way. With `drain`, they get that many seconds to arrive.
        """
        with self.changed:
            self.draining = bool(drain)
            self.halted = True
            self.wiring.abandon_at = time.monotonic() + drain if drain else 0.0
            for link in self._arrived.values():
                if not drain or isinstance(link, SharedLink):
                    link.wake()
            if drain and any(isinstance(link, SharedLink) for link in self._arrived.values()):
                self.wiring.abandon_at = 0.0  # What it wrote is there already.
            self.changed.notify_all()
            return self.held

    def rule(self, question: tuple[int, int], pending: bool) -> bool:
        """Whether changes are pending, as the most senior member tells everyone.

        A question is numbered by the operation before it and the questions since. The answer turns
        to yes only beyond the last no, so members that ask at the same point hear the same.
        """
        with self.changed:
            self._said_yes |= pending or self.halted
            if not self._said_yes:
                self._last_no = max(self._last_no, question)
            return question > self._last_no

    def reconsider(self) -> None:
        """Everyone is in `update`, so no question is open."""
        self._said_yes = False

    def close(self) -> None:
        with self.changed:
            self.halted = True
            for link in self._arrived.values():
                link.close()
            self._arrived, self.links = {}, {}
            self.wiring.backlog.clear()
