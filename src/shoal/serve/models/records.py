"""Rows of JSON that are parsed already, as a table for a binding that knows its columns."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from shoal.errors import DataError
from shoal.tables.readers.json.json_source import to_array
from shoal.tables.readers.numbers import Notation
from shoal.tables.source import ZERO_IF_ABSENT, Form, Source

Record = dict[str, Any]

REQUEST = "the request"
# While a batch is prepared, no other request's rows run.
_BATCH_ROWS, _BATCH_CHARACTERS = 256, 256 << 10


class Records(Source):
    """With `has_ids`, each cell is a list of token ids, whatever its field says."""

    def __init__(self, records: Sequence[Record], *, has_ids: bool = False) -> None:
        super().__init__(REQUEST)
        self._records, self._has_ids = records, has_ids
        self.is_untrusted = True

    def estimate_rows(self) -> int:
        return len(self._records)

    def fingerprint(self) -> str:
        raise AssertionError("no job resumes a request")

    def field(self, name: str, form: Form) -> pa.Field:
        return pa.field(name, pa.string())

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        texts = [field.name for field in fields if field.type == pa.string()]
        start, size = skip, 0
        for stop, record in enumerate(self._records[skip:], skip + 1):
            size += sum(len(cell) for cell in map(record.get, texts) if isinstance(cell, str))
            if stop in (len(self._records), start + _BATCH_ROWS) or size > _BATCH_CHARACTERS:
                yield [self._column(field, self._records[start:stop]) for field in fields]
                start, size = stop, 0

    def _column(self, field: pa.Field, records: Sequence[Record]) -> pa.Array:
        name, absent = field.name, 0 if field.metadata == ZERO_IF_ABSENT else None
        values = [record.get(name, absent) for record in records]
        try:
            if self._has_ids:
                return pa.array(values, pa.list_(pa.int32()))
            return to_array(field, values, Notation())
        except (pa.ArrowException, OverflowError) as error:
            raise DataError(f"cannot read column {name!r} of {self.path}: {error}") from None
