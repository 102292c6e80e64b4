"""A sheet's cells as text: what was typed, not the serial numbers in which it is stored."""

import datetime
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from string import digits
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element

from openpyxl.utils.cell import column_index_from_string, get_column_letter
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, to_excel

from shoal.tables.readers.xlsx.xlsx_book import Book, Sheet, text_of, unescaped

_MAX_ROWS = 1 << 20
# In a number format: quoted, escaped and padding characters, and colours, locales and conditions.
_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]')
_Meaning = Literal["number", "code", "date", "time", "moment", "duration"]


class SheetCell(NamedTuple):
    """Rows and columns count from 1. `text` is None for a formula without a value."""

    row: int
    column: int
    text: str | None
    is_number: bool
    is_formula: bool

    @property
    def address(self) -> str:
        return f"{get_column_letter(self.column)}{self.row}"


def cells(book: Book, sheet: Sheet) -> Iterator[SheetCell]:
    """Those with a value or a formula, row by row, and an empty one to mark the last row."""
    row = 0
    for parent, element in book.elements(sheet.part, 2):
        if parent != "sheetData" or element.tag != "row":
            continue
        found = element.findall("c")
        stated = element.get("r") or (found and re.sub(r"\D", "", found[0].get("r", "")))
        last, row, column = row, int(float(stated or row + 1)), 0
        if row < last:
            raise ValueError(f"row {row} of the sheet {sheet.name!r} comes after row {last}")
        for cell in found:
            # A cell without an address follows the one before it.
            letters = cell.get("r", "").rstrip(digits).strip("$")
            column = column_index_from_string(letters) if letters else column + 1
            if not len(cell):
                continue
            if row > _MAX_ROWS:
                raise ValueError(f"it has more than Excel's {_MAX_ROWS:,} rows")
            kind, is_formula = cell.get("t") or "n", cell.find("f") is not None
            text = _text(book, cell, kind)
            if text or is_formula:
                yield SheetCell(row, column, text, kind == "n", is_formula)
    yield SheetCell(min(row, _MAX_ROWS), 1, "", False, False)


def _text(book: Book, cell: Element, kind: str) -> str | None:
    if (inline := cell.find("is")) is not None:
        return text_of(inline)
    value = cell.findtext("v")
    if not value:
        return value if kind == "str" else None
    match kind:
        case "n":
            return _number(value, book.formats.get(cell.get("s") or "0", ""), book.counts_from_1904)
        case "s":
            if not 0 <= int(value) < len(book.texts):
                raise ValueError(f"a cell refers to text {value}, which is missing")
            return book.texts[int(value)]
        case "b":
            return "FALSE" if value.strip().lower() in ("0", "false") else "TRUE"
        case "d":
            return _iso(value, book.formats.get(cell.get("s") or "0", ""))
    return unescaped(value)


@lru_cache(1024)
def _meaning(code: str) -> _Meaning:
    """What a number format says of the numbers that it shows."""
    if code and not code.strip("0"):
        return "code"
    code = _LITERALS.sub("", code.lower()).partition(";")[0]
    if not re.search("[dmyhs]", code) or re.search(r"[#?0]|standard", re.sub(r"[.,]0+", "", code)):
        return "number"
    if "[" in code:
        return "duration"
    if not re.search("[hs]", code):
        return "date"
    return "moment" if re.search("[dy]", code) else "time"


def _number(value: str, code: str, counts_from_1904: bool) -> str:
    try:
        number = float(value)
    except ValueError:
        return value
    meaning = _meaning(code)
    if meaning not in ("number", "code"):
        with suppress(OverflowError, ValueError):  # No date is that far off.
            return _time(number, meaning, MAC_EPOCH if counts_from_1904 else WINDOWS_EPOCH)
    # A format of zeros is how a sheet keeps the leading zeros of a code.
    width = len(code) + (number < 0) if meaning == "code" else 0
    if value.lstrip("-").isdecimal():
        return str(int(value)).zfill(width)
    # Excel writes at most 17 digits. Any more are another tool's exact number.
    if len(value) > 18 and len(Decimal(value).as_tuple().digits) > 17:
        return value
    if number.is_integer() and (width or abs(number) < 1e16):
        return str(int(Decimal(str(number)))).zfill(width)
    return str(number)


def _time(days: float, meaning: _Meaning, epoch: datetime.datetime) -> str:
    if meaning == "duration":
        span = datetime.timedelta(milliseconds=round(abs(days) * 86_400_000))
        hours, rest = divmod(span, datetime.timedelta(hours=1))
        return f"{'-' if days < 0 else ''}{hours}{str(rest)[1:]}"
    moment = from_excel(days, epoch)
    if isinstance(moment, datetime.time):
        if epoch == WINDOWS_EPOCH or meaning == "time":
            return str(moment)
        moment = datetime.datetime.combine(epoch, moment)  # The calendar of 1904 has a day 0.
    is_day = moment.time() == datetime.time.min and meaning not in ("time", "moment")
    return str(moment.date() if is_day else moment)


def _iso(value: str, code: str) -> str:
    """Strict Open XML's dates, to come out as they would from an ordinary workbook."""
    whole = value if "-" in value[:5] else f"{WINDOWS_EPOCH.date()}T{value.removeprefix('T')}"
    with suppress(OverflowError, ValueError):
        moment = datetime.datetime.fromisoformat(whole)
        if not moment.utcoffset():
            days = to_excel(moment.replace(tzinfo=None))  # type: ignore[no-untyped-call]
            return _time(days, _meaning(code), WINDOWS_EPOCH)
    return value
