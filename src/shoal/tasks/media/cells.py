"""What a column's cells say about files: paths, encoded bytes, or a struct of the two."""

import base64
import dataclasses
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shoal.tables.json_text import unwrap
from shoal.tables.media import Medium
from shoal.tasks.tables.tensor_inputs import unquoted

_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]+://|data:", re.IGNORECASE)
_PACKING = re.compile(r"\Adata:[^,]*;base64,|\s+")


@dataclass(frozen=True)
class Cell:
    """`file` is a file's path or its content. Without one, `fault` says why."""

    shown: str | None
    file: str | bytes | None = None
    fault: str = ""


@dataclass(frozen=True)
class MediaColumn:
    """Relative paths start at `root`. `renamed` has the true paths that text cannot hold.

    `supplied` has, by its path, a file's content or the reason for which there is none.
    If it `is_inline`, text is a file's content in base64, and no cell leads to a path.
    """

    medium: Medium
    field: pa.Field
    root: str = ""
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    supplied: dict[str, bytes | str] = dataclasses.field(default_factory=dict)
    is_inline: bool = False

    def cells(self, array: pa.Array) -> list[Cell]:
        return list(map(self._cell, unwrap(unquoted(array, self.field)).to_pylist()))

    def _cell(self, value: Any) -> Cell:
        name, content = (value, None) if isinstance(value, str) else (None, value)
        if isinstance(value, dict):  # As the datasets library stores a file.
            name, content = value.get("path"), value.get("bytes")
        if isinstance(content, bytes):
            return Cell(str(name or f"{len(content):,} bytes"), content)
        if self.is_inline and isinstance(text := content or name, str) and text:
            return self._decoded(text)
        if content is not None or not isinstance(name, str | None):
            return Cell(str(value), fault=f"neither {self.medium.one}'s path nor its bytes")
        if not name:
            return Cell(name, fault=f"no {self.medium.noun}")
        if _ADDRESS.match(name):
            return Cell(name, fault=f"an address, and shoal reads only local {self.medium.noun}s")
        path = self._path(name)
        found = self.supplied.get(path)
        return (
            Cell(name, fault=found)
            if isinstance(found, str)
            else Cell(name, path if found is None else found)
        )

    def _decoded(self, text: str) -> Cell:
        try:
            content = base64.b64decode(_PACKING.sub("", text), validate=True)
        except ValueError:
            return Cell(
                text, fault=f"not {self.medium.one} in base64, and no path or address is read"
            )
        return Cell(f"{len(content):,} bytes", content)

    def _path(self, name: str) -> str:
        if name in self.renamed or name.isascii():
            return os.path.join(self.root, self.renamed.get(name, name))
        # macOS stores an accent apart from its letter, and takes either spelling for the other.
        spellings = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
        paths = [os.path.join(self.root, os.fsdecode(each.encode())) for each in spellings]
        return next(filter(os.path.lexists, paths), paths[0])


def paths_in(cells: Iterable[Cell]) -> Iterator[str]:
    return (cell.file for cell in cells if isinstance(cell.file, str))


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_file_struct(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and {each.name for each in kind} == {"bytes", "path"}
