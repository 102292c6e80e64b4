"""Makes a map input from columns, as a matrix with a column for each of the model's keys.

Whatever holds the maps is first taken apart into pairs of a name and a value. The model's keys
then say what a pair means: `age` is a number under its own name, and `city` with the text `rome`
is a 1 under `city=rome`. Python sees only the distinct names and categories.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.model.signature import NodeArg
from shoal.runtime.boundary import maps
from shoal.tables import json_text
from shoal.tables.arrays import (
    from_numbers,
    from_strings,
    is_list,
    is_text,
    null_places,
    to_numbers,
)
from shoal.tables.source import ZERO_IF_ABSENT, listed
from shoal.tasks.feeder import MOST_REPORTED, NULL_CATEGORIES, Remark, Use, at_least
from shoal.tasks.tables.categories import Lookup
from shoal.tasks.tables.cells import Faults, Places, distinct, parse, plain
from shoal.tasks.tables.tensor_inputs import VALUES_PER_TOKEN, Batch, list_lengths, whole_text

_decode = json.JSONDecoder(
    object_pairs_hook=tuple, parse_float=str, parse_int=str, parse_constant=str
).decode
_INTEGER = re.compile(r"-?\d{1,18}", re.ASCII)


@dataclass(frozen=True)
class _Pairs:
    """Pair i belongs to `rows[i]`, which ascend, and has the name `names[codes[i]]`."""

    rows: Places
    codes: NDArray[Any]
    names: Sequence[str]
    values: pa.Array

    def only(self, chosen: NDArray[np.bool_]) -> "_Pairs":
        if chosen.all():
            return self
        values = self.values.filter(from_numbers(chosen))
        return _Pairs(self.rows[chosen], self.codes[chosen], self.names, values)


# Rows in ascending order, with a column of the matrix and a value for each.
_Entries = tuple[Places, NDArray[np.int64], NDArray[Any]]


class Vocabulary:
    """A model's keys, as text. A model without any takes whatever integers it is given."""

    def __init__(self, edge: maps.MapConverter) -> None:
        self._keys = edge.keys
        self._places = {} if isinstance(edge.keys, range) else _places_of(edge.keys or ())
        makes_flags = edge.value_dtype.kind != "O"
        # The names of the columns of text that its keys were made from, with their categories.
        self.categorical: dict[str, list[str]] = {}
        for key in self._places if makes_flags else ():
            for sign in re.finditer("=", key):
                self.categorical.setdefault(key[: sign.start()], []).append(key[sign.end() :])
        self._lookups: dict[str, Lookup] = {}

    def category(self, name: str, text: str) -> str:
        """A cell as the model spells it. An empty one is '' unless it has learned another name."""
        known = self.categorical[name]
        if name not in self._lookups:
            self._lookups[name] = Lookup(known)
        if (at := self._lookups[name].place(text)) is not None:
            return known[at]
        if not self._lookups[name].is_missing(text):
            return text
        return self.null(name)

    def null(self, name: str) -> str:
        return next((each for each in NULL_CATEGORIES if f"{name}={each}" in self._places), "")

    def place(self, name: str) -> int | None:
        if self._places or not _INTEGER.fullmatch(name):
            return self._places.get(name)
        return int(name) if self._keys is None or int(name) in self._keys else None

    @property
    def names(self) -> list[str]:
        """The columns of a table that would supply all its keys."""
        flags = bool(self.categorical)
        return list(dict.fromkeys(key.partition("=")[0] if flags else key for key in self._places))


