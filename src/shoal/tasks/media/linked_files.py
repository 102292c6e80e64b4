"""The files that a column names by their paths."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from shoal.tasks.media.cells import MediaColumn, is_binary, paths_in
from shoal.tasks.media.opening import Unusable, checked_size, open_file


class LinkedMedia:
    def __init__(self, column: MediaColumn, most_bytes: int) -> None:
        self._column, self._most_bytes, self.supplied = column, most_bytes, column.supplied

    def paths(self, cells: pa.Array) -> Iterator[str]:
        return paths_in(self._column.cells(cells))

    def read(self, path: str) -> bytes | str:
        try:
            with open_file(path) as file:
                checked_size(file, self._most_bytes)
                return file.read()
        except Unusable as reason:
            return str(reason)
        except OSError as error:
            return f"cannot be read ({error.strerror})"

    def could_include(self, path: Path) -> bool:
        medium = self._column.medium
        try:
            with path.open("rb") as file:
                return medium.has_suffix(path.name) or medium.starts(file.read(16))
        except OSError:
            return False


def linked_media(column: MediaColumn, most_bytes: int) -> LinkedMedia | None:
    """`most_bytes` is the largest file that is sent to a worker."""
    return None if is_binary(column.field.type) else LinkedMedia(column, most_bytes)
