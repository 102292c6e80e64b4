"""Reads a workbook's sheet by way of CSV, so that titles and empty rows are treated alike."""

import csv
import io
import json
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice, pairwise, repeat
from operator import attrgetter
from xml.parsers.expat import ExpatError

import pyarrow as pa

from shoal.base.notes import Omission
from shoal.errors import DataError
from shoal.tables.names import match_names
from shoal.tables.readers.csv.csv_source import CsvSource
from shoal.tables.readers.numbers import Notation
from shoal.tables.readers.xlsx.xlsx_book import Book, Sheet
from shoal.tables.readers.xlsx.xlsx_cells import SheetCell, cells
from shoal.tables.source import is_number, listed
from shoal.tables.storage.files import File, Spool, check_expansion
from shoal.tables.table_options import AS_SAVED, TableOptions

# All but the sheets' cells may be held in memory, the workbook's distinct texts above all.
MAX_HELD_BYTES = 256 << 20
# More empty columns than these, side by side, lead to a stray cell. Every row would pay for them.
_WIDEST_GAP = 256
# Under --decimal , a cell that is a number gets a comma too, so that one notation reads a column.
# This space follows it, which a number ignores, and by which a kept cell gets its point back.
_WAS_POINT = "\u2029"

# Neither zipfile nor the conversion of cells has one error for a damaged file.
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError)
_NONSENSE = (ExpatError, LookupError, ValueError, ArithmeticError, RuntimeError)


class XlsxSource(CsvSource):
    unit = "row"

    def __init__(self, file: File, options: TableOptions = AS_SAVED) -> None:
        self._mark = options.decimal
        self._filled_columns: set[int] = set()
        # It waits for the first read if the sheet could be a cover, which a job passes over.
        self._fault: DataError | None = None
        try:
            with file.open() as raw:
                book = Book(raw)
                _check_size(book, file)
                sheet, others = _choose(book, options, file.name)
                # A sheet's width is known only at its end: the one that it declares is often wrong.
                sparse = Spool(file.name, self._sparse_rows(book, sheet, file.name))
        except (*_DAMAGE, *_NONSENSE) as error:
            raise DataError(
                f"cannot read {file.name} as a workbook: {error}",
                hint="save it again as .xlsx without a password, or as CSV",
            ) from error
        table = Spool(file.name, _as_csv(_full_rows(sparse, self._filled_columns)), file)
        options = replace(options, encoding="utf-8")
        candidates = [each.name for each in others if not each.is_hidden]
        try:
            super().__init__(table, delimiter=",", options=options)
        except DataError as doubt:
            if not candidates:
                raise
            self._fault = self._fault or doubt
            super().__init__(table, delimiter=",", options=replace(options, header=True))
        if self._fault and not candidates:
            raise self._fault
        self.other_sheets = candidates
        if others:
            names = listed([each.name for each in others])
            left_out = f"only {sheet.name!r} is read, not {names}; choose a sheet with --sheet"
            self.note(Omission(f"{self.path}: {left_out}"))
        elif options.sheet not in (None, sheet.name):
            self.note(f"{self.path}: the sheet {sheet.name!r} is read")

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        if self._fault:
            raise self._fault
        for arrays in super().batches(fields, skip):
            yield [
                _with_points(array) if self._mark == "," and not is_number(field.type) else array
                for field, array in zip(fields, arrays, strict=True)
            ]

    def _notation(self, names: list[str]) -> Notation:
        # A number is stored with a point, whatever the sheet shows.
        return super()._notation(names) if self._mark else Notation()

    def _sparse_rows(self, book: Book, sheet: Sheet, name: str) -> Iterator[bytes]:
        """A line for each row that has any cell: its number, and its cells with their columns."""
        # XlsxWriter gives every formula the value 0, and asks the spreadsheet to calculate them.
        first_formula, are_all_zero = None, book.awaits_calculation
        for number, own in groupby(cells(book, sheet), attrgetter("row")):
            row = {}
            for cell in own:
                text = cell.text
                if cell.is_formula:
                    first_formula = first_formula or cell
                    are_all_zero = are_all_zero and text is not None and set(text) == {"0"}
                if text is None:
                    self._fault, text = self._fault or _uncalculated(cell, sheet, name), "="
                elif self._mark == "," and cell.is_number and "." in text and ":" not in text:
                    text = text.replace(".", ",") + _WAS_POINT
                if text:
                    row[cell.column] = text
            self._filled_columns.update(row)
            yield json.dumps([number, list(row.items())]).encode() + b"\n"
        if first_formula and are_all_zero:
            self._fault = _uncalculated(first_formula, sheet, name)


