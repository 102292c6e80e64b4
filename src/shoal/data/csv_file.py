"""Writes CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import pyarrow as pa

from shoal.data import json_text
from shoal.data.sink import Sink, in_slices

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-](?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?\s*")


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
