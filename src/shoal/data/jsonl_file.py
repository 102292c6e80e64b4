"""Reads and writes JSON Lines.

A key may first appear, or change its type, on any line, so the file is read once for its
columns before it is read for its rows.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from shoal.data import json_text
from shoal.data.arrays import from_strings
from shoal.data.json_types import JsonType
from shoal.data.sink import Sink, in_slices
from shoal.data.source import MAX_CHARACTERS, Form, Source, brief, in_batches, open_text
from shoal.errors import DataError


class JsonlSource(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._types: dict[str, JsonType] = {}
        self._rows = 0
        for record, _ in self._records():
            self._rows += 1
            for name, value in record.items():
                if name not in self._types:
                    self._types[name] = JsonType()
                self._types[name].add(value)
        self.names = list(self._types)

    def count_rows(self) -> int:
        return self._rows

    def field(self, name: str, form: Form) -> pa.Field:
        if not self._rows:  # An empty file has every column that might be asked of it.
            return pa.field(name, pa.string())
        self.require(name)
        seen = self._types[name]
        if form == "text":
            if seen.is_nested():
                raise DataError(
                    f"column {name!r} of {self.path} holds lists or objects, not text",
                    hint=f"name a column of text; {self.describe_columns()}",
                )
            return pa.field(name, pa.string())
        kind = seen.arrow_type()
        if kind is None or (form == "verbatim" and kind != pa.string()):
            return json_text.json_field(name)
        return pa.field(name, kind)

    def batches(self, fields: Sequence[pa.Field]) -> Iterator[list[pa.Array]]:
        names = [field.name for field in fields]
        rows = (([record.get(name) for name in names], size) for record, size in self._records())
        for batch in in_batches(rows):
            yield list(map(_to_array, fields, zip(*batch, strict=True)))

    def _records(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Each line's object, with the line's length."""
        self.blank_lines = 0
        with open_text(self.path, newline="\n") as file:
            lines = iter(lambda: file.readline(MAX_CHARACTERS + 1), "")
            for number, line in enumerate(lines, 1):
                if line.isspace():
                    self.blank_lines += 1
                    continue
                try:
                    record = _parse(line)
                except (ValueError, RecursionError) as error:
                    raise DataError(
                        f"{self.path}, line {number}: {_describe(error)}",
                        hint="JSON Lines has one whole object on each line, "
                        'such as {"id": 1, "text": "..."}',
                    ) from error
                yield record, len(line)


class JsonlSink(Sink):
    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        super().__init__(file, schema)
        json_text.check_spellable(schema)

    def write(self, batch: pa.RecordBatch) -> None:
        keys = list(map(json_text.quote, self.schema.names))
        for part in in_slices(batch):
            columns = [
                [text or "null" for text in array.to_pylist()]
                if json_text.holds_json(field)
                else json_text.spell(array)
                for field, array in zip(self.schema, part.columns, strict=True)
            ]
            lines = (json_text.spell_object(keys, row) + "\n" for row in zip(*columns, strict=True))
            self.file.write("".join(lines).encode())


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {brief(key)} appears twice")
    return members


_decode = json.JSONDecoder(object_pairs_hook=_unique_keys).decode


def _parse(line: str) -> dict[str, Any]:
    if len(line) > MAX_CHARACTERS:
        raise ValueError(f"the line is longer than {MAX_CHARACTERS:,} characters")
    record = _decode(line)
    if not isinstance(record, dict):
        raise ValueError(f"{brief(line.strip())} is not an object")
    if "\\ud" in line or "\\uD" in line:
        json_text.quote(record).encode()  # Fails on half of a surrogate pair.
    return record


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON at character {error.pos + 1} ({error.msg})"
    if isinstance(error, UnicodeEncodeError):
        return f"{error.object[error.start]!r} is half of a character"
    return "the nesting is too deep" if isinstance(error, RecursionError) else str(error)


def _to_array(field: pa.Field, values: Sequence[Any]) -> pa.Array:
    if json_text.holds_json(field):
        return from_strings(list(map(_spell, values)))
    if field.type == pa.string():
        return from_strings(
            [value if isinstance(value, str) else _spell(value) for value in values]
        )
    return pa.array(values, field.type)


def _spell(value: Any) -> str | None:
    """A value as strict JSON. Python writes NaN for a missing value, so that is null."""
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return None
    text = json_text.quote(value)
    if "NaN" in text or "Infinity" in text:
        return json_text.quote(json.loads(text, parse_constant=lambda _: None))
    return text
