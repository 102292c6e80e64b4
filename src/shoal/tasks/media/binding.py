"""Finds the column that holds images or recordings, and the folder that its paths start from."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterable
from functools import partial

import pyarrow as pa

from shoal.errors import InputError, MissingColumnError
from shoal.tables.arrays import is_text
from shoal.tables.json_text import unwrap
from shoal.tables.media import Medium
from shoal.tables.names import match_names
from shoal.tables.readers.media_source import PATH, MediaSource, stamp_files
from shoal.tables.source import listed
from shoal.tasks.media.cells import Cell, MediaColumn, is_binary, is_file_struct, paths_in
from shoal.tasks.tables.cells import plain
from shoal.tasks.tables.columns import Columns
from shoal.tasks.task import Request

Stamp = Callable[[], str]

_SAMPLE_ROWS = 64


class MediaBinder:
    def __init__(self, request: Request, medium: Medium) -> None:
        self._source, self._note = request.source, request.note
        self._medium, self._many = medium, f"{medium.noun}s"
        self._columns = Columns(request.source, request.keep)
        self._of = partial(MediaColumn, medium, is_inline=request.source.is_untrusted)
        self._samples: dict[str, tuple[pa.Field, pa.Array]] = {}

    def holds_files(self, name: str) -> bool:
        return self._looks_like_files(name) or (
            self._could_hold_files(name) and self._leads_to_files(name)
        )

    def candidates(self) -> list[str]:
        """The columns whose first rows look right, or the likeliest of them."""
        names = list(filter(self._looks_like_files, self._source.names))
        if not names and self._source.names and not self._source.estimate_rows():
            return self._source.names[:1]  # Without rows, any will do.
        # A column of names such as "cat.jpg" often goes with a column of the files themselves.
        names = list(filter(self._leads_to_files, names)) or names
        return [name for name in names if name not in self._columns.kept] or names

    def bind(
        self, name: str | None, root: str | None, renamed: Iterable[tuple[str, str]]
    ) -> tuple[MediaColumn, Stamp | None]:
        """Without a `name`, it is the only column that looks right. A driver gives the `root`.

        The stamp is for a table that names files, and changes whenever one of them could have.
        """
        medium, source = self._medium, self._source
        if isinstance(source, MediaSource):
            if source.medium is not medium:
                raise InputError(
                    f"{source.path} has {source.medium.noun}s, but this job is on {self._many}",
                    hint=f"give a folder of {self._many}, or a model for {source.medium.noun}s",
                )
            field = source.field(name or PATH, "text")
            return self._of(field, os.getcwd(), source.renamed), None
        if source.is_blank:
            return self._of(source.field(name or PATH, "text")), None
        if name and root is not None:
            return self._of(self._sample(name)[0], root, dict(renamed)), None
        name = self._named(name) if name else self._only_candidate()
        column, cells = self._column(name), self._first_cells(name)
        told = f"the {self._many} are read from the column {name!r}"
        if not all(map(os.path.isabs, paths_in(cells))):
            told += f", whose paths are relative to {column.root}"
        self._note(told)
        # A table's fingerprint covers the content in it, but not the files that it names.
        return column, None if _has_content(cells) else partial(self._stamp, column)

    def _named(self, given: str) -> str:
        hint = "spell the column as the table does"
        name = match_names([given], self._source.names, hint).get(given, given)
        self._source.require(name)
        if not self._could_hold_files(name) and any(c.shown for c in self._first_cells(name)):
            raise InputError(
                f"column {name!r} of {self._source.path} holds "
                f"neither paths nor {self._many}' bytes",
                hint=f"name another with {self._medium.flag}; {self._source.describe_columns()}",
            )
        return name

    def _only_candidate(self) -> str:
        names, source = self.candidates(), self._source
        source.cells_chose |= len(source.names) > 1
        if not names:
            raise MissingColumnError(
                f"no column of {source.path} starts with {self._many} or their paths",
                hint=f"name it with {self._medium.flag} COLUMN; {source.describe_columns()}",
            )
        if len(names) > 1:
            raise InputError(
                f"the {self._many} could be read from any of the columns {listed(names)}",
                hint=f"choose with {self._medium.flag} {shlex.quote(names[0])}",
            )
        self._columns.check_header()
        return names[0]

    def _column(self, name: str) -> MediaColumn:
        """Paths start at the table's folder, unless more of the first are found from here."""
        folders = [os.path.dirname(os.path.abspath(file)) for file in self._source.files]
        own = os.path.commonpath(folders) if folders else os.getcwd()
        paths = list(paths_in(self._first_cells(name)))

        def found_from(root: str) -> int:
            return sum(os.path.isfile(os.path.join(root, path)) for path in paths)

        return self._of(self._sample(name)[0], max(own, os.getcwd(), key=found_from))

    def _sample(self, name: str) -> tuple[pa.Field, pa.Array]:
        if name not in self._samples:
            field = self._columns.field(name)
            [first] = next(self._source.batches([field]), [pa.nulls(0)])
            first = pa.concat_arrays([first[:_SAMPLE_ROWS]])
            # Some writers of Parquet do not mark text as text.
            text = plain(first) if field.type == pa.binary() else first
            if text.type != first.type and any(
                map(self._medium.has_suffix, text.drop_null().to_pylist())
            ):
                field, first = self._source.field(name, "text"), text
            self._samples[name] = field, first
        return self._samples[name]

    def _first_cells(self, name: str) -> list[Cell]:
        field, first = self._sample(name)
        return self._of(field).cells(first)

    def _could_hold_files(self, name: str) -> bool:
        if self._source.names.count(name) != 1:
            return False
        kind = unwrap(pa.nulls(0, self._columns.field(name).type)).type
        if is_text(kind):
            return not (self._columns.holds_lists(name) or self._columns.starts_empty(name))
        return is_binary(kind) or is_file_struct(kind)

    def _looks_like_files(self, name: str) -> bool:
        if not self._could_hold_files(name):
            return False
        cells = [cell for cell in self._first_cells(name) if cell.shown]
        contents = (cell.file for cell in cells if isinstance(cell.file, bytes))
        named = sum(self._medium.has_suffix(str(cell.shown)) for cell in cells)
        is_struct = is_file_struct(self._sample(name)[0].type)
        return (
            is_struct or any(map(self._medium.starts, contents)) or 2 * named >= max(len(cells), 1)
        )

    def _leads_to_files(self, name: str) -> bool:
        cells = self._column(name).cells(self._sample(name)[1])
        return _has_content(cells) or any(map(os.path.isfile, paths_in(cells)))

    def _stamp(self, column: MediaColumn) -> str:
        batches = self._source.batches([column.field])
        return stamp_files(path for [array] in batches for path in paths_in(column.cells(array)))


def _has_content(cells: Iterable[Cell]) -> bool:
    return any(isinstance(cell.file, bytes) for cell in cells)
