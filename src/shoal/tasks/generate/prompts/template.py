"""`--template`: words with the names of columns in braces. No other syntax has any meaning."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from shoal.errors import InputError
from shoal.tables.source import brief

BRACES = "name a column as in {body}, and write {{ and }} for a brace itself"
_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]|[^{}]+")


class Filled(NamedTuple):
    """A template's text for one row, and where each cell starts and stops in it."""

    text: str
    cells: list[tuple[int, int]]


class Template:
    def __init__(self, source: str) -> None:
        # Each is some words, or else the name of a column.
        self._parts: list[tuple[str, str | None]] = []
        for match in _PART.finditer(source):
            if match[0] in ("{", "}"):
                raise InputError(f"the template {brief(source)} has a stray {match[0]}", BRACES)
            is_brace = match[0] in ("{{", "}}")
            self._parts.append((match[0][0] if is_brace else match[0], match[1]))
        self.names = tuple(dict.fromkeys(name for _, name in self._parts if name))
        if not self.names:
            raise InputError(f"the template {brief(source)} names no column", BRACES)

    def fill(self, cells: Mapping[str, str]) -> Filled:
        text, places = "", []
        for words, name in self._parts:
            if name:
                places.append((len(text), len(text) + len(cells[name])))
            text += cells[name] if name else words
        return Filled(text, places)
