"""Reads CSV in one pass: blocks of whole records go to Arrow's parser on a few threads.

A block is first parsed as if nothing were odd. Only if that fails, or a row comes out empty, are
its records looked at one against another.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.errors import DataError
from shoal.tables.arrays import null_places
from shoal.tables.readers.csv import csv_dialect, csv_quotes
from shoal.tables.readers.csv.csv_arrow import WIDE_COLUMNS, Kinds, Parser
from shoal.tables.readers.csv.csv_records import RecordBlock
from shoal.tables.readers.numbers import Evidence, Notation, hints_at_thousands
from shoal.tables.readers.text import MAX_RECORD_BYTES, TextSource
from shoal.tables.source import BATCH_ROWS, batch_rows, in_even_slices, is_number
from shoal.tables.storage.files import File
from shoal.tables.table_options import AS_SAVED, TableOptions

BLOCK_BYTES = 1 << 20
# Every column costs something in every batch, so a wide table needs larger blocks.
_COLUMN_BYTES = 1 << 10
_MAX_BLOCK_BYTES = 24 << 20
# More parsers than these would outrun the one thread that takes their batches.
_MAX_THREADS = 4

_QUOTING = 'put cells that hold delimiters, quotes or line breaks in quotes, and write " as ""'
_RAGGED = f"give every row a cell for each column; {_QUOTING}"
_UNCLEAR = "give the decimal mark with --decimal . or --decimal , and use only that one"
# pandas' name for a column without one, which it also writes back.
_UNNAMED = re.compile(r"Unnamed: 0(\.\d+)*")

T = TypeVar("T")


class _Wanted(NamedTuple):
    name: str
    place: int
    kind: pa.DataType
    is_number: bool


@dataclass
class _Parsed:
    columns: list[pa.Array]
    blank_lines: int
    # Rows that cannot be read, counted from 0 in the block, with the reason and the remedy.
    faults: dict[int, tuple[str, str]]


class CsvSource(TextSource):
    def __init__(
        self,
        file: File,
        threads: int = 1,
        delimiter: str | None = None,
        options: TableOptions = AS_SAVED,
    ) -> None:
        super().__init__(file, options.encoding)
        self._options = options
        # Whether quotes are plain characters, for each delimiter that was asked about.
        self._unquoted: dict[str, bool] = {}
        self._evidences: dict[tuple[str, ...], Evidence] = {}
        self._threads = min(threads, _MAX_THREADS)
        sample = csv_dialect.sample(self.blocks(csv_dialect.SAMPLE_BYTES), self.path)
        self._dialect = dialect = csv_dialect.detect(
            sample, self.path, delimiter, options, self._is_unquoted
        )
        self._delimiter = dialect.delimiter.encode()
        self._width = len(dialect.header)
        self.notes += dialect.notes(self.path)
        named = [(at, name) for at, name in enumerate(dialect.header) if name is not None]
        self.names = [name or f"Unnamed: {at}" for at, name in named]
        self._places = {name: at for name, (at, _) in zip(self.names, named, strict=True)}
        self.index_columns = [name for name in self.names if _UNNAMED.fullmatch(name)]
        if options.header is None and dialect.has_header:
            self.guessed_header = dialect.header_doubt([n or "" for n in dialect.header], self.path)
        self.has_weak_header = dialect.is_weak
        # A folder may have thousands of parts, all open at once.
        del dialect.sample[20:]

    def estimate_rows(self) -> int:
        first = next(self._records(BLOCK_BYTES // 4), None)
        if not first or self.estimated_bytes <= BLOCK_BYTES:
            return self.count_rows()
        letters = self.estimated_bytes / self.letter_bytes
        return int(letters * np.sum(~first.is_blank) / len(first.text))

    def count_rows(self) -> int:
        return sum(int(np.count_nonzero(~block.is_blank)) for block in self._records(BLOCK_BYTES))

    def describe_columns(self) -> str:
        described = super().describe_columns()
        if len(self.names) == 1:
            return f"{described}; cells are separated by commas, semicolons, tabs or bars"
        return described

    def batches(self, fields: Sequence[pa.Field], skip: int = 0) -> Iterator[list[pa.Array]]:
        for field in fields:
            self.require(field.name)
        wanted = [_Wanted(f.name, self._places[f.name], f.type, is_number(f.type)) for f in fields]
        notation = self._notation([each.name for each in wanted if each.is_number])
        kinds = _kinds(wanted, notation)
        most = batch_rows(fields)
        # Text takes the model far longer than the parser, so reading ahead would only cost memory.
        is_text = most == BATCH_ROWS
        is_wide = len(fields) >= WIDE_COLUMNS
        wide = min(len(fields) * _COLUMN_BYTES, _MAX_BLOCK_BYTES) if is_wide else 0
        blocks = self._records(BLOCK_BYTES if is_text else max(2 * BLOCK_BYTES, wide))
        threads = 1 if is_text else min(self._threads, _MAX_BLOCK_BYTES // max(wide, 1))
        self.blank_lines = done = 0

        def unskipped() -> Iterator[RecordBlock]:
            nonlocal done
            for block in blocks:
                if skip:
                    rows = int(np.count_nonzero(~block.is_blank))
                    if done + rows <= skip:
                        done += rows
                        self.blank_lines += len(block.is_blank) - rows
                        continue
                yield block
                yield from blocks

        def parse(block: RecordBlock) -> _Parsed:
            return self._parse(block, wanted, kinds, notation)

        for parsed in _in_order(parse, unskipped(), threads):
            self.blank_lines += parsed.blank_lines
            for at, (reason, hint) in sorted(parsed.faults.items()):
                if done + at >= skip:
                    self.refuse_row(done + at + 1, reason, hint)
            yield from in_even_slices(parsed.columns, max(0, skip - done), most)
            done += len(parsed.columns[0]) if fields else 0

    def row_lines(self) -> Iterator[NDArray[np.int64]]:
        line, preamble = 1, self._dialect.preamble
        for block in self._whole_records(BLOCK_BYTES):
            starts = block.edges[:-1]
            counts_lines = self.unit == "line"
            before = block.lines_before(starts) if counts_lines else np.arange(len(starts))
            yield line + before[preamble:][~block.is_blank[preamble:]]
            preamble = max(0, preamble - len(starts))
            line += len(block.breaks if counts_lines else starts)

    def _records(self, size: int) -> Iterator[RecordBlock]:
        """The blocks of records below the header."""
        preamble = self._dialect.preamble
        for block in self._whole_records(size):
            if preamble:
                above = min(preamble, len(block.edges) - 1)
                preamble -= above
                block = replace(block, text=block.text[block.edges[above] :])
            if block.text:
                yield from block.in_pieces(self._width)

    def _whole_records(self, size: int) -> Iterator[RecordBlock]:
        dialect = self._dialect
        held: list[bytes] = []
        done = 0
        for text in self.blocks(size):
            held.append(text if text.endswith((b"\n", b"\r")) else text + b"\n")
            has_quotes = b'"' in text
            if len(held) == 1 or has_quotes:
                text = b"".join(held)
                is_unquoted = not has_quotes or self._is_unquoted(dialect.delimiter)
                if dialect.is_spaced and not is_unquoted:
                    text = csv_quotes.unspaced(text, self._delimiter)
                block = RecordBlock(text, self._delimiter, dialect.has_empty_rows, is_unquoted)
                # A broken quote that spans lines may have swallowed rows, so no job can go on.
                for line in block.runaway_quotes()[:1]:
                    raise self._misquoted(size, done, line, "is not closed at its cell's end")
                cut = int(block.edges[-1]) if len(block.quotes) % 2 else len(block.text)
                held = [block.text[cut:]] if cut < len(block.text) else []
                if cut:
                    yield replace(block, text=block.text[:cut]) if held else block
                    done += 1
            if sum(map(len, held)) > MAX_RECORD_BYTES:
                limit = f"{MAX_RECORD_BYTES >> 20} MiB"
                raise self._misquoted(size, done, 0, f"is not closed within {limit}")
        if held:
            raise self._misquoted(size, done, 0, "is never closed")

    def _misquoted(self, size: int, blocks: int, lines: int, problem: str) -> DataError:
        """The error for a quote that comes after so many blocks of this size, and lines."""
        lines += sum(len(block.breaks) for block in islice(self._whole_records(size), blocks))
        return DataError(f"line {lines + 1} of {self.path}: a quote {problem}", hint=_QUOTING)

    def has_odd_quotes(self) -> bool:
        """Whether any quote follows a delimiter's space, or is a plain character in every place."""
        dialect = self._dialect
        is_odd = dialect.is_spaced or self._is_unquoted(dialect.delimiter)
        return is_odd and any(b'"' in block for block in self.blocks(BLOCK_BYTES))

    def has_unsettled_mark(self, names: list[str]) -> bool:
        """Whether these columns leave their decimal mark open, where a guess could go wrong."""
        own = self._evidence(tuple(names))
        if self._delimiter == b"," or own.marks or not own.has_unclear:
            return False
        mark = self._notation(names).mark
        return mark is None or bool(self._sample_marks() - {mark})

    def _is_unquoted(self, delimiter: str) -> bool:
        """Text with tabs or bars, or with a cell to a line, is often written without quoting."""
        is_list = delimiter == csv_dialect.NO_DELIMITER and ".csv" not in self.path.lower()
        if not (is_list or delimiter in "\t|"):
            return False
        if delimiter not in self._unquoted:
            blocks = self.blocks(BLOCK_BYTES)
            self._unquoted[delimiter] = csv_quotes.are_text(blocks, delimiter.encode())
        return self._unquoted[delimiter]

    def _notation(self, names: list[str]) -> Notation:
        """How the numbers in these columns are written, by the first cells that leave no doubt."""
        if not names or self._options.decimal:
            return Notation.given(self._options.decimal)
        evidence = self._evidence(tuple(names))
        if self._delimiter == b",":
            # Commas in numbers need quotes here, and a stray one is likelier a slip.
            notation = evidence.notation() if len(evidence.marks) == 1 else Notation()
        else:
            notation, marks = evidence.notation(), evidence.marks
            if evidence.has_unclear and not marks:
                alike = (part for part in self.siblings if part._delimiter == self._delimiter)
                marks = {mark for part in alike for mark in part._evidence(tuple(names)).marks}
                notation = Notation(min(marks) if len(marks) == 1 else None)
                if not marks and self._delimiter != b";" and not self._hints_at_commas(names):
                    notation = Notation()
        if notation.mark == ",":
            self.note(f"{self.path} has decimal commas")
        if notation.groups_thousands:
            self.note(f"{self.path} has separators of thousands in its numbers")
        return notation

    def _hints_at_commas(self, names: list[str]) -> bool:
        """Columns that are not read as numbers settle nothing, but can raise a doubt."""
        rows = [row for row in self._dialect.sample if len(row) == self._width]
        columns = ([row[self._places[name]] for row in rows] for name in names)
        return "," in self._sample_marks() or any(map(hints_at_thousands, columns))

    def _sample_marks(self) -> set[str]:
        found = Evidence()
        found.add(cell for row in self._dialect.sample if len(row) == self._width for cell in row)
        return found.marks

    def _evidence(self, names: tuple[str, ...]) -> Evidence:
        if names not in self._evidences:
            places = sorted({self._places[name] for name in names if name in self._places})
            rows = [row for row in self._dialect.sample if len(row) == self._width]
            evidence = Evidence()
            evidence.add(row[place] for row in rows for place in places[:200])
            if self._delimiter != b"," and places:
                self._seek_evidence(evidence, places)
            self._evidences[names] = evidence
        return self._evidences[names]

    def _seek_evidence(self, evidence: Evidence, places: list[int]) -> None:
        blocks = self._records(BLOCK_BYTES)
        while not evidence.marks and (block := next(blocks, None)):
            if b"," in block.text or b"." in block.text:
                text, _ = self._tidied(block)
                columns = self._arrow(text, dict.fromkeys(places, pa.string()))
                evidence.add_column(pa.concat_arrays(columns.values()))

    def _parse(
        self, block: RecordBlock, wanted: list[_Wanted], kinds: Kinds, notation: Notation
    ) -> _Parsed:
        integers = [place for place, kind in kinds.items() if pa.types.is_integer(kind)]
        if integers and block.may_have_hex:
            kinds = kinds | dict.fromkeys(integers, pa.string())

        def attempt(text: bytes) -> dict[int, pa.Array] | None:
            try:
                return self._arrow(text, kinds, notation.mark or ".")
            except pa.ArrowInvalid:
                return None

        parsed = _Parsed([], 0, {})
        is_plain = not (self._dialect.has_spare or len(block.broken_quotes) or block.is_void)
        read = attempt(block.text) if is_plain else None
        if read is None or (_may_have_blanks(list(read.values())) and block.is_blank.any()):
            text, ragged = self._tidied(block)
            parsed.blank_lines = int(np.count_nonzero(block.is_blank))
            parsed.faults = {at: (reason, _RAGGED) for at, reason in ragged.items()}
            read = None if is_plain and text is block.text else attempt(text)
            if read is None:
                read = self._arrow(text, dict.fromkeys(kinds, pa.string()))
            if ragged:
                read = {place: _nulled(column, list(ragged)) for place, column in read.items()}
        has_quotes = self._dialect.is_spaced and b'"' in block.text and not block.is_unquoted
        for name, place, kind, wants_numbers in wanted:
            column = texts = read[place]
            is_text = isinstance(column, pa.StringArray)
            if is_text and self._dialect.is_spaced:
                column = texts = _unspaced(column, has_quotes)
            if is_text and wants_numbers:
                column, unclear = notation.read(texts, kind)
                for at in unclear:
                    reason = f"{texts[at].as_py()!r} in column {name!r} {notation.doubt}"
                    parsed.faults.setdefault(at, (reason, _UNCLEAR))
            parsed.columns.append(column)
        return parsed

    def _tidied(self, block: RecordBlock) -> tuple[bytes, dict[int, str]]:
        """The block without blank records and with bad ones emptied, and what those lacked."""
        if block.is_void:
            return b"", {}
        widths, edges, is_blank = block.widths(), block.edges, block.is_blank
        is_misquoted = np.zeros(len(widths), bool)
        is_misquoted[np.searchsorted(edges, block.quotes[block.broken_quotes], "right") - 1] = True
        is_bad = is_misquoted | (widths != self._width)
        if self._dialect.has_spare:
            is_bad |= ~block.ends_in_delimiter()
        is_bad &= ~is_blank
        if not (is_bad.any() or is_blank.any()):
            return block.text, {}
        kept = np.frombuffer(block.text, np.uint8)[np.repeat(~is_blank, np.diff(edges))].tobytes()
        edges = np.append(0, np.diff(edges)[~is_blank].cumsum())
        widths, is_misquoted = widths[~is_blank], is_misquoted[~is_blank]
        columns = self._width - self._dialect.has_spare
        header = "1 column" if columns == 1 else f"{columns} columns"
        pieces, reasons, start = [], {}, 0
        for at in np.flatnonzero(is_bad[~is_blank]).tolist():
            pieces += [kept[start : edges[at]], b'""' + self._delimiter * (self._width - 1) + b"\n"]
            start = edges[at + 1]
            reasons[at] = f"the header has {header}, but this row has {widths[at]}"
            if is_misquoted[at]:
                reasons[at] = "a quoted cell goes on after its closing quote"
            elif widths[at] == columns:
                reasons[at] += " and lacks the other rows' last delimiter"
        return b"".join([*pieces, kept[start:]]), reasons

    def _arrow(self, text: bytes, kinds: Kinds, mark: str = ".") -> dict[int, pa.Array]:
        delimiter = self._dialect.delimiter
        parser = Parser(delimiter, self._width, self._unquoted.get(delimiter, False))
        return parser.parse(text, kinds, mark)


