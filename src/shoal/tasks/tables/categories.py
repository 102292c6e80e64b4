"""Reads the columns that a model takes as categories, to the same effect from every format.

    `Encoded`   the model's own encoder knows the categories
    `Leveled`   the model takes a category's position among levels that the user supplies
    `Coded`     the model takes such positions, and the column is said to hold them already
    `Ranked`    the model may take such positions, of an ordered category, or else plain numbers

Python sees only a column's distinct values.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.base.notes import Omission
from shoal.errors import DataError
from shoal.tables import json_text
from shoal.tables.arrays import from_numbers, is_text, to_numbers
from shoal.tables.source import BATCH_ROWS, is_number, listed
from shoal.tasks.feeder import EMPTY_CATEGORIES, MOST_REPORTED, Level, Remark, Use, at_least
from shoal.tasks.tables.cells import MISSING, Faults, convert, distinct, plain, sound

# A source cuts its rows evenly, so a full window has at least this many.
FULL_WINDOW = BATCH_ROWS // 2
# Fewer values than these may well all be codes that no split happens to use.
_TELLING = 32
# How programs write a number. `007` and `1.10` are rather names, and stand only for themselves.
_WRITTEN = re.compile(r"-?(0|[1-9]\d*)(\.0+|\.\d*[1-9])?(e[+-]\d{1,3})?", re.ASCII)
_ANY_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII)
_SUPPLY = (
    "give the levels that the model was trained with by --categories FILE, as JSON or as "
    "LightGBM's own model file; if the model does take these very numbers, say --categories codes"
)


class Reader(Protocol):
    """Fills `out` as `cells.convert` does, and remembers what the user should hear of."""

    def convert(self, array: pa.Array, out: NDArray[Any]) -> Faults: ...

    def remarks(self) -> list[Remark]: ...


class Lookup:
    """Finds a cell's text among known categories.

    Formats spell one value in several ways: `True`, `true` and `TRUE`, or `1` and `1.0`. So where
    the categories are all numbers or truth values, a cell is found by its value too.
    """

    def __init__(self, known: Sequence[Level]) -> None:
        self._are_numbers = not any(isinstance(each, str) for each in known)
        self._exact = {str(each): place for place, each in enumerate(known)}
        texts = {text: at for text, at in self._exact.items() if text not in EMPTY_CATEGORIES}
        values = {self._value(text): at for text, at in texts.items()}
        self._are_values = bool(values) and None not in values and len(values) == len(texts)
        if not self._are_values:
            values = {self._value(text): texts[text] for text in ("True", "False") if text in texts}
        # A file has the short spelling of a float32, and a model's list the long one.
        with np.errstate(over="ignore"):
            short = {
                self._value(str(np.float32(value))): at
                for value, at in values.items()
                if isinstance(value, Decimal) and float(np.float32(value)) == float(value)
                if not float(value).is_integer()
            }
        self._by_value = short | values

    def place(self, text: str | None) -> int | None:
        if text is None or text in self._exact:
            return None if text is None else self._exact[text]
        return self._by_value.get(self._value(text)) if self._by_value else None

    def is_missing(self, text: str | None) -> bool:
        """Of a text that has no place. A NaN is `nan`, and among words `NA` is one more word."""
        if not text or text == "nan":
            return True
        return self._are_values and text.strip().lower() in (*MISSING, "nan")

    def _value(self, text: str) -> Decimal | str | None:
        text = text.strip().lower() if self._are_numbers else text.lower()
        if text in ("true", "false"):
            return Decimal(text == "true") if self._are_numbers else text
        pattern = _ANY_NUMBER if self._are_numbers else _WRITTEN
        return Decimal(text) if pattern.fullmatch(text) else None


class _Strangers:
    """The values of a column that are no known category, with '' for an empty cell."""

    def __init__(self) -> None:
        self._values: dict[Any, None] = {}

    def add(self, values: Iterable[Any]) -> None:
        if len(self._values) < MOST_REPORTED:
            self._values |= dict.fromkeys(values)

    def remarks(self, label: str, words: str) -> list[Remark]:
        count, values = at_least(len(self._values), "value"), listed(list(self._values), 5)
        remark = Remark(f"{label} {words}", f"{label} has {count} {words}: {values}", None, True)
        return [remark] if self._values else []


class Encoded:
    def __init__(self, label: str, use: Use) -> None:
        self._label, self._use = label, use
        self._known = list(use.categories or ())
        self._lookup = Lookup([each for each in self._known if isinstance(each, str)])
        self._strangers = _Strangers()

    def convert(self, array: pa.Array, out: NDArray[Any]) -> Faults:
        if out.dtype.kind == "O" and (cells := distinct_texts(array)):
            codes, texts = cells
            out[:] = np.array(self._as_known(texts), object)[codes]
            return []
        faults = convert(array, out, lambda: self._use)
        if self._known and out.dtype.kind != "O":
            seen = np.unique(sound(out, faults))
            kind = np.float32 if out.dtype.kind == "f" else np.int64  # As an encoder holds them.
            with np.errstate(over="ignore"):
                unknown = seen[~np.isin(seen.astype(kind), np.array(self._known, kind))]
            unknown = unknown[~np.isnan(unknown)].tolist()
            self._strangers.add("" if each == self._use.blank else each for each in unknown)
        return faults

    def _as_known(self, texts: Sequence[str | None]) -> list[Any]:
        lookup = self._lookup
        fed: list[Any] = []
        for text in texts:
            if (place := lookup.place(text)) is not None:
                fed.append(self._known[place])
            elif lookup.is_missing(text):
                fed.append(self._use.null if self._use.null and text != "" else self._use.blank)
            else:
                fed.append(text)
        if self._known:
            self._strangers.add(sorted(each for each in fed if lookup.place(each) is None))
        return fed

    def remarks(self) -> list[Remark]:
        return self._strangers.remarks(self._label, "that the model's encoder does not know")


class Leveled:
    """As in LightGBM, a value that is no level is a missing one."""

    def __init__(self, label: str, levels: Sequence[Level], use: Use) -> None:
        self._label, self._use = label, use
        self._lookup = Lookup(levels)
        self._strangers = _Strangers()

    def convert(self, array: pa.Array, out: NDArray[Any]) -> Faults:
        if (cells := distinct_texts(array)) is None:
            return [(np.arange(len(array)), f"of type {array.type}, which holds no levels")]
        codes, texts = cells
        places = list(map(self._lookup.place, texts))
        self._strangers.add(
            "" if self._lookup.is_missing(text) else text
            for text, place in zip(texts, places, strict=True)
            if place is None
        )
        found = np.array([-1 if place is None else place for place in places], np.int64)[codes]
        faults = convert(from_numbers(found, found >= 0), out, lambda: self._use)
        return [(at, why.replace("empty", "none of the levels")) for at, why in faults]

    def remarks(self) -> list[Remark]:
        return self._strangers.remarks(self._label, "not among its levels, fed as missing")


class Coded:
    """Stops the job where the values cannot be the `codes` that a forest's splits test for.

    `column` is None for an item of a list. The values are noted until it `is_settled`.
    """

    def __init__(self, label: str, column: str | None, codes: Sequence[int], use: Use) -> None:
        self.column, self.is_settled = column, False
        self._label, self._codes, self._use = label, np.array(sorted(codes)), use
        self._usual = range(-1, int(max(codes)) + 1)
        self._has_warned = self._has_levels = False
        self.forget()

    def is_code(self, cell: object) -> bool:
        """Whether a cell of JSON is missing, or is a whole number up to the highest code."""
        return cell is None or (type(cell) in (int, float) and cell in self._usual)

    def forget(self) -> None:
        self._count = 0
        self._numbers: set[float] = set()
        self._words: list[str] = []

    def convert(self, array: pa.Array, out: NDArray[Any]) -> Faults:
        faults = convert(array, out, lambda: self._use)
        # The first few usually settle it, so a column is seldom gone through.
        if self._has_levels or (not any(len(at) for at, _ in faults) and self._meets(out[:64])):
            self.is_settled = True
            return faults
        values = sound(out, faults)
        values = values[~np.isnan(values) & (values != -1)]  # -1 is pandas' code for a missing one.
        seen = values if self.is_settled else np.union1d(values, list(self._numbers))
        if np.isin(seen, self._codes).any() and not self._count_from_one(seen):
            self.is_settled = True
        elif len(values) >= FULL_WINDOW and values.min() > 2 * self._codes[-1] + 1:
            # In a table that is sorted by its codes, windows of the unused ones are no fault.
            raise self._error(np.unique(values).tolist())
        elif not self.is_settled:
            self._count += len(values)
            if len(self._numbers) < MOST_REPORTED:
                self._numbers.update(np.unique(values)[:MOST_REPORTED].tolist())
            for at in (at for at, why in faults if why == "not a number" and not self._words):
                self._words = distinct(plain(array).take(from_numbers(at)))[1]
        return faults

    def _meets(self, values: NDArray[Any]) -> bool:
        """If the splits use 0, only that shows that the values do not count from 1."""
        return bool(np.isin(values, self._codes if self._codes[0] else 0).any())

    def _count_from_one(self, seen: NDArray[Any]) -> bool:
        """Whether these distinct values are all the codes moved up by one, as months would be."""
        if self._codes[0] or self.is_settled or len(seen) != self._codes[-1] + 1:
            return False
        return np.array_equal(seen, np.arange(len(seen)) + 1)

    def check_levels(self, levels: pa.Array) -> None:
        """Of a column that was stored as categorical, whose cells are levels and not positions."""
        _require_codes(levels, self._label, "takes")
        self._has_levels = len(levels) > self._codes[-1]
        self.is_settled |= self._has_levels

    def judge(self, note: Callable[[str], None]) -> None:
        """Once a whole table has been converted, and nothing in it has settled the matter."""
        numbers = sorted(self._numbers)
        odd = [x for x in numbers if x % 1 or not 0 <= x <= self._codes[-1] + 1]
        odd = numbers if self._count_from_one(np.array(numbers)) else odd
        # One stray value may be a code that no split uses, but hardly every one of several.
        is_beyond = len(numbers) > 1 and numbers[0] > 2 * self._codes[-1] + 1
        if is_beyond or self._count >= (_TELLING if odd else FULL_WINDOW):
            raise self._error(numbers)
        if self._words and not numbers:
            raise self._error(self._words)
        if odd and not self._has_warned:
            self._has_warned = True
            note(Omission(f"{self._error(numbers).message}; if these are levels, {_SUPPLY}"))

    def _error(self, values: Sequence[Any]) -> DataError:
        shown = [int(x) if isinstance(x, float) and x.is_integer() else x for x in values]
        return DataError(
            f"the model takes {self._label} as the codes of categories, and its splits use "
            f"{listed(self._codes.tolist(), 5)}, but the values are {listed(shown, 5)}",
            hint=_SUPPLY,
        )

    def remarks(self) -> list[Remark]:
        return []


@dataclass(frozen=True)
class Ranked:
    """A column whose splits would part the codes up to `top`. Only a stored category is suspect."""

    column: str
    top: int

    def check_levels(self, levels: pa.Array) -> None:
        """A model that was trained on the levels as numbers would split among them."""
        is_numbers = is_number(levels.type) and len(levels)
        if self.top < len(levels) or (is_numbers and self.top < min(levels.to_pylist())):
            _require_codes(levels, f"column {self.column!r}", "seems to take")


def _require_codes(levels: pa.Array, label: str, verb: str) -> None:
    cells, codes = distinct_texts(levels), range(len(levels))
    if not cells or list(map(Lookup(codes).place, cells[1])) != list(codes):
        raise DataError(
            f"{label} is categorical, with the levels {listed(levels.to_pylist(), 5)}, but the "
            f"model {verb} the codes 0, 1, 2 ... of the levels that it was trained with",
            hint=_SUPPLY,
        )


def can_be_category(kind: pa.DataType) -> bool:
    """Whether a text file would spell this type's values as Arrow does, or nearly so."""
    return is_text(kind) or json_text.is_bare(kind) or kind in (pa.null(), pa.date32())


def distinct_texts(array: pa.Array) -> tuple[NDArray[np.int32], list[str | None]] | None:
    """As `cells.distinct`, with the values as text. None if they can be no categories."""
    if not can_be_category((array := plain(array)).type):
        return None
    if array.type in (pa.null(), pa.float16()):  # Arrow has no dictionaries of these.
        array = array.cast(pa.string())
    encoded = array.dictionary_encode(null_encoding="encode")
    return to_numbers(encoded.indices), encoded.dictionary.cast(pa.string()).to_pylist()
