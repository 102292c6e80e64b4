"""A job's line to one shard. Orders are answered one at a time, in a thread of the link's own."""

import queue
import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future


class Lost(Exception):
    """The shard is gone. The text completes "it ..."."""


class Link(ABC):
    """`id` is the shard's in its group."""

    def __init__(self) -> None:
        self.id = ""
        self._orders: queue.SimpleQueue[tuple[bytes, Future[bytes]] | None] = queue.SimpleQueue()
        self._cause: str | None = None
        self._thread = threading.Thread(target=self._serve, name="shoal shard", daemon=True)
        self._thread.start()

    def ask(self, order: bytes) -> Future[bytes]:
        reply = Future[bytes]()
        if self._cause:
            reply.set_exception(Lost(self._cause))
        else:
            self._orders.put((order, reply))
        return reply

    def end(self, cause: str = "was ended") -> str:
        """Returns what became of the shard, which is `cause` unless it was gone before."""
        self._cause = self._cause or cause
        self._orders.put(None)
        while self._thread.is_alive():  # It may still be starting the shard.
            self.kill()
            self._thread.join(0.05)
        return self._cause

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def call(self, order: bytes) -> bytes:
        """Raises `Lost`, as soon as `kill` is called if not before."""

    @abstractmethod
    def kill(self) -> None: ...

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def is_frozen(self) -> bool:
        """Asked about once a second, while an answer is overdue."""

    def _serve(self) -> None:
        try:
            self.start()
        except OSError as error:
            self._cause = f"could not be started ({error.strerror})"
        while job := self._orders.get():
            order, reply = job
            try:
                if self._cause:
                    raise Lost(self._cause)
                reply.set_result(self.call(order))
            except Lost as loss:
                self._cause = self._cause or str(loss)
                reply.set_exception(loss)
            except Exception as error:
                reply.set_exception(error)
        self.release()
