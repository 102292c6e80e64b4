"""Works out a CSV file's delimiter and header from its first records.

Each delimiter gives a reading of those records. The reading in which they agree in width wins,
then the one with the most numbers. If two are equally good, there is no guessing.
"""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from shoal.base.notes import Omission
from shoal.base.plurals import and_more
from shoal.errors import DataError
from shoal.tables.readers.csv import csv_header, csv_quotes
from shoal.tables.readers.csv.csv_header import Record, is_number
from shoal.tables.source import brief
from shoal.tables.table_options import AS_SAVED, TableOptions

SAMPLE_RECORDS = 200
SAMPLE_BYTES = 64 << 10
_MAX_HEADER_BYTES = 4 << 20
MAX_COLUMNS = 100_000
DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
# In a file of one column, a line is a cell whatever it holds.
NO_DELIMITER = "\x1f"

_DECLARATION = re.compile(r'"?sep=([,;\t|])"?[\r\n]')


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
    # Whether spaces follow the delimiters, as when a person types a table.
    is_spaced: bool = False
    # A line that was taken for a header or a title, and may be a row.
    doubtful: Record | None = None
    # Whether the header may be a row, but has words, so that naming a column vouches for it.
    is_weak: bool = False

    def agreement(self) -> float:
        fitting = sum(len(row) == len(self.header) for row in self.sample)
        return fitting / len(self.sample) if self.sample else 1

    def merit(self) -> tuple[bool, float, int, float]:
        fitting = [row for row in self.sample if len(row) == len(self.header)]
        cells = [cell for row in fitting[:20] for cell in row[:200]]
        numbers = sum(map(is_number, cells)) / max(1, len(cells))
        return self.agreement() > 0.5, numbers, -len(self.titles), self.agreement()

    def header_doubt(self, line: Record, name: str) -> DataError:
        return DataError(
            f"cannot tell whether the line {brief(self.delimiter.join(line))} of {name} "
            "is a row of data",
            hint="say --no-header if every line is a row, or --header if the columns have names",
        )

    def notes(self, name: str) -> list[str]:
        notes = []
        if self.delimiter not in (",", NO_DELIMITER):
            notes.append(f"{name} has {DELIMITERS[self.delimiter]} between its cells")
        if self.is_spaced:
            notes.append(f"{name} has spaces after its delimiters, which are dropped")
        if self.titles:
            title = brief(" ".join(filter(None, self.titles[0])))
            more = and_more(len(self.titles))
            notes.append(Omission(f"{name}: skipped the line {title}{more} above the header"))
        if not self.has_header:
            notes.append(
                f"{name} is read as having no header, "
                f"and its columns are column_1 to column_{len(self.header)}"
            )
        elif 2 * sum(map(is_number, names := list(filter(None, self.header)))) > len(names):
            notes.append(f"{name}: the numbers on the first line are taken as the columns' names")
        return notes


def sample(blocks: Iterator[bytes], name: str) -> str:
    """Enough of a file's first lines to tell its dialect by."""
    above, text = b"", b""
    for block in blocks:
        text += block
        if len(above) < _MAX_HEADER_BYTES:  # A sheet's table may start a million rows down.
            filled = text.lstrip(b"\r\n")
            above, text = above + text.removesuffix(filled), filled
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
    return (above + text).decode()


