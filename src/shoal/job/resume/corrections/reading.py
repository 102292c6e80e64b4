"""Tests of whether a correction reaches a job's data."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from shoal.errors import DataError
from shoal.job.options import Job
from shoal.job.setup import Setup
from shoal.tables import json_text
from shoal.tables.arrays import is_text
from shoal.tables.formats import format_of
from shoal.tables.readers.csv.csv_source import CsvSource
from shoal.tables.readers.json.json_source import JsonSource
from shoal.tables.readers.npy_source import NpySource
from shoal.tables.readers.parquet.parquet_source import ParquetSource
from shoal.tables.readers.parts import PartsSource
from shoal.tables.source import is_number
from shoal.tasks.images.image_task import ImageTask
from shoal.tasks.tables.categories import Lookup, distinct_texts

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_JSON_FILE = re.compile(r"\.(ndjson|jsonl?)(\.gz|\.zstd?)?$", re.IGNORECASE)
_FRACTION = re.compile(r"-?(?:\d+(?=[.eE])(?:\.\d+)?(?:[eE][+-]?\d+)?|Infinity)")
# Until then, some zones' offsets had seconds.
_YEAR_OF_WHOLE_MINUTES = 1973


class TableTests:
    def __init__(self, job: Job, setup: Setup) -> None:
        self._job, self._source, self._task = job, setup.source, setup.task
        self._kept, self._fields = setup.kept, [*setup.kept, *setup.feeder.reads]
        self._parts = (
            setup.source.parts if isinstance(setup.source, PartsSource) else [setup.source]
        )

    def has_odd_quotes(self) -> bool:
        return any(isinstance(each, CsvSource) and each.has_odd_quotes() for each in self._parts)

    def has_guessed_mark(self) -> bool:
        """Columns that the model does not read could settle the decimal mark of `1.234`."""
        names = [each.name for each in self._task.feeder.reads if is_number(each.type)]
        parts = (each for each in self._parts if isinstance(each, CsvSource))
        return any(each.has_unsettled_mark(names) for each in parts)

    def has_respelled_numbers(self) -> bool:
        """Numbers went by way of a float, so `1.10` came out as `1.1`."""
        if not isinstance(self._parts[0], JsonSource):
            return False
        for field, array in self._columns([each for each in self._fields if is_text(each.type)]):
            for text in filter(None, array.unique().to_pylist()):
                if json_text.holds_json(field):
                    numbers = _FRACTION.findall(_JSON_STRING.sub("", text))
                else:
                    numbers = [text] if _FRACTION.fullmatch(text) else []
                if any(repr(float(number)) != number for number in numbers):
                    return True
        return False

    def has_unnoticed_members(self) -> bool:
        """Parts were known for JSON only by these names, and a map got null for an absent key."""
        is_json = isinstance(self._source, PartsSource) and self._source.has_members
        was_known = any(_JSON_FILE.search(file.name) for file in self._source.files)
        return is_json and not was_known and bool(self._task.engine.info.edges.inputs)

    def has_odd_kept_values(self) -> bool:
        """Old zoned times lost their seconds in text, and NumPy's texts ended at a NUL."""
        if isinstance(self._parts[0], NpySource):
            texts = self._columns([each for each in self._fields if is_text(each.type)])
            return any(pc.any(pc.match_substring(array, "\0")).as_py() for _, array in texts)
        if not self._job.output or format_of(self._job.output).keeps != "verbatim":
            return False
        times = self._columns([each for each in self._kept if getattr(each.type, "tz", None)])
        years = (pc.min(pc.year(array)).as_py() for _, array in times)
        return any(year is not None and year < _YEAR_OF_WHOLE_MINUTES for year in years)

    def has_kept_infinities(self) -> bool:
        """They were null in JSON."""
        kept = [each for each in self._kept if re.search("float|double", str(each.type))]
        return any(
            json_text.spell(array, kept=True) != json_text.spell(array)
            for _, array in self._columns(list(filter(json_text.is_kept, kept)))
        )

    def has_odd_categories(self, categories: Sequence[Sequence[str]]) -> bool:
        """Whether a cell is empty, or is one of the categories in another spelling."""
        known, lookups = set[str]().union(*categories), list(map(Lookup, categories))
        for _, array in self._columns(self._task.feeder.reads if categories else []):
            if array.null_count:
                return True
            cells = distinct_texts(array) if is_text(array.type) else None
            for text in set(cells[1] if cells else ()) - (known - {""}):
                if any(x.place(text) is not None or x.is_missing(text) for x in lookups):
                    return True
        return False

    def has_odd_images(self) -> bool:
        if not isinstance(self._task, ImageTask):
            return False
        from PIL import Image

        from shoal.tasks.images.depth import is_deep

        column = self._task.feeder.column
        for _, array in self._columns([column.field]):
            for file in filter(None, (cell.file for cell in column.cells(array))):
                try:
                    with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
                        is_keyed = image.mode == "L" and "transparency" in image.info
                        if is_deep(image) or is_keyed or image.format == "JPEG2000":
                            return True
                        if self._job.rejects and image.format == "PNG":
                            image.load()  # Text may follow the pixels.
                except Exception as error:  # Pillow has no one error for a broken file.
                    if "MAX_TEXT" in str(error):
                        return True
        return False

    def is_damaged(self) -> bool:
        if not isinstance(self._parts[0], ParquetSource):
            return False
        try:
            for _ in self._source.batches(self._fields):
                pass
        except DataError:
            return True
        return False

    def _columns(self, fields: Sequence[pa.Field]) -> Iterator[tuple[pa.Field, pa.Array]]:
        """As far as the table can be read, since the job got no further."""
        with suppress(DataError):
            for arrays in self._source.batches(fields) if fields else ():
                yield from zip(fields, arrays, strict=True)
