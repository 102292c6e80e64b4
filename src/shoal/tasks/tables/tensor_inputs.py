"""Makes a tensor input from columns of single values, or from one column of lists."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.model.signature import NodeArg
from shoal.tables import json_text
from shoal.tables.arrays import (
    from_numbers,
    from_strings,
    is_list,
    is_text,
    null_places,
    to_numbers,
)
from shoal.tables.source import is_number
from shoal.tasks.feeder import Remark, Use
from shoal.tasks.tables.categories import Encoded, Reader
from shoal.tasks.tables.cells import Faults, Places, convert, distinct, parse, plain

# Sizes feeds: a row of this many numbers is taken to cost as much as one token.
VALUES_PER_TOKEN = 128
# Numbers keep their spelling, so that the model's type decides how they are read.
_decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode
_FLAT_LIST = r'^\s*\[\s*[^\[\]"\s][^\[\]"]*\]\s*$'


@dataclass(frozen=True)
class Batch:
    """One input for a batch of rows, with the faults of each column that it reads.

    Where rows differ in shape, `kind` tells the shapes apart. `work` is a row's cost in tokens.
    """

    take: Callable[[Places], Any]
    faults: list[Faults]
    work: NDArray[np.int64] | int
    kind: NDArray[np.int64] | None = None


class Input(Protocol):
    arg: NodeArg
    reads: list[pa.Field]

    def prepare(self, columns: Sequence[pa.Array]) -> Batch: ...

    def example(self) -> Any: ...

    def remarks(self) -> list[Remark]: ...


def row_sizes(arg: NodeArg) -> list[int | None]:
    return [n if isinstance(n, int) and n >= 0 else None for n in arg.shape[1:]]


def row_width(arg: NodeArg) -> int | None:
    """How many values a row has, if that is fixed."""
    sizes = [size for size in row_sizes(arg) if size is not None]
    return math.prod(sizes) if len(sizes) == len(arg.shape) - 1 else None


def fit(arg: NodeArg, shape: Sequence[int]) -> list[int] | None:
    """A row's shape as the model wants it. A scalar or a flat list may fill a fixed shape."""
    sizes = row_sizes(arg)
    if not arg.shape:  # The rank is not declared.
        return list(shape)
    if len(shape) == len(sizes):
        agrees = all(size in (None, n) for size, n in zip(sizes, shape, strict=True))
        return list(shape) if agrees else None
    filled = [size or 1 for size in sizes]
    return filled if len(shape) <= 1 and math.prod(shape) == math.prod(filled) else None