def _kinds(wanted: list[_Wanted], notation: Notation) -> Kinds:
    """The types that Arrow is asked for. What comes as text is converted afterwards."""
    kinds: Kinds = {}
    text, half = pa.string(), pa.float16()
    for _, place, kind, wants_numbers in wanted:
        is_direct = notation.mark and wants_numbers and kind != half
        kinds[place] = kind if is_direct and kinds.get(place, kind) == kind else text
    return kinds


def _may_have_blanks(columns: list[pa.Array]) -> bool:
    """Whether some row has no number, and no text that starts with more than a space."""
    is_empty = np.ones(len(columns[0]) if columns else 0, bool)
    for column in columns:
        _, values, *data = column.buffers()
        if data:
            offsets = np.frombuffer(values, np.int32, len(column) + 1, 4 * column.offset)
            letters = np.frombuffer(data[0] or b" ", np.uint8)
            is_empty &= (np.diff(offsets) == 0) | (letters.take(offsets[:-1], mode="clip") <= 32)
        elif column.null_count:
            is_null = np.zeros(len(column), bool)
            is_null[null_places(column)] = True
            is_empty &= is_null
        else:
            return False
        if not is_empty.any():
            return False
    return True


def _unspaced(texts: pa.Array, has_quotes: bool) -> pa.Array:
    """Cells without the spaces before them. In a block with quotes, most are gone already."""
    import pyarrow.compute as pc

    pattern = r'^ +(")' if has_quotes else r"^ +()"
    return pc.replace_substring_regex(texts, pattern, r"\1", max_replacements=1)


def _nulled(column: pa.Array, rows: list[int]) -> pa.Array:
    if column.type != pa.string():
        return column  # An empty number is null already.
    column = pa.concat_arrays([column])  # A slice's buffers start elsewhere.
    is_valid = np.ones(len(column), bool)
    is_valid[rows] = False
    validity = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    return pa.Array.from_buffers(column.type, len(column), [validity, *column.buffers()[1:]])


def _in_order(
    work: Callable[[RecordBlock], T], blocks: Iterator[RecordBlock], threads: int
) -> Iterator[T]:
    """Like `map`, with a bounded number of blocks in the hands of other threads."""
    if threads == 1:
        yield from map(work, blocks)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads, "shoal-csv") as pool:
        for block in blocks:
            pending.append(pool.submit(work, block))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
