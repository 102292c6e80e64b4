"""What a table's columns hold, as far as their types and first rows tell."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from shoal.errors import DataError
from shoal.tables import json_text
from shoal.tables.arrays import is_list, is_text
from shoal.tables.source import Source
from shoal.tasks.tables.categories import can_be_category, distinct_texts
from shoal.tasks.tables.cells import parse, plain
from shoal.tasks.tables.tensor_inputs import unquoted

_SAMPLE_ROWS = 64
_JSON_LIST = r'\s*\[\s*([-\d"\[\]]|true|false|null|NaN|Infinity)'


class Columns:
    """`data` are those that could be features: all but an index that was saved with the table."""

    def __init__(self, source: Source, keep: Sequence[str]) -> None:
        self.source = source
        self.kept = frozenset(keep)
        self.data = [name for name in source.names if name not in source.index_columns]

    def check_header(self, *, has_values: bool = False) -> None:
        """Before columns are taken without being named. A kept one vouches for the header.

        `has_values` says that the header has a value that the model knows.
        """
        source = self.source
        if source.guessed_header and (source.has_weak_header or has_values) and not self.kept:
            raise source.guessed_header

    def holds_lists(self, name: str, *, or_json: bool = True) -> bool:
        kind = self._type(name)
        return is_list(kind) or (or_json and is_text(kind) and self._mostly_match(name, _JSON_LIST))

    def with_lists(self, names: Sequence[str]) -> list[str]:
        """Those that hold lists. One look at all of their first rows rules out most wide tables."""
        samples = [self._samples.get(name) for name in names]
        if samples and all(isinstance(sample, pa.StringArray) for sample in samples):
            cells = pa.concat_arrays(samples)
            if len(cells) and b"[" not in (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes():
                return []
        return [name for name in names if self.holds_lists(name)]

    def holds_maps(self, name: str) -> bool:
        kind = self._type(name)
        is_nested = pa.types.is_map(kind) or pa.types.is_struct(kind)
        return is_nested or (is_text(kind) and self._mostly_match(name, r"\s*\{"))

    def holds_words(self, name: str) -> bool:
        """Whether it is text, most of which is neither numbers nor lists, if there is any."""
        if not is_text(self._type(name)) or self.holds_lists(name):
            return False
        sample = self._sample(name)
        faults = parse(sample, np.dtype(np.float64)).faults
        return 2 * sum(len(at) for at, _ in faults) >= sum(map(bool, sample.to_pylist()))

    def characters(self, name: str) -> int:
        """How many the first rows of a column of text have."""
        return sum(len(text or "") for text in self._sample(name).to_pylist())

    def starts_empty(self, name: str) -> bool:
        """Whether it is text whose first rows give nothing away."""
        return is_text(self._type(name)) and not any(self._sample(name).to_pylist())

    def holds_numbers(self, name: str) -> bool:
        sample = self._sample(name)
        faults = parse(sample, np.dtype(np.float64)).faults
        return 2 * sum(len(places) for places, _ in faults) <= len(sample)

    def list_sizes(self, name: str) -> set[int]:
        """How many values the first rows' lists have."""
        sizes = set()
        for cell in self._sample(name).drop_null()[:4].to_pylist():
            try:
                sizes.add(
                    np.array(json.loads(cell) if isinstance(cell, str) else cell, object).size
                )
            except (ValueError, RecursionError):
                continue
        return sizes

    def field(self, name: str, dtype: np.dtype[Any] | None = None) -> pa.Field:
        """The column as it is, or for single values of `dtype`, which a reader may parse faster."""
        field = self.source.field(name, "typed")
        if dtype is None or pa.types.is_nested(field.type):
            return field
        if dtype.kind == "O":
            return field if json_text.holds_json(field) else self.source.field(name, "text")
        if not is_text(field.type) or json_text.holds_json(field) or dtype.kind == "b":
            return field
        return pa.field(name, pa.float64() if dtype.kind == "f" else pa.int64())

    def category(self, name: str, dtype: np.dtype[Any]) -> pa.Field:
        """As `field`, but numbers, truth values and dates will do for text."""
        kind = self._type(name)
        if is_text(kind) or not can_be_category(kind):
            return self.field(name, dtype)
        # Not as a dictionary, which a later batch of a `Predictor` need not have.
        return pa.field(name, pa.string() if dtype.kind == "O" or kind == pa.null() else kind)

    def first_texts(self, name: str) -> list[str | None]:
        """The distinct values of the first rows."""
        cells = distinct_texts(self._sample(name))
        return cells[1] if cells else []

    def _type(self, name: str) -> pa.DataType:
        if self._counts[name] > 1:  # It is refused if it is chosen.
            return pa.null()
        return plain(pa.nulls(0, self.field(name).type)).type

    def _mostly_match(self, name: str, pattern: str) -> bool:
        texts = list(filter(None, self._sample(name).to_pylist()))
        return 2 * sum(bool(re.match(pattern, str(text))) for text in texts) >= max(len(texts), 1)

    def _sample(self, name: str) -> pa.Array:
        if self._counts[name] > 1:
            return pa.nulls(0)
        if name not in self._samples:
            self._samples.update(self._first_rows([name]))
        return plain(unquoted(self._samples[name], self.field(name)))

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(self.source.names)

    @cached_property
    def _samples(self) -> dict[str, pa.Array]:
        try:
            return self._first_rows([name for name, count in self._counts.items() if count == 1])
        except DataError:  # The fault may lie in a column that nothing needs.
            return {}

    def _first_rows(self, names: Sequence[str]) -> dict[str, pa.Array]:
        fields = list(map(self.field, names))
        first = next(self.source.batches(fields), None) or [pa.nulls(0)] * len(fields)
        return {
            name: column[:_SAMPLE_ROWS] if len(column) > _SAMPLE_ROWS else column
            for name, column in zip(names, first, strict=True)
        }
