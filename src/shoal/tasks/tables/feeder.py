"""Feeds a model's inputs from a table's columns, and sets aside the rows that do not fit."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.tables import json_text
from shoal.tables.arrays import from_numbers, is_text
from shoal.tables.source import Source
from shoal.tasks.feeder import Prepared, Reject, Remark, Tensors
from shoal.tasks.tables.categories import Coded, Ranked
from shoal.tasks.tables.cells import Faults, Places
from shoal.tasks.tables.tensor_inputs import Batch, Input, ListInput, MatrixInput, fit, unquoted
from shoal.tasks.token_inputs import mask_input


class ColumnFeeder:
    """`coded` are the categorical features whose levels were not given."""

    def __init__(self, inputs: Sequence[Input], coded: Sequence[Coded | Ranked] = ()) -> None:
        self.reads = [field for each in inputs for field in each.reads]
        self._coded = coded
        self._inputs = inputs
        self._mask = mask_input([each.arg for each in inputs])

    def prepare(self, columns: Sequence[pa.Array], first_row: int, *, trim: bool) -> Prepared:
        size, remaining = len(columns[0]), iter(columns)
        batches = {
            each.arg.name: each.prepare(list(islice(remaining, len(each.reads))))
            for each in self._inputs
        }
        usable, rejects = np.ones(size, bool), []
        faults = (faults for batch in batches.values() for faults in batch.faults)
        for field, column, own in zip(self.reads, columns, faults, strict=True):
            rejects += _rejects(field, column, own, usable, first_row)

        work = np.ones(size, np.int64)
        for batch in batches.values():
            np.maximum(work, batch.work, out=work)
        kinds = [batch.kind for batch in batches.values() if batch.kind is not None]
        kind = _combined(kinds, size) * usable
        lengths = np.zeros(size, np.int64)
        if trim and self._mask:
            lengths = _unpadded_lengths(batches, self._mask, kind)
            work = np.where(lengths, lengths, work)
            kind = _combined([lengths, kind], size) * usable

        def feed(rows: Places) -> Tensors:
            tensors = {name: batch.take(rows) for name, batch in batches.items()}
            if length := lengths[rows[0]]:
                return {name: tensor[:, :length].copy() for name, tensor in tensors.items()}
            return tensors

        return Prepared(kind, work, feed, rejects)

    def plain_feed(self, records: Sequence[Mapping[str, Any]]) -> Tensors | None:
        """From cells that are numbers, nulls or lists of them, with no table made of them.

        None unless all are finite and become floats just as they are. The rest is for `prepare`.
        """
        if not self._takes_floats:
            return None
        feed = {}
        for each, cells_of in self._takes_floats:
            try:
                values = np.array(list(map(cells_of, records)), np.float64)
            except (KeyError, ValueError, TypeError, OverflowError):
                return None
            shape = fit(each.arg, values.shape[1:])
            if shape is None or not np.abs(values).max(initial=0) <= np.finfo(each.dtype).max:
                return None
            feed[each.arg.name] = values.astype(each.dtype).reshape(len(records), *shape)
        return feed

    @cached_property
    def _takes_floats(self) -> list[tuple[MatrixInput | ListInput, Callable[[Any], Any]]]:
        """Each input with the way to its cells, if all are of floats and none has categories."""
        plain = [
            (each, itemgetter(*(field.name for field in each.reads)))
            for each in self._inputs
            if isinstance(each, MatrixInput | ListInput)
            and each.dtype.kind == "f"
            and not each.readers
        ]
        return [*plain] if len(plain) == len(self._inputs) and not self._coded else []

    @property
    def judges_codes(self) -> bool:
        """Whether `check_codes` has a verdict to give, which then stands for all later rows."""
        return bool(self._judged)

    def has_only_codes(self, records: Sequence[Mapping[str, Any]]) -> bool:
        """Whether `check_codes` would have nothing to say of these few rows."""
        for each, place, coded in self._judged:
            cells = [record.get(coded.column or each.reads[0].name) for record in records]
            if coded.column is None:
                cells = [x[place] if isinstance(x, list) and x[place:] else x for x in cells]
            if not all(map(coded.is_code, cells)):
                return False
        return True

    @cached_property
    def _judged(self) -> list[tuple[Input, int, Coded]]:
        return [
            (each, place, reader)
            for each in self._inputs
            if isinstance(each, MatrixInput | ListInput)
            for place, reader in each.readers.items()
            if isinstance(reader, Coded)
        ]

    def check_codes(self, source: Source, note: Callable[[str], None]) -> None:
        """Reads on until each coded feature is settled, which seldom takes a second batch.

        So the verdict is on the table, whatever its order and however a job divides it.
        """
        for each in self._coded:
            if each.column in source.names and (levels := source.levels(each.column)) is not None:
                each.check_levels(levels)
        waiting = [each for each in self._coded if isinstance(each, Coded) and not each.is_settled]
        if not waiting or source.is_blank:
            return
        for each in waiting:
            each.forget()
        for columns in source.batches(self.reads):
            self.prepare(columns, 1, trim=False)
            if all(each.is_settled for each in waiting):
                return
        for each in waiting:
            if not each.is_settled:
                each.judge(note)

    def example(self) -> Tensors:
        return {each.arg.name: each.example() for each in self._inputs}

    def remarks(self) -> list[Remark]:
        return [remark for each in self._inputs for remark in each.remarks()]


def _rejects(
    field: pa.Field, column: pa.Array, faults: Faults, usable: NDArray[np.bool_], first_row: int
) -> list[Reject]:
    """Takes the rows off `usable`, so that each is rejected for its first fault only."""
    rejects = []
    for places, reason in faults:
        if len(places) and len(rows := np.unique(places[usable[places]])):
            usable[rows] = False
            texts = _as_text(unquoted(column.take(from_numbers(rows)), field))
            cells = zip(rows.tolist(), texts, strict=True)
            rejects += [Reject(first_row + row, field.name, text, reason) for row, text in cells]
    return rejects


def _as_text(cells: pa.Array) -> list[str | None]:
    cells = json_text.unwrap(cells)
    if is_text(cells.type) or not pa.types.is_nested(cells.type):
        return json_text.scalar_texts(cells)
    return [None if text == "null" else text for text in json_text.spell(cells)]


def _combined(kinds: Sequence[NDArray[np.int64]], size: int) -> NDArray[np.int64]:
    """Numbers from 1, equal where all the kinds are, and in their order."""
    if not kinds:
        return np.ones(size, np.int64)
    return np.unique(kinds, axis=1, return_inverse=True)[1].reshape(-1) + 1


def _unpadded_lengths(
    batches: dict[str, Batch], mask: str, kind: NDArray[np.int64]
) -> NDArray[np.int64]:
    """The number of ones in each mask that is ones and then zeros. Other rows get 0."""
    lengths = np.zeros_like(kind)
    for each in np.unique(kind[kind > 0]):
        rows = np.flatnonzero(kind == each)
        # Where a row's lists differ in length, the model is left to object.
        if len({batch.take(rows[:1]).shape for batch in batches.values()}) == 1:
            masks = batches[mask].take(rows)
            ones = (masks == 1).sum(axis=1)
            is_padded = (masks == (np.arange(masks.shape[1]) < ones[:, None])).all(axis=1)
            lengths[rows] = ones * is_padded
    return lengths
