"""Shares a model that follows one stream of feeds at a time, as shards and a tolerance do."""

import threading
from collections import deque


class Turns:
    """A lock that is granted in the order of asking, and that any thread may release.

    Unless it `is_needed`, everybody has a turn at once.
    """

    def __init__(self, *, is_needed: bool) -> None:
        self.is_needed = is_needed
        self._changed = threading.Condition(threading.Lock())
        self._line = deque[object]()

    @property
    def is_awaited(self) -> bool:
        return len(self._line) > 1

    def __enter__(self) -> None:
        if not self.is_needed:
            return
        with self._changed:
            self._line.append(own := object())
            try:
                self._changed.wait_for(lambda: self._line[0] is own)
            except BaseException:
                self._line.remove(own)
                self._changed.notify_all()
                raise

    def __exit__(self, *_: object) -> None:
        if self.is_needed:
            with self._changed:
                self._line.popleft()
                self._changed.notify_all()
