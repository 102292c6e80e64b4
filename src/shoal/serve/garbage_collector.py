"""Python looks for garbage by counting objects, but one traceback may hold a whole body."""

import gc

_MOST_BYTES = 16 << 20


class GarbageCollector:
    def __init__(self) -> None:
        self._bytes = 0

    def add(self, size: int) -> None:
        """A request of so many bytes has ended."""
        self._bytes += size
        if self._bytes > _MOST_BYTES:
            self._bytes = 0
            gc.collect()