class MatrixInput:
    """A value from each column. `use` tells what the model does with the column at a place.

    The places that hold categories have `readers` of their own.
    """

    def __init__(
        self, arg: NodeArg, dtype: np.dtype[Any], reads: list[pa.Field], use: Callable[[int], Use]
    ) -> None:
        self.arg, self.reads = arg, reads
        self.dtype, self._use = dtype, use
        shape = fit(arg, [len(reads)] if len(reads) > 1 else [])
        assert shape is not None, "the binding counts the columns"
        self._shape = shape
        self.readers = _encoded(map(use, range(len(reads))), dtype, self.label)

    def label(self, place: int) -> str:
        return f"column {self.reads[place].name!r}"

    def prepare(self, columns: Sequence[pa.Array]) -> Batch:
        # Held by column, and turned one feed at a time, which stays within the cache.
        # Columns a power of two apart would all fall on the same cache lines.
        size = len(columns[0])
        table = np.empty((len(columns), size | 16), self.dtype)[:, :size]
        faults: list[Faults] = [[]] * len(columns)
        for place in self._fill_at_once(columns, table):
            cells = unquoted(columns[place], self.reads[place])
            if place in self.readers:
                faults[place] = self.readers[place].convert(cells, table[place])
            else:
                faults[place] = convert(cells, table[place], partial(self._use, place))

        def take(rows: Places) -> NDArray[Any]:
            return table[:, _as_slice(rows)].T.copy().reshape(len(rows), *self._shape)

        return Batch(take, faults, len(columns) // VALUES_PER_TOKEN)

    def _fill_at_once(self, columns: Sequence[pa.Array], table: NDArray[Any]) -> Iterable[int]:
        """Convert many short columns of numbers as one. Returns the places that are left to do."""
        is_wide = len(columns) > len(columns[0]) and self.dtype.kind != "O"
        if not is_wide or len(set(map(type, columns))) > 1 or not is_number(columns[0].type):
            return range(len(columns))
        cells = parse(pa.concat_arrays(columns), self.dtype)
        with np.errstate(over="ignore"):
            table[:] = cells.values.reshape(table.shape)
        odd = np.concatenate([cells.empty, *(places for places, _ in cells.faults)])
        is_left = ~np.isfinite(table).all(axis=1)
        is_left[odd // table.shape[1]] = True
        if self.dtype.kind == "f":
            table[np.divmod(cells.empty, table.shape[1])] = np.nan
            gapped = np.flatnonzero(is_left & ~np.isinf(table).any(axis=1)).tolist()
            is_left[gapped] = [self._use(place).nan != "handled" for place in gapped]
        is_left[list(self.readers)] = True
        return list(np.flatnonzero(is_left).tolist())

    def example(self) -> NDArray[Any]:
        row = np.full(len(self.reads), "a" if self.dtype.kind == "O" else 0, self.dtype)
        for place in self.readers:
            if known := self._use(place).categories:
                row[place] = min(known)
        return row.reshape(1, *self._shape)

    def remarks(self) -> list[Remark]:
        return [remark for reader in self.readers.values() for remark in reader.remarks()]


@dataclass(frozen=True)
class Lists:
    """A column's innermost values. Row i has `shapes[i]`, and its own start at `edges[i]`.

    A shape that has fewer axes than others ends in -1s.
    """

    values: pa.Array
    edges: NDArray[np.int64]
    shapes: NDArray[np.int64]
    faults: Faults

    def rows_of(self, places: Places) -> Places:
        return self.edges.searchsorted(places, "right") - 1


class ListInput:
    """A list from each cell, nested or flat. In a column of text the lists are JSON.

    `use` is that of any item, and `uses` are those of each place, where the model tells them apart.
    """

    def __init__(
        self,
        arg: NodeArg,
        dtype: np.dtype[Any],
        field: pa.Field,
        use: Callable[[], Use],
        uses: Iterable[Use],
    ) -> None:
        self.arg, self.reads = arg, [field]
        self.dtype, self._use = dtype, use
        self.readers = _encoded(uses, dtype, self.label)

    def label(self, place: int) -> str:
        return f"item {place} of column {self.reads[0].name!r}"

    def prepare(self, columns: Sequence[pa.Array]) -> Batch:
        column = plain(columns[0])
        lists = _from_json(column, self.dtype) if is_text(column.type) else _from_arrow(column)
        flat = np.empty(len(lists.values), self.dtype)
        inner = self._convert(lists, flat)
        faults = [(null_places(column), "empty, and the model needs a list"), *lists.faults]

        if (lists.shapes == lists.shapes[:1]).all():
            shapes, kind = lists.shapes[:1], np.zeros(len(column), np.int64)
        else:
            shapes, kind = np.unique(lists.shapes, axis=0, return_inverse=True)
        fitted = []
        for number, padded in enumerate(shapes.tolist()):
            shape = [size for size in padded if size >= 0]
            fitted.append(fit(self.arg, shape))
            if fitted[-1] is None:
                found = f"a list of shape {shape}" if shape else "no list"
                reason = f"{found}, and the model takes shape {self.arg.shape[1:]}"
                faults.append((np.flatnonzero(kind == number), reason))
        faults += [(lists.rows_of(at), f"a list with an item that is {why}") for at, why in inner]
        sizes = np.diff(lists.edges)

        def take(rows: Places) -> NDArray[Any]:
            shape, run = fitted[kind[rows[0]]], _as_slice(rows)
            assert shape is not None
            if isinstance(run, slice):
                values = flat[lists.edges[run.start] : lists.edges[run.stop]].copy()
            else:
                values = flat[lists.edges[rows, None] + np.arange(sizes[rows[0]])]
            return values.reshape(len(rows), *shape)

        may_be_ids = self.dtype in (np.int32, np.int64) and len(self.arg.shape) < 3
        work = sizes if may_be_ids else sizes // VALUES_PER_TOKEN
        return Batch(take, [faults], work, kind if len(shapes) > 1 else None)

    def _convert(self, lists: Lists, flat: NDArray[Any]) -> Faults:
        faults = convert(lists.values, flat, self._use)
        for place, reader in self.readers.items():
            items = lists.edges[:-1][np.diff(lists.edges) > place] + place
            values = np.empty(len(items), self.dtype)
            own = reader.convert(lists.values.take(from_numbers(items)), values)
            flat[items] = values
            faults = [(np.setdiff1d(at, items), why) for at, why in faults if len(at)]
            faults += [(items[at], why) for at, why in own]
        return faults

    def example(self) -> NDArray[Any]:
        # An open size of 1 would pass for a fixed one in the outputs.
        shape = [1, *(size or 2 for size in row_sizes(self.arg))]
        return np.full(shape, "a" if self.dtype.kind == "O" else 0, self.dtype)

    def remarks(self) -> list[Remark]:
        return [remark for reader in self.readers.values() for remark in reader.remarks()]


def unquoted(column: pa.Array, field: pa.Field) -> pa.Array:
    """In a column of mixed JSON values, a string's own text."""
    if not json_text.holds_json(field) or not is_text(column.type):
        return column
    codes, texts = distinct(column)
    return from_strings(list(map(json_text.unquote, texts))).take(from_numbers(codes))


def _encoded(
    uses: Iterable[Use], dtype: np.dtype[Any], label: Callable[[int], str]
) -> dict[int, Reader]:
    return {
        place: Encoded(label(place), use)
        for place, use in enumerate(uses)
        if (use.categories or use.blank is not None) and dtype.kind in "Ofi"
    }


def list_lengths(array: pa.Array) -> NDArray[np.int64]:
    import pyarrow.compute as pc

    lengths = to_numbers(pc.list_value_length(array)).astype(np.int64)
    lengths[null_places(array)] = 0
    return lengths


def _as_slice(rows: Places) -> slice | Places:
    return slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows


def _from_arrow(array: pa.Array) -> Lists:
    count, axes, faults = len(array), [], []
    edges = np.arange(count + 1)
    while is_list(array.type):
        lengths = list_lengths(array)
        owners = np.arange(count).repeat(np.diff(edges))
        axes.append(np.zeros(count, np.int64))
        axes[-1][owners] = lengths
        faults.append((owners[lengths != axes[-1][owners]], "lists of unequal lengths"))
        edges = np.concatenate([[0], lengths.cumsum()])[edges]
        array = array.flatten()
    return Lists(array, edges, np.array(axes, np.int64).reshape(len(axes), count).T, faults)


def _from_json(array: pa.Array, dtype: np.dtype[Any]) -> Lists:
    import pyarrow.compute as pc  # Slow to import, and columns of numbers never need it.

    if dtype.kind != "O" and pc.all(pc.match_substring_regex(array, _FLAT_LIST)).as_py():
        return _from_arrow(pc.split_pattern(pc.utf8_trim(array, "[] \t\r\n"), ","))
    shapes, values, broken = [], [], []
    for row, text in enumerate(array.to_pylist()):
        try:
            nested = np.array(_decode(text or ""), object)
            items = [_spelled(item) for item in nested.reshape(-1).tolist()]
        except (ValueError, RecursionError):
            nested, items = np.empty(0), []
            broken.append(row)
        shapes.append(nested.shape)
        values += items
    rank = max(map(len, shapes))
    return Lists(
        from_strings(values),
        np.cumsum([0, *map(math.prod, shapes)]),
        np.array([(*shape, *[-1] * (rank - len(shape))) for shape in shapes], np.int64),
        [(np.array(broken, np.intp), "not a JSON list of values, or of lists of equal length")],
    )


def _spelled(item: object) -> str | None:
    if isinstance(item, list | dict):
        raise ValueError("not a single value")
    return None if item is None else whole_text(item)


def whole_text(item: object) -> str:
    """A JSON string, number or boolean as text. Fails on half of a surrogate pair."""
    return item.encode().decode() if isinstance(item, str) else json.dumps(item)
