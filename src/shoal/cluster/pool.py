"""A parent's children, which can be spoken to, listened to and ended.

Each link has a thread to send and one to receive, so no child, frozen or far, holds up the parent.
"""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from shoal.cluster.links import CannotStart, ChildLink, LinkLost
from shoal.cluster.messages import Message, crash_message, error_message


class ChildPool:
    """Children are numbered as they are added, and no number is used twice."""

    def __init__(self) -> None:
        self.links: dict[int, ChildLink] = {}
        self._numbers = itertools.count(1)
        self._outboxes: dict[int, queue.SimpleQueue[Iterable[Message] | None]] = {}
        self._events: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def add(self, link: ChildLink) -> int:
        child = next(self._numbers)
        outbox = self._outboxes[child] = queue.SimpleQueue()
        self.links[child] = link

        def receive() -> None:
            while True:
                self._events.put((child, Message.from_frames(link.receive())))

        def send() -> None:
            for message in itertools.chain.from_iterable(iter(outbox.get, None)):
                link.send(message.frames())

        self._threads = list(filter(threading.Thread.is_alive, self._threads))
        self._in_thread(child, receive, "could not be heard:")
        self._in_thread(child, send, "could not be sent its work:")
        return child

    def send(self, child: int, messages: Iterable[Message]) -> None:
        """Returns at once. An iterator's messages are made only as they are sent."""
        self._outboxes[child].put(messages)

    def events(self, seconds: float) -> list[tuple[int, Message]]:
        """What has come, or comes first within the time. A lost child's last word is `crashed`."""
        found = []
        with suppress(queue.Empty):
            found.append(self._events.get(timeout=seconds))
            while True:
                found.append(self._events.get_nowait())
        return found

    def dismiss(self, child: int) -> None:
        self.links[child].end()
        self._outboxes.pop(child).put(None)
        del self.links[child]

    def close(self) -> None:
        for child in list(self.links):
            self.dismiss(child)
        for thread in self._threads:
            if thread is not threading.current_thread():  # A finaliser runs in any thread.
                thread.join(timeout=5)

    def _in_thread(self, child: int, loop: Callable[[], None], failure: str) -> None:
        """If either way fails, the child is lost, or it might wait for ever and yet seem well."""

        def run() -> None:
            try:
                loop()
            except LinkLost as lost:
                self._events.put((child, Message("crashed", cause=str(lost))))
            except CannotStart as error:
                self._events.put((child, error_message("refused", error)))
            except Exception as error:
                self._events.put((child, crash_message(failure, error)))

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        self._threads.append(thread)