class MapInput:
    """`names` has the name of each column's pairs, or None for a column that holds whole maps.

    With `sparse`, a null in an ordinary column is a key that the row lacks, not a missing number,
    unless the source tells the two apart.
    """

    def __init__(
        self,
        arg: NodeArg,
        edge: maps.MapConverter,
        reads: list[pa.Field],
        names: Sequence[str | None],
        use: Callable[[int], Use],
        *,
        sparse: bool,
    ) -> None:
        self.arg, self.reads = arg, reads
        self._keys, self._dtype = edge.keys, edge.value_dtype
        self._names, self._use, self._sparse = names, use, sparse
        self._vocabulary = Vocabulary(edge)
        self._blank = "" if self._dtype.kind == "O" else 0
        self._unused: dict[str, None] = {}
        self._left_out: set[int] = set()
        # A key that the model lists twice gets its value twice.
        first = {} if isinstance(edge.keys, range) else _places_of(edge.keys or ())
        repeats = first and len(first) < len(edge.keys or ())
        self._spread = [first[str(key)] for key in edge.keys or ()] if repeats else None

    def prepare(self, columns: Sequence[pa.Array]) -> Batch:
        size = len(columns[0])
        entries: list[_Entries] = []
        faults: list[Faults] = [[] for _ in columns]
        for column, field, name, own in zip(columns, self.reads, self._names, faults, strict=True):
            if name is None:
                pairs = _of_maps(plain(column), own)
            elif json_text.holds_json(field):
                cells = self._with_blanks(name, column, json.dumps)
                pairs = [_of_json(cells, own, name)]
            else:
                column = self._with_blanks(name, plain(column), str)
                pairs = _of_column(name, column, np.arange(size))
            sparse = name is None or (self._sparse and field.metadata != ZERO_IF_ABSENT)
            for each in pairs:
                entries += self._entries(each, own, sparse=sparse)
        if self._keys is None:
            return self._ranked(entries, faults, size)
        keys = self._keys
        return Batch(
            lambda rows: maps.MapColumns(keys, self._table(entries, rows, len(keys))),
            faults,
            len(keys) // VALUES_PER_TOKEN,
        )

    def _with_blanks(self, name: str, column: pa.Array, spell: Callable[[str], str]) -> pa.Array:
        """Among categories a null is the one learned for it, or else the empty one."""
        if name in self._vocabulary.categorical and is_text(column.type) and column.null_count:
            return column.fill_null(from_strings([spell(self._vocabulary.null(name))])[0])
        return column

    def example(self) -> maps.MapColumns:
        keys = self._keys or range(len(self.reads))
        return maps.MapColumns(keys, self._table([], np.arange(1), len(keys)))

    def remarks(self) -> list[Remark]:
        remarks = {}
        if self._unused:
            remarks["unused keys"] = (
                f"{at_least(len(self._unused), 'key')} that the model never uses "
                f"in {self.arg.name!r}: {listed(list(self._unused))}"
            )
        if self._left_out:
            keys = [self._keys[at] if self._keys else at for at in sorted(self._left_out)]
            remarks["empty cells"] = (
                f"empty cells left {listed(keys)} out of some rows' {self.arg.name!r}; the model "
                "does not handle missing values there, and takes an absent key as 0"
            )
        return [
            Remark(f"{kind} of {self.arg.name}", words, is_omission=True)
            for kind, words in remarks.items()
        ]

    def _entries(self, pairs: _Pairs, faults: Faults, *, sparse: bool) -> Iterator[_Entries]:
        vocabulary = self._vocabulary
        categorical = np.array([name in vocabulary.categorical for name in pairs.names], bool)
        places = [vocabulary.place(name) for name in pairs.names]
        is_key = np.array([place is not None for place in places], bool)
        given = to_numbers(pairs.values.is_valid())
        is_flag = categorical[pairs.codes] & given
        if not (is_text(pairs.values.type) or json_text.is_bare(pairs.values.type)):
            faults.append((pairs.rows[is_flag], "not a number or text"))
            is_flag[:] = False
        if is_flag.any():
            found = self._flag_places(pairs.only(is_flag), is_key)
            is_flag[is_flag] = found >= 0
            yield pairs.rows[is_flag], found[found >= 0], np.ones(is_flag.sum(), np.int8)
        strangers = pairs.codes[~(categorical | is_key)[pairs.codes] & given]
        self._report([pairs.names[code] for code in np.unique(strangers)[:MOST_REPORTED]])

        pairs = pairs.only(is_key[pairs.codes] & ~is_flag & (given | (not sparse)))
        columns = np.array([place or 0 for place in places], np.int64)[pairs.codes]
        cells = parse(pairs.values, self._dtype)
        with np.errstate(over="ignore"):
            values = cells.values.astype(self._dtype)
        either = categorical[pairs.codes]
        for at, reason in cells.faults:
            # Under a name that has categories too, other text is one that the model never saw.
            faults.append((pairs.rows[at[~either[at]]], reason))
            values[at] = self._blank
        values[cells.empty] = self._blank
        if self._dtype.kind == "f":
            self._mark_missing(values, cells.empty, columns)
            odd = np.flatnonzero(~np.isfinite(values))
            reason = "not a finite number, and the model does not handle missing values there"
            misread = self._where(columns[odd], lambda use: use.nan == "misread")
            faults.append((pairs.rows[odd[misread]], reason))
            odd = odd[np.isinf(values[odd])]
            misread = self._where(columns[odd], lambda use: use.misreads_infinity)
            faults.append((pairs.rows[odd[misread]], f"out of range for {self._dtype}"))
        elif self._dtype.kind != "O":
            self._left_out.update(np.unique(columns[cells.empty]).tolist())
        yield pairs.rows, columns, values

    def _mark_missing(self, values: NDArray[Any], empty: Places, columns: NDArray[Any]) -> None:
        handled = self._where(columns[empty], lambda use: use.nan == "handled")
        values[empty[handled]] = np.nan
        self._left_out.update(np.unique(columns[empty[~handled]]).tolist())

    def _where(self, columns: NDArray[np.int64], test: Callable[[Use], bool]) -> NDArray[np.bool_]:
        """Whether the model's use of each of these columns passes the test."""
        unique, codes = np.unique(columns, return_inverse=True)
        return np.array([test(self._use(column)) for column in unique.tolist()], bool)[codes]

    def _flag_places(self, pairs: _Pairs, is_key: NDArray[np.bool_]) -> NDArray[np.int64]:
        """The place of each pair's `name=value`, or -1."""
        value_codes, values = distinct(pairs.values.cast(pa.string()))
        both, codes = np.unique(
            pairs.codes * np.int64(len(values)) + value_codes, return_inverse=True
        )
        places, unused = [], []
        for name_code, value_code in (divmod(each, len(values)) for each in both.tolist()):
            value = self._vocabulary.category(pairs.names[name_code], values[value_code])
            key = f"{pairs.names[name_code]}={value}"
            place = self._vocabulary.place(key)
            places.append(-1 if place is None else place)
            if place is None and value != "" and not (is_key[name_code] and _is_number(value)):
                unused.append(key)
        self._report(unused)
        return np.array(places, np.int64)[codes]

    def _report(self, keys: Sequence[str]) -> None:
        if len(self._unused) < MOST_REPORTED:
            self._unused |= dict.fromkeys(keys)

    def _table(self, entries: Sequence[_Entries], rows: Places, width: int) -> NDArray[Any]:
        """Made for one feed at a time, since a wide matrix is far larger than its entries."""
        unique, order = np.unique(rows, return_inverse=True)
        first, stop = unique[0], unique[-1] + 1
        # Entries of the rows in between go to a spare last row.
        slots = np.full(stop - first, len(unique))
        slots[unique - first] = np.arange(len(unique))
        table = np.full((len(unique) + 1, width + 1), self._blank, self._dtype)
        for owners, columns, values in entries:
            a, b = owners.searchsorted([first, stop])
            table[slots[owners[a:b] - first], columns[a:b].clip(max=width)] = values[a:b]
        return table[order, :width] if self._spread is None else table[:, self._spread][order]

    def _ranked(self, entries: list[_Entries], faults: list[Faults], size: int) -> Batch:
        """Each row's own values, in the order of their keys."""
        none = (np.zeros(0, np.intp), np.zeros(0, np.int64), np.zeros(0, self._dtype))
        rows, keys, values = map(np.concatenate, zip(none, *entries, strict=True))
        order, counts = np.lexsort((keys, rows)), np.bincount(rows, minlength=size)
        ranks = np.arange(len(rows)) - (counts.cumsum() - counts)[rows[order]]
        ranked = [(rows[order], ranks, values[order])]

        def take(chosen: Places) -> maps.MapColumns:
            width = counts[chosen[0]]
            return maps.MapColumns(range(width), self._table(ranked, chosen, width))

        return Batch(take, faults, counts // VALUES_PER_TOKEN, counts)


def _places_of(keys: Sequence[Any]) -> dict[str, int]:
    return {str(key): place for place, key in enumerate(keys)}


def _is_number(value: object) -> bool:
    try:
        float(str(value))
    except ValueError:
        return False
    return True


def _of_column(name: str, column: pa.Array, rows: Places) -> list[_Pairs]:
    return _flattened(_Pairs(rows, np.zeros(len(rows), np.int32), [name], column))


def _flattened(pairs: _Pairs) -> list[_Pairs]:
    """A list of categories gives a pair for each."""
    values = plain(pairs.values)
    if not is_list(values.type) or not is_text(values.type.value_type):
        return [_Pairs(pairs.rows, pairs.codes, pairs.names, values)]
    lengths = list_lengths(values)
    rows, codes = pairs.rows.repeat(lengths), pairs.codes.repeat(lengths)
    return [_Pairs(rows, codes, pairs.names, plain(values.flatten()))]


def _of_maps(column: pa.Array, faults: Faults) -> list[_Pairs]:
    rows, kind = np.arange(len(column)), column.type
    faults.append((null_places(column), "empty, and the model needs a map"))
    if pa.types.is_struct(kind):
        members = zip(kind.names, column.flatten(), strict=True)
        return [pairs for name, member in members for pairs in _of_column(name, member, rows)]
    if pa.types.is_map(kind):
        lists = column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        keys, values = lists.flatten().flatten()
        codes, names = distinct(plain(keys))
        return _flattened(
            _Pairs(rows.repeat(list_lengths(lists)), codes, [*map(str, names)], values)
        )
    if is_text(kind):
        return [_of_json(column, faults)]
    faults.append((rows, "not a map"))
    return []


def _of_json(column: pa.Array, faults: Faults, name: str | None = None) -> _Pairs:
    """From objects, or with a `name` from the values of that one member."""
    counts, names, values, broken = [], [], [], []
    for row, text in enumerate(column.to_pylist()):
        try:
            decoded = _decode(text or "null")
            members = list(_members(decoded if name is None else ((name, decoded),)))
        except (ValueError, RecursionError):
            members = []
            broken.append(row)
        counts.append(len(members))
        names += [key for key, _ in members]
        values += [value for _, value in members]
    wanted = "a JSON object of numbers and text" if name is None else "a number or text"
    faults.append((np.array(broken, np.intp), f"not {wanted}"))
    codes, unique = distinct(from_strings(names))
    return _Pairs(np.arange(len(column)).repeat(counts), codes, unique, from_strings(values))


def _members(decoded: object) -> Iterator[tuple[str, str]]:
    if not isinstance(decoded, tuple):
        raise ValueError("not an object")
    for name, value in decoded:
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, list | tuple):
                raise ValueError("not a single value")
            if item is not None:
                yield whole_text(name), whole_text(item)
