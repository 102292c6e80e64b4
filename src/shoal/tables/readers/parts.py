"""Reads several files as one table, with their columns matched by name."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa
import xxhash

from shoal.base.plurals import counted
from shoal.errors import DataError
from shoal.tables.arrays import from_strings
from shoal.tables.conversions import by_leaves, cast, cast_exactly, decoded_type
from shoal.tables.readers.levels import merged_levels, with_enough_codes
from shoal.tables.readers.numbers import Notation
from shoal.tables.source import Form, Source, is_number
from shoal.tables.storage.files import REQUEST_BYTES

_PARTITION = re.compile(r"/([^/=]+)=([^/]*)(?=/)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MOST_LANDMARKS = 1000


class PartsSource(Source):
    """Folders such as `year=2024` below `root` give a column of text, as Spark means them to."""

    def __init__(self, path: str, root: str, parts: list[Source]) -> None:
        super().__init__(path)
        self.files = [file for part in parts for file in part.files]
        # An empty JSON part knows nothing of its columns' types.
        self.parts = [part for part in parts if not part.is_blank] or parts[:1]
        self._constants = [
            {
                unquote(key): None if value == _NULL_PARTITION else unquote(value)
                for key, value in _PARTITION.findall("/" + part.path.removeprefix(root))
                if unquote(key) not in part.names
            }
            for part in self.parts
        ]
        # A column that some part lacks is an error only if it is read.
        first = self.parts[0].names
        others = [name for part in self.parts[1:] for name in part.names]
        others += [name for constants in self._constants for name in constants]
        known = set(first)
        self.names = first + [name for name in dict.fromkeys(others) if name not in known]
        self.index_columns = list({n: n for part in self.parts for n in part.index_columns})
        self.has_members = any(part.has_members for part in parts)
        weakest = max(self.parts, key=lambda part: part.has_weak_header)
        self.guessed_header, self.has_weak_header = weakest.guessed_header, weakest.has_weak_header
        # The last row of each part, as far as the parts have been counted.
        self._ends: list[int] = []
        self._exact_types: dict[str, pa.DataType | None] = {}
        span = f", from {parts[0].path} to {parts[-1].path}" if len(parts) > 1 else ""
        self.note(f"{path} has {counted(len(parts), 'part')}{span}")
        for part in self.parts:
            self._take_notes(part)

    def estimate_rows(self) -> int:
        return sum(part.estimate_rows() for part in self.parts)

    def count_rows(self) -> int:
        return self._end(len(self.parts) - 1)

    def fingerprint(self) -> str:
        stamps = [(part.path, part.fingerprint()) for part in self.parts]
        return xxhash.xxh3_128_hexdigest(ascii(stamps).encode())

    def stamps(self) -> list[str]:
        return [part.fingerprint() for part in self.parts]

    def landmarks(self) -> Sequence[int]:
        # Opening a small object fetches all of it, and each worker would open them all.
        files = [getattr(part, "file", None) for part in self.parts]
        if all(file and file.is_remote and file.size <= REQUEST_BYTES for file in files):
            return ()
        found = [0]
        for part in self.parts:
            if not (own := part.landmarks()):
                return ()
            # Any row of an array is a landmark, and a list of them all would be long.
            before, inner = found[-1], own[1 : -1 : 1 + len(own) // _MOST_LANDMARKS]
            found += [before + rows for rows in (*inner, own[-1]) if rows]
        return found

    def most_bytes(self, names: Sequence[str], start: int, stop: int) -> float:
        total = 0.0
        for at, part in enumerate(self.parts):
            first, last = self._end(at - 1), self._end(at)
            if first >= stop:
                break
            if last > start:
                own = [name for name in names if name in part.names]
                total += part.most_bytes(own, max(start, first) - first, min(stop, last) - first)
        return total

    def levels(self, name: str) -> pa.Array | None:
        found = [part.levels(name) for part in self.parts if name in part.names]
        if not (known := [each for each in found if each is not None]):
            return None
        levels = merged_levels(known, self.field(name, "typed").type)
        # Where no part has them all, nothing says in which order they go.
        return next((each for each in known if len(each) == len(levels)), levels.sort())

    def place(self, row: int) -> str:
        at = bisect_left(self._ends, row)
        while at < len(self.parts) - 1 and self._end(at) < row:
            at += 1
        at = min(at, len(self.parts) - 1)
        return self.parts[at].place(row - self._end(at - 1))

    def field(self, name: str, form: Form) -> pa.Field:
        field = self._common_field(name, form)
        return with_enough_codes(field, self) if form == "exact" else field

    def _common_field(self, name: str, form: Form) -> pa.Field:
        self.require(name)
        fields = [
            pa.field(name, pa.string()) if name in constants else part.field(name, form)
            for part, constants in zip(self.parts, self._constants, strict=True)
        ]
        kinds = list(dict.fromkeys(field.type for field in fields))
        unified = _unified(fields) or _unified([f.with_type(decoded_type(f.type)) for f in fields])
        if unified and (len(kinds) == 1 or form in ("typed", "text")):
            return unified
        if unified and name not in self._exact_types:
            # The widest type may still round, as a float does a long integer.
            both_signs = [pa.decimal128(20)] if all(map(pa.types.is_integer, kinds)) else []
            candidates = dict.fromkeys([unified.type, *kinds, *both_signs])
            self._exact_types[name] = next((k for k in candidates if self._holds(k, fields)), None)
        if unified and (kind := self._exact_types[name]) is not None:
            return unified.with_type(kind)
        typed = [
            (f.type, p.path) for f, p in zip(fields, self.parts, strict=True) if f.type != pa.null()
        ]
        first, other = typed[0], next((each for each in typed if each[0] != typed[0][0]), typed[-1])
        raise DataError(
            f"column {name!r} is {first[0]} in {first[1]}, but {other[0]} in {other[1]}, "
            "and no type holds all of its values",
            hint="give the column one type in every part",
        )

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        for part, constants in zip(self.parts, self._constants, strict=True):
            for field in fields:
                if part.names and field.name not in constants:
                    part.require(field.name)
        self.blank_lines = 0
        for at, (part, constants) in enumerate(zip(self.parts, self._constants, strict=True)):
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

    def _holds(self, kind: pa.DataType, fields: Sequence[pa.Field]) -> bool:
        """Whether this type takes every value unchanged. `fields` are the column in each part."""
        with suppress(pa.ArrowException):
            for part, field in zip(self.parts, fields, strict=True):
                if field.type != kind and field.name in part.names:
                    for [array] in part.batches([field]):
                        by_leaves(array, kind, cast_exactly)
            return True
        return False

    def _end(self, at: int) -> int:
        while len(self._ends) <= at:
            self._ends.append(sum(self._ends[-1:]) + self.parts[len(self._ends)].count_rows())
        return self._ends[at] if at >= 0 else 0

    def _take_notes(self, part: Source) -> None:
        """Parts are mostly alike, so a finding is noted only for the first that has it."""
        for note in part.notes:
            finding = note.removeprefix(part.path)
            if not any(known.endswith(finding) for known in self.notes):
                self.notes.append(note)


def _unified(fields: Sequence[pa.Field]) -> pa.Field | None:
    with suppress(pa.ArrowException):
        schemas = [pa.schema([field]) for field in fields]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    return None


def _repeated(value: str | None, count: int, field: pa.Field) -> pa.Array:
    texts = pa.repeat(from_strings([value])[0], count)
    return (
        Notation().read(texts, field.type)[0] if is_number(field.type) else cast(texts, field.type)
    )
