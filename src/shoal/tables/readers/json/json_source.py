"""Reads JSON Lines, and JSON arrays an element at a time.

A key may first appear, or change its type, in any row, so the file is read once for its columns
before it is read for its rows.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.errors import DataError
from shoal.tables import json_text
from shoal.tables.arrays import from_numbers, from_strings
from shoal.tables.readers.json.numbers import Spelled, as_written, parse_float
from shoal.tables.readers.json.types import JsonType
from shoal.tables.readers.numbers import Notation
from shoal.tables.readers.text import MAX_RECORD_BYTES, TextSource
from shoal.tables.source import BATCH_BYTES, BATCH_ROWS, ZERO_IF_ABSENT, Form, brief, is_number
from shoal.tables.storage.files import File
from shoal.tables.table_options import AS_SAVED, TableOptions

MAX_NESTING = 64
MAX_KEYS = 100_000
# The column of an array whose elements are not objects.
VALUES = "values"

_BLOCK_BYTES = 1 << 18
_TELLING_ELEMENTS = 16
_SPACE = re.compile(r"[ \t\r\n]*")
# A float holds any number of 15 digits, unless its exponent is extreme.
_LONG_NUMBER = re.compile(rb"\d(?:[\d.]{15}|[eE][+-]?\d{3})")
_SHAPE = 'give an object for each row, such as {"id": 1, "text": "..."}, one a line or in an array'


class _Record(NamedTuple):
    line: int
    size: int
    members: dict[str, Any]
    fault: str | None = None


class JsonSource(TextSource):
    def __init__(
        self,
        file: File,
        is_array: bool,
        types: dict[str, JsonType],
        options: TableOptions = AS_SAVED,
    ) -> None:
        """The parts of one table share their `types`."""
        super().__init__(file, options.encoding)
        self._notation = Notation.given(options.decimal)
        self._is_array, self.has_members = is_array, True
        self._types = types
        self._rows = 0
        self._knows_digits = False
        # The first row that cannot be read. Whether that stops the job is not yet known.
        self._fault: tuple[int, str] | None = None
        first = islice(self._elements(_QUICK) if is_array else (), _TELLING_ELEMENTS)
        # Among objects, anything else would pass for a row in which every value is missing.
        self._has_objects = any(isinstance(value, dict) for _, value, _ in first)
        last_line = 0
        for record in self._records(_QUICK):
            self._rows += 1
            last_line = record.line
            if record.fault and not self._fault:
                self._fault = self._rows, record.fault
            if self._fault and not self._types and self._rows > BATCH_ROWS:
                break
            self._survey(record.members)
        self.blank_lines = 0 if is_array else last_line - self._rows
        self.names = list(self._types)
        self.is_blank = not self._rows
        if self._fault and not self.names:
            self.refuse_row(*self._fault, _SHAPE)

    def estimate_rows(self) -> int:
        return self._rows

    def place(self, row: int) -> str:
        # A whole array may be on one line.
        return f"element {row} on {super().place(row)}" if self._is_array else super().place(row)

    def row_lines(self) -> Iterator[NDArray[np.int64]]:
        rows = self._elements(_QUICK) if self._is_array else self._texts()
        lines = (line for line, *_ in rows)
        while len(run := np.fromiter(islice(lines, BATCH_ROWS), np.int64)):
            yield run

    def field(self, name: str, form: Form) -> pa.Field:
        if self.is_blank:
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
        if form == "exact" and seen.may_have_fractions() and not self._knows_digits:
            parts: Sequence[JsonSource] = self.siblings
            for part in parts or [self]:
                part._survey_digits()
        kind = seen.arrow_type()
        if kind is None or (form == "verbatim" and kind != pa.string()):
            return json_text.json_field(name)
        return pa.field(name, kind)

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        if self._fault and not self.tolerant:
            self.refuse_row(*self._fault, _SHAPE)
        wanted = [(each.name, 0 if each.metadata == ZERO_IF_ABSENT else None) for each in fields]
        rows: list[list[Any]] = []
        size = 0
        as_text = (self._types.get(field.name) for field in fields if field.type == pa.string())
        is_spelled = any(seen and seen.may_have_fractions() for seen in as_text)
        records = self._records(_FAITHFUL if is_spelled else _QUICK, skip)
        for row, record in enumerate(records, skip + 1):
            if record.fault:
                self.refuse_row(row, record.fault, _SHAPE)
            rows.append([record.members.get(*each) for each in wanted])
            size += record.size
            if len(rows) == BATCH_ROWS or size >= BATCH_BYTES:
                yield self._columns(fields, rows)
                rows, size = [], 0
        if rows:
            yield self._columns(fields, rows)

    def _columns(self, fields: Sequence[pa.Field], rows: list[list[Any]]) -> list[pa.Array]:
        columns = zip(fields, zip(*rows, strict=True), strict=True)
        return [to_array(field, values, self._notation) for field, values in columns]

    def _survey(self, members: dict[str, Any]) -> None:
        for name, value in members.items():
            if name not in self._types:
                if len(self._types) == MAX_KEYS:
                    raise DataError(
                        f"{self.path} has more than {MAX_KEYS:,} different keys",
                        hint='put keys that vary in an object of their own, such as {"counts": {}}',
                    )
                self._types[name] = JsonType()
            self._types[name].add(value)

    def _survey_digits(self) -> None:
        """Finds the numbers that no float holds. That is slow, and only a kept column minds."""
        self._knows_digits = True
        if any(map(_LONG_NUMBER.search, self.blocks(_BLOCK_BYTES, b"\n\r,"))):
            for record in self._records(_FAITHFUL):
                self._survey(record.members)

    def _records(self, decoder: json.JSONDecoder, skip: int = 0) -> Iterator[_Record]:
        if self._is_array:
            for line, value, text in islice(self._elements(decoder), skip, None):
                yield _element(line, value, text, self._has_objects)
            return
        for line, text in islice(self._texts(), skip, None):
            try:
                value = decoder.decode(text)
                if not isinstance(value, dict):
                    raise ValueError(f"{brief(text.strip())} is not an object")
                yield _Record(line, len(text), _checked(value, text))
            except (ValueError, RecursionError) as error:
                yield _Record(line, len(text), {}, _describe(error))

    def _texts(self) -> Iterator[tuple[int, str]]:
        """Each line that is not blank, with its number."""
        line = 1
        for block in self.blocks(_BLOCK_BYTES):
            # Among lines that end in LF, a CR is a space, as it is anywhere in JSON.
            if b"\r" in block and (b"}\r{" in block or b"\n" not in block.rstrip()):
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if not block.isspace():
                lines = enumerate(block.decode().split("\n"), line)
                yield from (each for each in lines if each[1].strip())
            line += block.count(b"\n")

    def _elements(self, decoder: json.JSONDecoder) -> Iterator[tuple[int, Any, str]]:
        """Each element's line, value and text."""
        window = _Window(self.blocks(_BLOCK_BYTES, b"\n,"))
        try:
            window.expect("[")
            if window.peek() == "]":
                window.expect("]")
            else:
                while True:
                    window.peek()
                    yield window.line, *window.value(decoder)
                    if window.expect(",]") == "]":
                        break
            if window.peek():
                raise ValueError("more text follows the array")
        except (ValueError, RecursionError) as error:
            # Nothing marks where the next element starts, so no job can go on.
            is_syntax = isinstance(error, json.JSONDecodeError)
            problem = f"not valid JSON ({getattr(error, 'msg', '')})"
            raise DataError(
                f"line {window.line} of {self.path}: {problem if is_syntax else _describe(error)}",
                hint=_SHAPE,
            ) from error


