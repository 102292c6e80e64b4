"""Works out a CSV file's delimiter and header from its first records.

Each delimiter gives a reading of those records. The reading in which they agree in width wins,
then the one with the most numbers. If two are equally good, there is no guessing.
"""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise

from shoal.data.readers.numbers import MISSING
from shoal.data.source import brief
from shoal.errors import DataError

SAMPLE_RECORDS = 200
SAMPLE_BYTES = 64 << 10
_MAX_HEADER_BYTES = 4 << 20
MAX_COLUMNS = 100_000
_MAX_TITLES = 50
DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
# In a file of one column, a line is a cell whatever it holds.
NO_DELIMITER = "\x1f"

_NUMBER = re.compile(
    r"\s*[+−-]?(?:(?:\d(?:[\d.,]|[ \xa0\u202f'’]\d{3})*|[.,]\d+)(?:e[+-]?\d+)?"
    r"|inf(?:inity)?|nan)\s*",
    re.IGNORECASE,
)
# Among numbers, these are values and not names.
_VALUES = {*map(str.lower, MISSING), "true", "false", "?", "-", "."}
_DECLARATION = re.compile(r'"?sep=([,;\t|])"?[\r\n]')

Record = list[str]


@dataclass
class Dialect:
    delimiter: str
    # A name for each cell of a row: empty if the header has none, None for a cell of no column.
    header: list[str | None]
    # How many records come before the first row, blank ones included.
    preamble: int
    titles: list[Record]
    sample: list[Record]
    has_header: bool = True
    # Whether every row ends in a delimiter that the header lacks.
    has_spare: bool = False
    # Whether a row of empty cells is a row of missing values, not a gap in a spreadsheet.
    has_empty_rows: bool = False

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows every delimiter, as when a person types a table."""
        rows = [[cell or "" for cell in self.header], *self.sample[:20]]
        cells = [cell for row in rows for cell in row[1:] if cell]
        return bool(cells) and all(cell[0] == " " for cell in cells)

    def merit(self) -> tuple[bool, float, int, float]:
        fitting = [row for row in self.sample if len(row) == len(self.header)]
        agreement = len(fitting) / len(self.sample) if self.sample else 1
        cells = [cell for row in fitting[:20] for cell in row]
        numbers = sum(map(_is_number, cells)) / max(1, len(cells))
        return agreement > 0.5, numbers, -len(self.titles), agreement

    def notes(self, name: str) -> list[str]:
        notes = []
        if self.delimiter not in (",", NO_DELIMITER):
            notes.append(f"{name} has {DELIMITERS[self.delimiter]} between its cells")
        if self.is_spaced:
            notes.append(f"{name} has spaces after its delimiters, which are dropped")
        if self.titles:
            title = brief(" ".join(filter(None, self.titles[0])))
            more = f" and {len(self.titles) - 1} more" if len(self.titles) > 1 else ""
            notes.append(f"{name}: skipped the line {title}{more} above the header")
        if not self.has_header:
            notes.append(
                f"{name} starts with numbers, so it is read as having no header, "
                f"and its columns are column_1 to column_{len(self.header)}"
            )
        elif 2 * sum(map(_is_number, names := list(filter(None, self.header)))) > len(names):
            notes.append(f"{name}: the numbers on the first line are taken as the columns' names")
        return notes


def sample(blocks: Iterator[bytes], name: str) -> str:
    """Enough of a file's first lines to tell its dialect by."""
    text = b""
    for block in blocks:
        text += block
        is_enough = (text.count(b"\n") or text.count(b"\r")) > 8 and text.count(b'"') % 2 == 0
        if len(text) >= (SAMPLE_BYTES // 2 if is_enough else _MAX_HEADER_BYTES):
            break
    if b"\0" in text[:200].partition(b"\n")[0]:
        raise DataError(
            f"{name} is not text: it starts {brief(text[:20])}",
            hint="give the file the extension of its real format",
        )
    if len(text) > _MAX_HEADER_BYTES:
        text = text[: max(text.rfind(end, 0, _MAX_HEADER_BYTES) for end in b"\r\n") + 1]
        if not text:
            raise DataError(
                f"the first line of {name} is longer than {_MAX_HEADER_BYTES >> 20} MiB",
                hint="check that it is a table that starts with its columns' names",
            )
    return text.decode()


def detect(text: str, name: str, delimiter: str | None = None) -> Dialect:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if declared := _DECLARATION.match(text):
        delimiter, text = declared[1], "\n" + text[declared.end() - 1 :].removeprefix("\r")[1:]
    marks = [delimiter] if delimiter else [mark for mark in DELIMITERS if mark in text]
    readings = [each for mark in marks if (each := _read(text, mark, name))]
    if not delimiter:
        readings = [each for each in readings if len(each.header) > 1]
        if not readings and (whole := _read(text, NO_DELIMITER, name)):
            readings = [whole]
    if not readings:
        raise DataError(f"{name} is empty", hint="a table starts with its columns' names")
    best, *others = sorted(readings, key=Dialect.merit, reverse=True)
    if others and others[0].merit() == best.merit():
        raise DataError(
            f"cannot tell whether {DELIMITERS[best.delimiter]} or "
            f"{DELIMITERS[others[0].delimiter]} separate the cells of {name}",
            hint=f"say which on a first line of its own, such as sep={others[0].delimiter}",
        )
    best.has_empty_rows = _chance_of_empty_row(best) > 1e-6
    return best


def _chance_of_empty_row(dialect: Dialect) -> float:
    """How often all of a row's cells would be empty, by how often each column's is."""
    rows = [row for row in dialect.sample if len(row) == len(dialect.header)]
    columns = zip(dialect.header, zip(*rows, strict=True), strict=False)
    shares = [cells.count("") / len(rows) for name, cells in columns if name is not None]
    return math.prod(shares) if len(shares) > 1 else 0


def _read(text: str, delimiter: str, name: str) -> Dialect | None:
    reader = enumerate(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))
    filled = (each for each in reader if each[1] == [""] or "".join(each[1]).strip(" \t"))
    found: list[tuple[int, Record]] = []
    with suppress(csv.Error):  # Reading the rows will name the line.
        found.extend(islice(filled, SAMPLE_RECORDS))
    if not found:
        return None
    numbers, records = [number for number, _ in found], [record for _, record in found]
    if max(map(len, records)) > MAX_COLUMNS:
        raise DataError(
            f"{name} has a row of more than {MAX_COLUMNS:,} cells",
            hint="check its line breaks, or keep wide rows as a list column in Parquet",
        )
    at = _header_place(records, numbers)
    first, rows = records[at], records[at + 1 :]
    if _all_numbers(first) and not _are_numeric_names(first, rows):
        names: list[str | None] = [f"column_{n}" for n in range(1, len(first) + 1)]
        return Dialect(delimiter, names, numbers[at], [], records, has_header=False)
    dialect = Dialect(delimiter, list(first), numbers[at] + 1, records[:at], rows)
    if len(first) > 1 and rows and all(len(row) == len(first) + 1 for row in rows):
        if not any(row[-1] for row in rows):
            dialect.header, dialect.has_spare = [*first, None], True
        elif text[0] == '"' and all(row[0] == str(n) for n, row in enumerate(rows, 1)):
            dialect.header = ["", *first]  # R gives its row numbers no cell in the header.
    for place, cell in enumerate(dialect.header):
        if cell == "" and not any(row[place : place + 1] > [""] for row in rows):
            dialect.header[place] = None
    return dialect


