"""Reads and writes CSV.

Every cell is read as text. The parser is the standard library's, in strict mode: Arrow's
takes an unclosed quote as the rest of the file, and fails on cells longer than its blocks.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from shoal.data import json_text
from shoal.data.arrays import from_strings
from shoal.data.sink import Sink, in_slices
from shoal.data.source import MAX_CHARACTERS, Form, Source, in_batches, not_utf8, open_text
from shoal.errors import DataError

_QUOTING = 'put cells that hold commas, quotes or line breaks in quotes, and write " as ""'
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-](?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?\s*")


class CsvSource(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
        self.names = next(self._records(), [])
        if not self.names:
            raise DataError(f"{path} is empty", hint="a CSV file starts with its columns' names")
        if "\0" in "".join(self.names):
            raise not_utf8(path, self.names[0])

    def count_rows(self) -> int:
        return sum(1 for _ in self._records()) - 1

    def field(self, name: str, form: Form) -> pa.Field:
        self.require(name)
        return pa.field(name, pa.string())

    def batches(self, fields: Sequence[pa.Field]) -> Iterator[list[pa.Array]]:
        places = [self.names.index(field.name) for field in fields]
        records = self._records()
        next(records, None)
        rows = ([record[place] for place in places] for record in records)
        for batch in in_batches((row, sum(map(len, row))) for row in rows):
            yield [from_strings(column) for column in zip(*batch, strict=True)]

    def describe_columns(self) -> str:
        described = super().describe_columns()
        if len(self.names) == 1 or not all(self.names):
            return f"{described}; the first line must name the columns, with commas between them"
        return described

    def _records(self) -> Iterator[list[str]]:
        """The header, then each row."""
        self.blank_lines = 0
        with open_text(self.path, newline="") as file:
            reader = csv.reader(file, strict=True)
            width, line = 0, 1
            try:
                for record in reader:
                    width = width or len(record)
                    if not record:
                        self.blank_lines += 1
                    elif len(record) == width:
                        yield record
                    else:
                        raise DataError(
                            f"{self.path}, line {line}: the header has {width} "
                            f"column{'s' * (width > 1)}, but this row has {len(record)}",
                            hint=f"give every row a cell for each column; {_QUOTING}",
                        )
                    line = reader.line_num + 1
            except csv.Error as error:
                problem = str(error).replace("unexpected end of data", "a quote is never closed")
                raise DataError(
                    f"{self.path}, line {line}: {problem}",
                    hint=f"separate cells with commas; {_QUOTING}",
                ) from error


class CsvSink(Sink):
    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        super().__init__(file, schema)
        json_text.check_spellable(schema)
        self._write_rows([list(map(self._guard, schema.names))])

    def write(self, batch: pa.RecordBatch) -> None:
        for part in in_slices(batch):
            self._write_rows(zip(*map(self._cells, self.schema, part.columns), strict=True))

    def _write_rows(self, rows: Iterable[Sequence[str | None]]) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(rows)
        self.file.write(text.getvalue().encode())

    def _cells(self, field: pa.Field, array: pa.Array) -> list[str | None]:
        array = json_text.unwrap(array)
        if pa.types.is_nested(array.type):
            return [None if text == "null" else text for text in json_text.spell(array)]
        texts = json_text.scalar_texts(array)
        if json_text.holds_json(field):
            texts = list(map(json_text.unquote, texts))
        return texts if json_text.is_bare(array.type) else list(map(self._guard, texts))

    def _guard(self, text: str | None) -> str | None:
        """Put an apostrophe before text that a spreadsheet would run as a formula."""
        if text and _FORMULA.match(text) and not _NUMBER.fullmatch(text):
            self.guarded_cells += 1
            return f"'{text}"
        return text
