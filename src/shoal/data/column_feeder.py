"""Feeds each of a model's inputs from one column."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.data import json_text
from shoal.data.arrays import is_list, is_text
from shoal.data.feeder import Prepared, Tensors
from shoal.data.source import brief
from shoal.errors import DataError, UnsupportedError
from shoal.model.signature import NodeArg, numpy_dtype

# Sizes feeds: a row of this many numbers is taken to cost as much as one token.
_VALUES_PER_TOKEN = 128


class ColumnFeeder:
    def __init__(self, inputs: Sequence[NodeArg], fields: Sequence[pa.Field]) -> None:
        self.reads = list(fields)
        self._inputs = [_Input(arg, field) for arg, field in zip(inputs, fields, strict=True)]

    def prepare(self, columns: Sequence[pa.Array], first_row: int) -> Prepared:
        pairs = [
            (each, each.parse(column, first_row))
            for each, column in zip(self._inputs, columns, strict=True)
        ]
        lengths = np.stack([_lengths(array) for _, array in pairs])
        kind = np.unique(lengths, axis=1, return_inverse=True)[1].reshape(-1) + 1
        work = np.max([each.work(n) for each, n in zip(self._inputs, lengths, strict=True)], axis=0)

        def feed(rows: NDArray[np.intp]) -> Tensors:
            return {
                each.arg.name: each.tensor(array.take(rows), rows + first_row)
                for each, array in pairs
            }

        return Prepared(kind, np.maximum(work, 1), feed)

    def example(self) -> Tensors:
        return {each.arg.name: each.example() for each in self._inputs}

    def remarks(self) -> list[str]:
        return []


class _Input:
    """One input, and the conversion of its column."""

    def __init__(self, arg: NodeArg, field: pa.Field) -> None:
        dtype = numpy_dtype(arg)
        if dtype is None:
            raise UnsupportedError(
                f"the model's input {arg.name!r} is {arg.type}, which cannot be read from a table",
                hint="call the model from Python, with shoal.InferenceSession",
            )
        self.arg = arg
        self._field = field
        self._dtype = dtype
        self._sizes = [n if isinstance(n, int) and n >= 0 else None for n in arg.shape[1:]]
        self._values = math.prod(size or 1 for size in self._sizes)

    def example(self) -> NDArray[Any]:
        shape = [1, *(size or 1 for size in self._sizes)]
        return np.full(shape, "a" if self._dtype.kind == "O" else 0, self._dtype)

    def work(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._dtype.kind in "iu":  # These may be token ids.
            return lengths
        values = lengths * self._values if self._sizes[:1] == [None] else self._values
        return np.maximum(lengths, values) // _VALUES_PER_TOKEN

    def parse(self, array: pa.Array, first_row: int) -> pa.Array:
        """The column, with cells of text read as JSON lists where the model wants lists."""
        array = json_text.unwrap(array)
        if not is_text(array.type):
            return array
        texts = array.to_pylist()
        if self._dtype.kind == "O" or not (self._sizes and (texts[0] or "").startswith("[")):
            if json_text.holds_json(self._field):
                return pa.array(map(json_text.unquote, texts), pa.string())
            return array
        lists = []
        for row, text in enumerate(texts, first_row):
            try:
                lists.append(json.loads(text))
            except (ValueError, TypeError, RecursionError) as error:
                raise self._misfit(row, text) from error
        try:
            return pa.array(lists)
        except (pa.ArrowException, OverflowError) as error:
            raise DataError(
                f"column {self._field.name!r} does not hold lists of one type: {error}",
                hint=self._wanted(),
            ) from error

    def tensor(self, array: pa.Array, rows: NDArray[np.intp]) -> NDArray[Any]:
        try:
            return self._convert(array)
        except (pa.ArrowException, ValueError) as error:
            for place, row in enumerate(rows):
                try:
                    self._convert(array.slice(place, 1))
                except (pa.ArrowException, ValueError):
                    raise self._misfit(row, array[place].as_py()) from error
            raise DataError(
                f"column {self._field.name!r} holds nested lists of different shapes, "
                f"from row {rows[0]} on",
                hint="give the inner lists of every row the same lengths",
            ) from error

    def _convert(self, array: pa.Array) -> NDArray[Any]:
        shape = [len(array)]
        while is_list(array.type) and not array.null_count:
            (length,) = np.unique(_lengths(array))  # Fails on a ragged list.
            shape.append(int(length))
            array = array.flatten()
        kind = array.type
        if array.null_count or not (is_text(kind) or json_text.is_bare(kind)):
            raise ValueError("not values")
        if self._dtype.kind != "O":
            # Rounding is expected of a float, but an integer must be exact.
            array = array.cast(pa.from_numpy_dtype(self._dtype), safe=self._dtype.kind != "f")
        elif is_text(kind) or pa.types.is_integer(kind):
            array = array.cast(pa.string())
        else:
            raise ValueError("no single spelling as text")
        tensor: NDArray[Any] = array.to_numpy(zero_copy_only=False, writable=True)
        return tensor.reshape(shape[0], *self._fit(shape[1:]))

    def _fit(self, shape: list[int]) -> list[int]:
        """A row's shape as the model wants it. A scalar or a flat list may fill a fixed shape."""
        if not self.arg.shape:  # The rank is not declared.
            return shape
        if len(shape) == len(self._sizes):
            if all(size in (None, n) for size, n in zip(self._sizes, shape, strict=True)):
                return shape
        elif len(shape) <= 1 and math.prod(shape) == self._values:
            return [size or 1 for size in self._sizes]
        raise ValueError("wrong shape")

    def _misfit(self, row: int, value: object) -> DataError:
        found = "an empty cell" if value in (None, "") else brief(value)
        return DataError(
            f"row {row}, column {self._field.name!r}: {found} does not fit the model",
            hint=self._wanted(),
        )

    def _wanted(self) -> str:
        element = "text" if self._dtype.kind == "O" else self._dtype.name
        each = f"a list of shape {self.arg.shape[1:]}" if self._values > 1 else "a value"
        return f"the input {self.arg.name!r} takes {each} in every row, as {element}"


def _lengths(array: pa.Array) -> NDArray[np.int64]:
    if not is_list(array.type):
        return np.ones(len(array), np.int64)
    return np.asarray(pc.list_value_length(array).fill_null(0), np.int64)
