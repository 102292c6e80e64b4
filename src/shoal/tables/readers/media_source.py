"""A folder of images or recordings as a table, whose one column has their paths."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from shoal.base.cache import digest_of_pieces
from shoal.base.plurals import counted
from shoal.errors import DataError
from shoal.tables.arrays import from_strings
from shoal.tables.media import Medium
from shoal.tables.source import BATCH_ROWS, Source
from shoal.tables.storage.files import File, omitted

PATH = "path"


class MediaSource(Source):
    """A path that is not UTF-8 is shown with escapes, and `renamed` leads back to it."""

    def __init__(self, address: str, medium: Medium, paths: list[str], left_out: list[str]) -> None:
        super().__init__(address)
        self.medium, self.names, self.always_kept = medium, [PATH], [PATH]
        self.files = list(map(Path, paths))
        self._paths, self._shown = paths, shown_paths(paths)
        pairs = zip(self._shown, paths, strict=True)
        self.renamed = {shown: path for shown, path in pairs if shown != path}
        if paths != [address]:
            span = f", from {self._shown[0]} to {self._shown[-1]}" if len(paths) > 1 else ""
            self.note(f"{address} has {counted(len(paths), medium.noun)}{span}")
        if left_out:
            self.note(omitted(left_out, f"not {medium.one}"))

    def estimate_rows(self) -> int:
        return len(self._paths)

    def fingerprint(self) -> str:
        return stamp_files(self._paths)

    def place(self, row: int) -> str:
        return self._shown[row - 1]

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        for start in range(skip, len(self._shown), BATCH_ROWS):
            yield [from_strings(self._shown[start : start + BATCH_ROWS])] * len(fields)


def shown_paths(paths: Sequence[str]) -> list[str]:
    """Each as text that no other has, with escapes if it is not UTF-8."""
    taken, texts = set(paths), []
    for path in paths:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        while shown != path and shown in taken:
            shown += "~"
        taken.add(shown)
        texts.append(shown)
    return texts


def stamp_files(paths: Iterable[str]) -> str:
    """Changes whenever one of the files could have, or appears, or goes."""
    return digest_of_pieces(ascii((path, _stamp(path))).encode() for path in paths)


def _stamp(path: str) -> str | None:
    try:
        return File(path, 0).stamp()
    except (DataError, ValueError):
        return None
