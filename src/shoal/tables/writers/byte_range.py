"""Bytes, in memory or in a file, that are on their way into another file."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class ByteRange:
    """`size` bytes from `start` on, of some memory or of the file that a descriptor names."""

    origin: memoryview | int
    start: int
    size: int

    @classmethod
    def of(cls, content: Any) -> "ByteRange":
        view = memoryview(content)
        return cls(view, 0, len(view))

    def cut(self, start: int, stop: int) -> "ByteRange":
        return replace(self, start=self.start + start, size=stop - start)

    def read(self) -> bytes:
        return bytes(self._block(self.start, self.size))

    def copy_to(self, descriptor: int) -> None:
        at, stop = self.start, self.start + self.size
        if isinstance(self.origin, int) and hasattr(os, "copy_file_range"):
            # The kernel, or a file server, copies without this process seeing the bytes. Where it
            # cannot, writing them either works or says why not.
            with suppress(OSError):
                while copied := os.copy_file_range(self.origin, descriptor, stop - at, at):
                    at += copied
        while at < stop:
            most = _BLOCK_BYTES if isinstance(self.origin, int) else self.size
            at += os.write(descriptor, self._block(at, min(most, stop - at)))

    def _block(self, start: int, size: int) -> bytes | memoryview:
        if not isinstance(self.origin, int):
            return self.origin[start : start + size]
        block = os.pread(self.origin, size, start)
        if len(block) < size:
            raise OSError("a part of it came cut short")
        return block
