"""Finds the columns that prompts are made from, and reads each row's content from them."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from shoal.errors import DataError, InputError, MissingColumnError
from shoal.tables import json_text
from shoal.tables.arrays import is_list, is_text
from shoal.tables.names import column_named
from shoal.tables.source import Source
from shoal.tasks.generate.options import GenerateOptions
from shoal.tasks.generate.prompts.encoder import Content
from shoal.tasks.generate.prompts.template import BRACES, Template
from shoal.tasks.task import Request
from shoal.tasks.text.columns import text_fields
from shoal.tasks.text.options import TextOptions

_USUAL_NAME = "messages"


class PromptColumns:
    """One of texts or of conversations, or those of a `template`."""

    def __init__(self, request: Request) -> None:
        words, source = request.options[GenerateOptions].template, request.source
        named = request.options[TextOptions].text
        self.template = None if words is None else Template(words)
        self.has_messages = self._spells_messages = False
        if self.template and named:
            raise InputError("--text and --template both make the prompt", "leave out --text")
        if self.template:
            self.fields = [_template_field(source, name) for name in self.template.names]
            return
        names = [column_named(name, source) for name in named] or source.names
        talks = [name for name in names if _holds_messages(source, name, is_named=bool(named))]
        self.has_messages = len(talks) == 1 and len(named) < 2
        if self.has_messages and not named and source.names[1:]:
            request.note(f"the messages are read from the column {talks[0]!r}")
        self.fields = (
            [source.field(talks[0], "typed")] if self.has_messages else text_fields(request)
        )
        if self.fields[1:]:
            both = " ".join(f"{{{field.name}}}" for field in self.fields)
            raise InputError("a prompt is one text, not a pair", f"join them: --template {both!r}")
        # A CSV file can hold conversations only as JSON.
        may_chat = request.options[GenerateOptions].chat is not False
        self._spells_messages = may_chat and self.fields[0].name == _USUAL_NAME

    def contents(self, columns: Sequence[pa.Array]) -> list[Content | None]:
        """A row with a null, or with an empty text for its whole prompt, has none."""
        if self.template:
            rows = zip(*map(_as_text, columns), strict=True)
            names, fill = self.template.names, self.template.fill
            return [None if None in x else fill(dict(zip(names, x, strict=True))) for x in rows]
        cells: list[Any] = columns[0].to_pylist()
        if json_text.holds_json(self.fields[0]):
            cells = [cell and json.loads(cell) for cell in cells]
        elif self._spells_messages and not self.has_messages:
            cells = [cell and _messages_or_text(cell) for cell in cells]
        return [None if cell == "" else cell for cell in cells]


def _messages_or_text(cell: str) -> Content:
    with suppress(ValueError, RecursionError):
        found = json.loads(cell)
        if isinstance(found, list) and any(isinstance(x, dict) and "role" in x for x in found):
            return found
    return cell


def _holds_messages(source: Source, name: str, *, is_named: bool) -> bool:
    if source.names.count(name) != 1 or _text_field(source, name):
        return False
    field = source.field(name, "typed")
    if json_text.holds_json(field):  # Its rows are of several forms.
        return is_named or name == _USUAL_NAME or len(source.names) == 1
    kind = field.type.value_type if is_list(field.type) else pa.null()
    return bool(pa.types.is_struct(kind) and (is_named or "role" in kind.names))


def _template_field(source: Source, name: str) -> pa.Field:
    column = column_named(name, source)
    if column not in source.names and not source.is_blank:
        raise MissingColumnError(
            f"the template has {{{name}}}, but {source.path} has no such column",
            hint=f"{BRACES}; {source.describe_columns()}",
        )
    return _text_field(source, column) or source.field(column, "typed")


def _text_field(source: Source, name: str) -> pa.Field | None:
    try:
        return source.field(name, "text")
    except DataError:
        return None


def _as_text(column: pa.Array) -> list[Any]:
    """As a CSV file would have each cell."""
    if is_text(column.type):
        return list(column.to_pylist())
    if not pa.types.is_nested(column.type):
        return json_text.scalar_texts(json_text.unwrap(column))
    return [None if each == "null" else each for each in json_text.spell(column)]