class _Window:
    """The unread part of a long JSON text, of which little is in memory."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def expect(self, allowed: str) -> str:
        found = self.peek()
        if not found or found not in allowed:
            wanted = " or ".join(map(repr, allowed))
            raise ValueError(f"expected {wanted}, but found {repr(found) if found else 'the end'}")
        self._at += 1
        return found

    def value(self, decoder: json.JSONDecoder) -> tuple[Any, str]:
        """The next value and its text. Blocks end at commas or lines, so none splits a number."""
        while True:
            try:
                value, end = decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.pos >= len(self._text) or error.msg.startswith("Unterminated")
                if len(self._text) - self._at > MAX_RECORD_BYTES:
                    raise ValueError(f"a row is longer than {MAX_RECORD_BYTES >> 20} MiB") from None
                # Some versions of Python blame the last comma for what is missing after it.
                if not (is_cut or not self._text[error.pos + 1 :].strip()) or not self._extend():
                    raise
            else:
                text = self._text[self._at : end]
                self._advance(end)
                return value, text

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _extend(self) -> bool:
        """Read at least as much again as is in hand, so that retries take linear time."""
        rest = self._text[self._at :]
        more = b"".join(islice(self._blocks, 1 + len(rest) // _BLOCK_BYTES))
        self._text, self._at = rest + more.decode(), 0
        return bool(more)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {brief(key)} appears twice")
    return members


_QUICK = json.JSONDecoder(object_pairs_hook=_unique_keys)
_FAITHFUL = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=parse_float)


def _element(line: int, value: Any, text: str, among_objects: bool) -> _Record:
    if among_objects and not isinstance(value, dict):
        return _Record(line, len(text), {}, f"{brief(text)} is not an object")
    members = value if isinstance(value, dict) else {} if value is None else {VALUES: value}
    try:
        return _Record(line, len(text), _checked(members, text))
    except (ValueError, RecursionError) as error:
        return _Record(line, len(text), {}, _describe(error))


def _checked(members: dict[str, Any], text: str) -> dict[str, Any]:
    if text.count("[") + text.count("{") > MAX_NESTING:
        level: list[Any] = [members]
        for _ in range(MAX_NESTING):
            inside = (each.values() if isinstance(each, dict) else each for each in level)
            level = [item for items in inside for item in items if isinstance(item, dict | list)]
        if level:
            raise RecursionError
    if "\\ud" in text or "\\uD" in text:
        json_text.quote(members).encode()  # Fails on half of a surrogate pair.
    return members


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON at character {error.pos + 1} ({error.msg})"
    if isinstance(error, UnicodeEncodeError):
        return f"{error.object[error.start]!r} is half of a character"
    if isinstance(error, RecursionError):
        return f"the nesting is too deep: more than {MAX_NESTING} levels"
    return str(error)


def to_array(field: pa.Field, values: Sequence[Any], notation: Notation) -> pa.Array:
    if json_text.holds_json(field):
        return from_strings(list(map(_spell, values)))
    if field.type != pa.string() and not is_number(field.type):
        return pa.array(values, field.type)
    if field.type == pa.string():
        return from_strings([each if isinstance(each, str) else _spell(each) for each in values])
    if field.type == pa.float64() and set(map(type, values)) <= {float, Spelled, int, type(None)}:
        with suppress(OverflowError):
            return from_numbers(np.array(values, float), np.array([x is not None for x in values]))
    # By way of text, which spells every number exactly and leaves a misfit for the caller to find.
    is_flag = field.type == pa.bool_()
    texts = [
        None if each is None else str(int(each) if type(each) is bool and not is_flag else each)
        for each in values
    ]
    # --decimal is for numbers in strings. JSON's own have a point.
    is_quoted = all(each is None or isinstance(each, str) for each in values)
    return (notation if is_quoted else Notation()).read(from_strings(texts), field.type)[0]


def _spell(value: Any) -> str | None:
    text = as_written(value)
    return None if text == "null" else text