def _uncalculated(cell: SheetCell, sheet: Sheet, name: str) -> DataError:
    return DataError(
        f"cell {cell.address} of {name}, on the sheet {sheet.name!r}, "
        "is a formula with no saved value",
        hint="open the workbook in a spreadsheet, recalculate it and save it again",
    )


def _check_size(book: Book, file: File) -> None:
    check_expansion(file.name, file.size, sum(part.file_size for part in book.parts.values()))
    held = book.parts.keys() - {sheet.part for sheet in book.sheets}
    if any(book.parts[name].file_size > MAX_HELD_BYTES for name in held if name.endswith(".xml")):
        raise DataError(
            f"{file.name} has more than {MAX_HELD_BYTES >> 20} MiB of text or styles",
            hint="save the sheet as CSV",
        )


def _choose(book: Book, options: TableOptions, name: str) -> tuple[Sheet, list[Sheet]]:
    """The sheet to read, and the others that have data unless the user chose it."""
    if options.sheet is not None:
        sheet = _named(book, options.sheet, name)
        if not _first_cells(book, sheet):
            raise DataError(f"the sheet {sheet.name!r} of {name} is empty", hint=_list_sheets(book))
        return sheet, []
    counts = {sheet: count for sheet in book.sheets if (count := _first_cells(book, sheet))}
    visible = [sheet for sheet in counts if not sheet.is_hidden]
    if not visible:
        hint = f"put the table on a sheet that is not hidden, or {_list_sheets(book)}"
        raise DataError(f"{name} is empty", hint=hint if counts else "give it a table")
    # One cell alone is a cover's title, which as a table would have no rows.
    tables = [sheet for sheet in visible if counts[sheet] > 1 or options.header is False]
    chosen = (tables or visible)[0]
    return chosen, [sheet for sheet in counts if sheet != chosen]


def _first_cells(book: Book, sheet: Sheet) -> int:
    """How many cells are filled, up to two. Damage counts as data, and shows if that is read."""
    filled = (cell for cell in cells(book, sheet) if cell.text is None or cell.text.strip())
    try:
        return len(list(islice(filled, 2)))
    except (*_DAMAGE, *_NONSENSE):
        return 2


def _named(book: Book, given: str, name: str) -> Sheet:
    """By its name, or else by its place among the tabs that a spreadsheet shows."""
    names = {sheet.name: sheet for sheet in book.sheets}
    if match := match_names([given], list(names), "spell the sheet as the workbook does"):
        return names[match[given]]
    tabs = (sheet for sheet in book.sheets if not sheet.is_hidden)
    for number, sheet in enumerate(tabs, 1):
        if given == str(number):
            return sheet
    raise DataError(f"{name} has no sheet {given!r}", hint=_list_sheets(book))


def _list_sheets(book: Book) -> str:
    names = (repr(sheet.name) + (" (hidden)" if sheet.is_hidden else "") for sheet in book.sheets)
    return f"give --sheet one of {', '.join(names)}"


def _full_rows(sparse: File, filled: set[int]) -> Iterator[list[str]]:
    """Rows of one width, and an empty one for each that the sheet skips."""
    columns: list[int] = []
    for before, after in pairwise([0, *sorted(filled)]):
        columns += range(before + 1 if after - before <= _WIDEST_GAP else after, after + 1)
    last = 0
    with sparse.open() as raw:
        for line in io.TextIOWrapper(raw, "ascii"):
            number, texts = json.loads(line)
            yield from repeat([], number - last - 1)
            yield list(map(dict(texts).get, columns, repeat(""))) if texts else []
            last = number


def _as_csv(rows: Iterable[list[str]]) -> Iterator[bytes]:
    rows = iter(rows)
    while some := list(islice(rows, 64)):
        text = io.StringIO()
        csv.writer(text).writerows(some)
        yield text.getvalue().encode()


def _with_points(texts: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    return pc.replace_substring_regex(texts, rf"^(-?\d+),([\deE+-]+){_WAS_POINT}$", r"\1.\2")
