"""A worker's end of its link, whatever carries the messages."""

import queue
import threading

from shoal.job.workers.messages import Frames, Message
from shoal.job.workers.worker import Inbox, Worker

_PULSE_SECONDS = 1.0


class Station:
    """The worker has a thread to itself, so the station can speak however busy it is."""

    def __init__(self) -> None:
        self._inbox = Inbox()
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="shoal-worker", daemon=True).start()

    def give(self, frames: Frames) -> None:
        self._inbox.put(Message.from_frames(frames))

    def take(self) -> Frames:
        try:
            return self._outbox.get(timeout=_PULSE_SECONDS).frames()
        except queue.Empty:
            return Message("alive").frames()

    def _work(self) -> None:
        try:
            Worker(self._inbox, self._outbox.put).serve()
        except BaseException as error:  # Rust's panics are no `Exception`.
            cause = f"failed with {type(error).__name__}: {error}".removesuffix(": ")
            self._outbox.put(Message("crashed", cause=cause.partition("\n")[0]))
