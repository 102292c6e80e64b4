"""Reads several files as one table, with their columns matched by name."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

import pyarrow as pa
import xxhash

from shoal.data.arrays import from_strings
from shoal.data.readers.numbers import Notation
from shoal.data.source import Form, Source, is_number
from shoal.errors import DataError

_PARTITION = re.compile(r"/([^/=]+)=([^/]*)(?=/)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MOST_LANDMARKS = 1000


class PartsSource(Source):
    """Folders such as `year=2024` below `root` give a column of text, as Spark means them to."""

    def __init__(self, path: str, root: str, parts: list[Source]) -> None:
        super().__init__(path)
        self.files = [file for part in parts for file in part.files]
        # An empty JSON part knows nothing of its columns' types.
        self._parts = [part for part in parts if not part.is_blank] or parts[:1]
        self._constants = [
            {
                unquote(key): None if value == _NULL_PARTITION else unquote(value)
                for key, value in _PARTITION.findall("/" + part.path.removeprefix(root))
                if unquote(key) not in part.names
            }
            for part in self._parts
        ]
        # A column that some part lacks is an error only if it is read.
        first = self._parts[0].names
        others = [name for part in self._parts[1:] for name in part.names]
        others += [name for constants in self._constants for name in constants]
        known = set(first)
        self.names = first + [name for name in dict.fromkeys(others) if name not in known]
        self.index_columns = list({n: n for part in self._parts for n in part.index_columns})
        # The last row of each part, as far as the parts have been counted.
        self._ends: list[int] = []
        self.note(f"{path} has {len(parts):,} parts, from {parts[0].path} to {parts[-1].path}")
        for part in self._parts:
            self._take_notes(part)

    def estimate_rows(self) -> int:
        return sum(part.estimate_rows() for part in self._parts)

    def count_rows(self) -> int:
        return self._end(len(self._parts) - 1)

    def fingerprint(self) -> str:
        stamps = [(part.path, part.fingerprint()) for part in self._parts]
        return xxhash.xxh3_128_hexdigest(ascii(stamps).encode())

    def stamps(self) -> list[str]:
        return [part.fingerprint() for part in self._parts]

    def landmarks(self) -> Sequence[int]:
        found = [0]
        for part in self._parts:
            if not (own := part.landmarks()):
                return ()
            # Any row of an array is a landmark, and a list of them all would be long.
            before, inner = found[-1], own[1 : -1 : 1 + len(own) // _MOST_LANDMARKS]
            found += [before + rows for rows in (*inner, own[-1]) if rows]
        return found

    def place(self, row: int) -> str:
        at = bisect_left(self._ends, row)
        while at < len(self._parts) - 1 and self._end(at) < row:
            at += 1
        at = min(at, len(self._parts) - 1)
        return self._parts[at].place(row - self._end(at - 1))

    def field(self, name: str, form: Form) -> pa.Field:
        self.require(name)
        fields = [
            pa.field(name, pa.string()) if name in constants else part.field(name, form)
            for part, constants in zip(self._parts, self._constants, strict=True)
        ]
        try:
            schemas = [pa.schema([field]) for field in fields]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0)
        except pa.ArrowException as error:
            other = next(at for at, field in enumerate(fields) if field.type != fields[0].type)
            raise DataError(
                f"column {name!r} is {fields[0].type} in {self._parts[0].path}, "
                f"but {fields[other].type} in {self._parts[other].path}",
                hint="give the column one type in every part",
            ) from error

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        for part, constants in zip(self._parts, self._constants, strict=True):
            for field in fields:
                if part.names and field.name not in constants:
                    part.require(field.name)
        self.blank_lines = 0
        for at, (part, constants) in enumerate(zip(self._parts, self._constants, strict=True)):
            before = self._end(at - 1)
            if skip > before and self._end(at) <= skip:
                continue
            stored = [field for field in fields if field.name not in constants]
            done = max(0, skip - before)
            part.tolerant = self.tolerant
            for arrays in part.batches(stored or [part.field(part.names[0], "typed")], done):
                self.bad_rows |= {before + row: why for row, why in part.bad_rows.items()}
                part.bad_rows.clear()
                self._take_notes(part)
                count, read = len(arrays[0]), iter(arrays)
                done += count
                yield [
                    _repeated(constants[f.name], count, f) if f.name in constants else next(read)
                    for f in fields
                ]
            self.blank_lines += part.blank_lines
            if len(self._ends) == at:
                self._ends.append(before + done)

    def _end(self, at: int) -> int:
        while len(self._ends) <= at:
            self._ends.append(sum(self._ends[-1:]) + self._parts[len(self._ends)].count_rows())
        return self._ends[at] if at >= 0 else 0

    def _take_notes(self, part: Source) -> None:
        """Parts are mostly alike, so a finding is noted only for the first that has it."""
        for note in part.notes:
            finding = note.removeprefix(part.path)
            if not any(known.endswith(finding) for known in self.notes):
                self.notes.append(note)


def _repeated(value: str | None, count: int, field: pa.Field) -> pa.Array:
    texts = pa.repeat(from_strings([value])[0], count)
    return Notation().read(texts, field.type)[0] if is_number(field.type) else texts