def detect(
    text: str,
    name: str,
    delimiter: str | None = None,
    options: TableOptions = AS_SAVED,
    is_unquoted: Callable[[str], bool] = lambda delimiter: False,
) -> Dialect:
    """`is_unquoted` tells whether the file's quotes are plain characters, given its delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    is_exact = delimiter is not None  # A sheet's cells, whose spaces are their own.
    if not is_exact and (declared := _DECLARATION.match(text)):
        delimiter, text = declared[1], "\n" + text[declared.end() - 1 :].removeprefix("\r")[1:]

    def read(mark: str) -> Dialect | None:
        if '"' in text and is_unquoted(mark):
            return _read(text, mark, name, options.header, is_unquoted=True)
        return (_read if is_exact else _read_spaced)(text, mark, name, options.header)

    marks = [delimiter] if delimiter else [mark for mark in DELIMITERS if mark in text]
    readings = [each for mark in marks if (each := read(mark))]
    if not delimiter:
        readings = [each for each in readings if len(each.header) > 1]
        if (not readings or options.decimal == ",") and (whole := read(NO_DELIMITER)):
            # Lines such as 1,5 are one number each, if that is the decimal mark.
            are_numbers = all(is_number(row[0]) and row[0].count(",") < 2 for row in whole.sample)
            readings = [whole] if not readings or (whole.sample and are_numbers) else readings
    if not readings:
        raise DataError(f"{name} is empty", hint="a table starts with its columns' names")
    best, *others = sorted(readings, key=Dialect.merit, reverse=True)
    if others and others[0].merit() == best.merit():
        raise DataError(
            f"cannot tell whether {DELIMITERS[best.delimiter]} or "
            f"{DELIMITERS[others[0].delimiter]} separate the cells of {name}",
            hint=f"say which on a first line of its own, such as sep={others[0].delimiter}",
        )
    if best.doubtful:
        raise best.header_doubt(best.doubtful, name)
    best.has_empty_rows = _chance_of_empty_row(best) > 1e-6
    return best


def _chance_of_empty_row(dialect: Dialect) -> float:
    """How often all of a row's cells would be empty, by how often each column's is."""
    rows = [row for row in dialect.sample if len(row) == len(dialect.header)]
    columns = zip(dialect.header, zip(*rows, strict=True), strict=False)
    shares = [cells.count("") / len(rows) for name, cells in columns if name is not None]
    return math.prod(shares) if len(shares) > 1 else 0


def _read_spaced(text: str, delimiter: str, name: str, has_header: bool | None) -> Dialect | None:
    """Spaces after the delimiters go if all have one, or if they hide quotes that are needed."""
    plain = _read(text, delimiter, name, has_header)
    if not plain or f"{delimiter} " not in text:
        return plain
    content, mark = text.encode(), delimiter.encode()
    masked = plain
    if '"' in text:
        letters = csv_quotes.masked(content, mark).decode()
        masked = _read(letters, delimiter, name, has_header) or plain
    rows = masked.sample[:20]
    if masked.has_header:
        rows.append([cell or "" for cell in masked.header])
    # Some leave the space out before a quote, as strict readers demand.
    cells = [cell for row in rows for cell in row[1:] if cell not in ("", csv_quotes.QUOTED)]
    is_spaced = bool(cells) and all(cell[0] == " " for cell in cells)
    if not is_spaced and f'{delimiter} "' not in text:
        return plain
    spaced = _read(csv_quotes.unspaced(content, mark).decode(), delimiter, name, has_header)
    if not spaced or len(spaced.titles) > max(len(plain.titles), len(masked.titles)):
        return plain  # The spaces showed that a line was prose, and no header.
    if is_spaced or spaced.agreement() > plain.agreement():
        spaced.is_spaced = True
        return spaced
    return plain


def _read(
    text: str, delimiter: str, name: str, has_header: bool | None, is_unquoted: bool = False
) -> Dialect | None:
    lines, quote = io.StringIO(text, newline=""), None if is_unquoted else '"'
    reader = enumerate(csv.reader(lines, delimiter=delimiter, quotechar=quote))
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
    at = 0 if has_header is False else csv_header.header_place(records, numbers, has_header)
    titles, first, rows = records[:at], records[at], records[at + 1 :]
    dialect = Dialect(delimiter, list(first), numbers[at] + 1, titles, rows)
    if has_header is None:
        has_header = csv_header.is_header(first, rows)
        dialect.doubtful = next((t for t in titles if csv_header.may_be_row(t, rows)), None)
        if csv_header.has_words(first):
            dialect.is_weak = has_header is None or csv_header.resembles_rows(first, rows)
        elif has_header is None:
            dialect.doubtful = dialect.doubtful or first
    if has_header is False:
        dialect.header = [f"column_{n + 1}" for n in range(csv_header.usual_width(records))]
        dialect.has_header, dialect.preamble, dialect.sample = False, numbers[at], records[at:]
        return dialect
    if len(first) > 1 and rows and all(len(row) == len(first) + 1 for row in rows):
        if not any(row[-1] for row in rows):
            dialect.header, dialect.has_spare = [*first, None], True
        elif text[0] == '"' and all(row[0] == str(n) for n, row in enumerate(rows, 1)):
            dialect.header = ["", *first]  # R gives its row numbers no cell in the header.
    for place, cell in enumerate(dialect.header):
        if cell == "" and not any(row[place : place + 1] > [""] for row in rows):
            dialect.header[place] = None
    return dialect
