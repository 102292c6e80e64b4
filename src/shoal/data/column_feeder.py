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
from shoal.data.text_feeder import mask_input
from shoal.errors import DataError, UnsupportedError
from shoal.model.signature import NodeArg, numpy_dtype

# Sizes feeds: a row of this many numbers is taken to cost as much as one token.
_VALUES_PER_TOKEN = 128


class ColumnFeeder:
    def __init__(self, inputs: Sequence[NodeArg], fields: Sequence[pa.Field]) -> None:
        self.reads = list(fields)
        self._inputs = [_Input(arg, field) for arg, field in zip(inputs, fields, strict=True)]
        self._mask = mask_input(inputs)

    def prepare(self, columns: Sequence[pa.Array], first_row: int, *, trim: bool) -> Prepared:
        pairs = [
            (each, each.parse(column, first_row))
            for each, column in zip(self._inputs, columns, strict=True)
        ]
        counts = [_counts(array) for _, array in pairs]
        work = np.max([each.work(n[-1]) for each, n in zip(self._inputs, counts, strict=True)], 0)
        sizes = np.concatenate(counts)
        if trim:
            mask = next(array for each, array in pairs if each.arg.name == self._mask)
            # Where a row's lists differ in length, the model is left to object.
            agree = (sizes == sizes[0]).all(axis=0)
            work = np.where(agree, _unpadded_lengths(mask), sizes.max(axis=0))
        kind = np.unique(np.vstack([work, sizes]), axis=1, return_inverse=True)[1].reshape(-1) + 1

        def feed(rows: NDArray[np.intp]) -> Tensors:
            tensors = {
                each.arg.name: each.tensor(array.take(rows), rows + first_row)
                for each, array in pairs
            }
            if not trim:
                return tensors
            return {name: tensor[:, : work[rows[0]]].copy() for name, tensor in tensors.items()}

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

    def work(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        may_be_ids = self._dtype.kind == "i" and self._dtype.itemsize >= 4 and len(self._sizes) < 2
        return values if may_be_ids else values // _VALUES_PER_TOKEN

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


def _counts(array: pa.Array) -> NDArray[np.int64]:
    """How many items each row has, at each depth of its lists."""
    counts, edges = [], np.arange(len(array) + 1)
    while is_list(array.type):
        edges = np.concatenate([[0], _lengths(array).cumsum()])[edges]
        counts.append(np.diff(edges))
        array = array.flatten()
    return np.stack(counts or [np.diff(edges)])


def _unpadded_lengths(masks: pa.Array) -> NDArray[np.int64]:
    """The number of ones in each mask that is ones and then zeros. Others keep their length."""
    lengths = _lengths(masks)
    if not is_list(masks.type) or not json_text.is_bare(masks.type.value_type):
        return lengths
    values = masks.flatten().to_numpy(zero_copy_only=False)
    rows = np.arange(len(masks)).repeat(lengths)
    places = np.arange(len(values)) - (lengths.cumsum() - lengths)[rows]
    ones = np.bincount(rows[values == 1], minlength=len(masks))
    strays = np.bincount(rows[values != (places < ones[rows])], minlength=len(masks))
    return np.where((ones > 0) & (strays == 0), ones, lengths)


def _lengths(array: pa.Array) -> NDArray[np.int64]:
    if not is_list(array.type):
        return np.ones(len(array), np.int64)
    return np.asarray(pc.list_value_length(array).fill_null(0), np.int64)
