"""Hands whole records to Arrow's parser."""

import codecs
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from shoal.tables.arrays import from_numbers
from shoal.tables.readers.csv.csv_records import RecordBlock
from shoal.tables.readers.numbers import MISSING

# The type in which each column is wanted, by its place.
Kinds = dict[int, pa.DataType]

# With more columns, Arrow's work for each of them outweighs its work on their cells.
WIDE_COLUMNS = 1000


@dataclass(frozen=True)
class Parser:
    delimiter: str
    width: int
    is_unquoted: bool = False

    def parse(self, text: bytes, kinds: Kinds, mark: str = ".") -> dict[int, pa.Array]:
        """Raises `ArrowInvalid` if a record has another width, or a cell another type."""
        if not text:
            return {place: pa.nulls(0, kind) for place, kind in kinds.items()}
        found = {}
        if len(kinds) >= WIDE_COLUMNS:
            with suppress(pa.ArrowInvalid):  # A column of text may stand among the numbers.
                found = self._as_one_column(text, kinds, mark)
        rest = {place: kind for place, kind in kinds.items() if place not in found}
        return found | self._by_column(text, rest, mark) if rest else found

    def _as_one_column(self, text: bytes, kinds: Kinds, mark: str) -> dict[int, pa.Array]:
        """The columns of the middle one's type, parsed with a cell to a line and then turned."""
        usual = kinds[sorted(kinds)[len(kinds) // 2]]
        places = [place for place, kind in kinds.items() if kind is usual or kind == usual]
        first, last = min(places), max(places)
        block = RecordBlock(text, self.delimiter.encode(), is_unquoted=self.is_unquoted)
        lines = block.between(first, last, self.width)
        if not lines or any(b'"' in line for line in lines):
            return {}
        rows, cells = len(lines), b"\n".join([*lines, b""])
        del lines
        cells = cells.replace(block.delimiter, b"\n")
        flat = Parser(self.delimiter, 1)._by_column(cells, {0: usual}, mark)[0]
        order = np.add.outer(np.array(places) - first, np.arange(rows) * (last + 1 - first))
        turned = flat.take(from_numbers(order.reshape(-1)))
        return {place: turned.slice(at * rows, rows) for at, place in enumerate(places)}

    def _by_column(self, text: bytes, kinds: Kinds, mark: str) -> dict[int, pa.Array]:
        # Arrow would drop a byte-order mark at the start of every block.
        guard = codecs.BOM_UTF8 * text.startswith(codecs.BOM_UTF8)
        table = arrow_csv.read_csv(
            pa.BufferReader(guard + text),
            arrow_csv.ReadOptions(
                use_threads=False,
                block_size=len(text) + 4,
                column_names=list(map(str, range(self.width))),
            ),
            arrow_csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char=False if self.is_unquoted else '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                column_types={str(place): kind for place, kind in kinds.items()},
                include_columns=list(map(str, kinds)),
                null_values=MISSING,
                decimal_point=mark,
            ),
        )
        return {
            place: column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for place, column in zip(kinds, table.columns, strict=False)
        }