def _header_place(records: list[Record], numbers: list[int]) -> int:
    """Which record is the header: the first, unless it is a title above a convincing one."""
    width = Counter(map(len, reversed(records[len(records) // 2 :]))).most_common(1)[0][0]
    most = max(map(_filled, records))
    has_gap = [after > number + 1 for number, after in pairwise(numbers)] + [False]

    def heads_numbers(at: int) -> bool:
        below = records[at + 1 : at + 4]
        return _are_names(records[at]) and any(_is_number(cell) for row in below for cell in row)

    # The last record is a header only if it plainly lists names, as in a report without rows.
    last = records[-1]
    may_be_header = len(last) > 2 and all(name[:1].isalpha() for name in last)
    for at, record in enumerate(records[: min(_MAX_TITLES + 1, len(records) - 1 + may_be_header)]):
        # A spreadsheet pads a title to the table's width.
        is_padded = not record[-1] and _filled(record) <= max(1, most // 2) < most
        is_set_off = has_gap[at] and not has_gap[at + 1] and heads_numbers(at + 1)
        if len(record) != width or is_padded or is_set_off:
            continue
        if at == 0 or heads_numbers(at) or _counts_from_zero(record):
            return at
        # Over a table of text, only a title that is plainly no header is skipped.
        is_plain = has_gap[at - 1] or all(_filled(title) == 1 for title in records[:at])
        is_prose = record[-1].startswith(" ")
        return at if is_plain and _are_names(record) and not is_prose else 0
    return 0


def _are_names(record: Record) -> bool:
    cells = list(filter(None, record))
    numbers = [cell for cell in cells if _is_number(cell)]
    are_years = all(len(cell) == 4 and cell.isdecimal() for cell in numbers)
    is_distinct = len(set(cells)) == len(cells) and set(cells).isdisjoint(MISSING)
    return is_distinct and are_years and len(numbers) < len(cells)


def _are_numeric_names(first: Record, rows: list[Record]) -> bool:
    """Whether a line of numbers is a header: pandas' 0, 1, 2, or years above fractions."""
    if _counts_from_zero(first):
        return True
    if len(first) < 3 or not all(cell.isdecimal() and len(cell) < 9 for cell in first):
        return False
    steps = {int(b) - int(a) for a, b in pairwise(first)}
    has_fractions = any("." in cell or "," in cell for row in rows for cell in row)
    return len(steps) == 1 and min(steps) > 0 and has_fractions


def _counts_from_zero(record: Record) -> bool:
    cells = record[1:] if record[0] == "" else record
    return cells == list(map(str, range(len(cells))))


def _all_numbers(record: Record) -> bool:
    return {_is_number(cell) for cell in record if cell.strip().lower() not in _VALUES} == {True}


def _is_number(cell: str) -> bool:
    return len(cell) < 100 and bool(_NUMBER.fullmatch(cell))


def _filled(record: Record) -> int:
    return len(record) - record.count("")
