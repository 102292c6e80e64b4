"""The table as a worker sees it, who may have no way to open the real one."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, get_args

import pyarrow as pa

from shoal.errors import DataError
from shoal.job.resume.checkpoint import from_arrow, to_arrow
from shoal.job.setup import Setup
from shoal.tables.source import Form, Source

# More than the binding of columns to inputs looks at.
_FIRST_ROWS = 128


def columns_of(setup: Setup) -> pa.Schema:
    """Those read and those written, on which a worker and its driver must agree."""
    return pa.schema([*setup.feeder.reads, *setup.schema])


def outline(source: Source, used: Iterable[pa.Field]) -> tuple[dict[str, Any], list[pa.Buffer]]:
    """All that a job's set-up asks of a table, as a message's head and bodies."""
    unique = [name for name, count in Counter(source.names).items() if count == 1]
    chosen = list(dict.fromkeys(field.name for field in used))
    typed = list(dict.fromkeys([*unique, *chosen]))
    fields = {
        form: _fields(source, typed if form == "typed" else chosen, form) for form in get_args(Form)
    }
    try:
        first = _first_rows(source, fields["typed"])
    except DataError:  # The fault may lie in a column that nothing needs.
        first = _readable(source, [each for each in fields["typed"] if each.name in chosen])
        if first:
            first += _readable(source, [f for f in fields["typed"] if f.name not in chosen])
    head = {
        "path": source.path,
        "names": source.names,
        "index_columns": source.index_columns,
        "is_blank": source.is_blank,
        "tolerant": source.tolerant,
        "has_members": source.has_members,
    }
    schemas = [pa.schema(own).serialize() for own in fields.values()]
    return head, [*schemas, *map(to_arrow, first)]


class ProxySource(Source):
    """Made from an `outline`. It gives the table's first rows until it is told to `hold` others."""

    def __init__(self, head: dict[str, Any], bodies: Sequence[Any]) -> None:
        super().__init__(head["path"])
        self.names, self.index_columns = head["names"], head["index_columns"]
        self.is_blank, self.tolerant = head["is_blank"], head["tolerant"]
        self.has_members = head["has_members"]
        forms = get_args(Form)
        self._fields = {
            form: {field.name: field for field in pa.ipc.read_schema(pa.py_buffer(body))}
            for form, body in zip(forms, bodies, strict=False)
        }
        self._first = {
            name: column
            for batch in map(from_arrow, bodies[len(forms) :])
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
        }
        self._held: Iterator[list[pa.Array]] | None = None

    def hold(self, batches: Iterator[list[pa.Array]], bad_rows: dict[int, str]) -> None:
        """These are what the next call of `batches` gives, whatever it asks for."""
        self._held, self.bad_rows = batches, bad_rows

    def estimate_rows(self) -> int:
        return len(next(iter(self._first.values()), ()))

    def fingerprint(self) -> str:
        return self.path

    def field(self, name: str, form: Form) -> pa.Field:
        if name not in self._fields[form]:
            raise DataError(f"cannot read column {name!r} of {self.path}", self.describe_columns())
        return self._fields[form][name]

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        held, self._held = self._held, None
        if held is not None:
            return held
        if not self._first:
            return iter(())
        if missing := [field.name for field in fields if field.name not in self._first]:
            raise DataError(f"cannot read column {missing[0]!r} of {self.path}")
        return iter([[self._first[field.name] for field in fields]])


def _fields(source: Source, names: Iterable[str], form: Form) -> list[pa.Field]:
    found = []
    for name in names:
        with suppress(DataError):
            found.append(source.field(name, form))
    return found


def _readable(source: Source, fields: Sequence[pa.Field]) -> list[pa.RecordBatch]:
    found = []
    for field in fields:
        with suppress(DataError):
            found += _first_rows(source, [field])
    return found


def _first_rows(source: Source, fields: Sequence[pa.Field]) -> list[pa.RecordBatch]:
    if not fields or not (columns := next(source.batches(fields), None)):
        return []
    names = [field.name for field in fields]
    return [pa.RecordBatch.from_arrays([column[:_FIRST_ROWS] for column in columns], names)]
