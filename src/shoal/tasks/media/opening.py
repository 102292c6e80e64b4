"""Opens what a cell leads to."""

import io
import os
import stat
from typing import BinaryIO


class Unusable(Exception):
    """The reason for which a file's row is rejected."""


def open_file(file: str | bytes) -> BinaryIO:
    """From a file's path or its content."""

    def without_waiting(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NONBLOCK)

    if isinstance(file, bytes):
        return io.BytesIO(file)
    try:
        # Merely opening a device can do things, and a pipe would never end.
        if not stat.S_ISREG(os.stat(file).st_mode):
            raise Unusable("a folder, device or pipe, not a file")
        return open(file, "rb", opener=without_waiting)
    except OSError as error:
        raise Unusable(f"cannot be read ({error.strerror})") from None
    except ValueError:
        raise Unusable("not a possible name for a file") from None


def checked_size(file: BinaryIO, most: int | None = None) -> int:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if not size:
        raise Unusable("an empty file")
    if most and size > most:
        raise Unusable(f"too large: {size:,} bytes, where the limit is {most:,}")
    return size
