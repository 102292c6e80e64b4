"""Chooses a reader or a writer, and imports only that one."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.base.threads import available_threads
from shoal.errors import DataError
from shoal.tables.readers.json.types import JsonType
from shoal.tables.readers.media_source import MediaSource
from shoal.tables.source import ANYTHING, Form, Source, Wanted
from shoal.tables.storage.files import File
from shoal.tables.storage.finding import (
    detect_format,
    find_documents,
    find_files,
    find_media,
    is_plain_text,
    root_of,
)
from shoal.tables.table_options import AS_SAVED, TableOptions
from shoal.tables.writers.sink import Sink, spelled


@dataclass(frozen=True)
class Format:
    sink: type[Sink]
    # The form in which a kept column reaches this format unchanged.
    keeps: Form
    # Whether rows that another process has written can be copied in as they are.
    joins: bool = True


def format_of(path: Path) -> Format:
    """The format in which to write an output."""
    match ".jsonl" if str(path) == "-" else path.suffix.lower():
        case ".csv":
            from shoal.tables.writers.csv_file import CsvSink

            return Format(CsvSink, "verbatim")
        case ".jsonl" | ".ndjson":
            from shoal.tables.writers.jsonl_file import JsonlSink

            return Format(JsonlSink, "verbatim")
        case ".parquet":
            from shoal.tables.writers.parquet_file import ParquetSink

            return Format(ParquetSink, "exact")
        case ".npy":
            from shoal.tables.writers.npy_file import NpySink

            return Format(NpySink, "exact", joins=False)
    raise DataError(
        f"cannot tell the format of {spelled(path)} from its extension",
        hint="shoal writes .csv, .parquet, .jsonl and .npy files, and - is standard output",
    )


def open_source(
    data: Any,
    threads: int | None = None,
    wanted: Wanted = ANYTHING,
    options: TableOptions = AS_SAVED,
) -> Source:
    """Open a file, folder, glob, s3:// address or "-", or rows that a program holds."""
    if not isinstance(data, str | os.PathLike):
        from shoal.tables.readers.objects import open_objects

        return open_objects(data, wanted)
    address = os.fsdecode(data)
    is_table = wanted.names or options.header is not None
    if not is_table and (found := find_documents(address, wanted.text)):
        from shoal.tables.readers.documents import DocumentSource, LineSource

        [first, *_], _ = found
        if is_plain_text(address) and Path(first.name) == Path(address):
            return LineSource(first, options.encoding)
        return DocumentSource(address, *found, options.encoding)
    if media := find_media(address, wanted):
        return MediaSource(address, *media)
    files, notes = find_files(address)
    json_types: dict[str, JsonType] = {}
    threads = threads or available_threads()
    parts = [_open_file(file, threads, json_types, options) for file in files]
    if address == "-" or [file.name for file in files] == [address]:
        return parts[0]
    from shoal.tables.readers.parts import PartsSource
    from shoal.tables.readers.text import TextSource

    for kind in set(map(type, parts)):
        alike = [part for part in parts if type(part) is kind and isinstance(part, TextSource)]
        for each in alike:
            each.siblings = alike
    for part in parts:
        if json_types:  # A key that one part never has is null there.
            part.names = list(json_types)
    source = PartsSource(address, root_of(address), parts)
    source.notes += notes
    source.other_sheets = list(dict.fromkeys(name for part in parts for name in part.other_sheets))
    return source


def _open_file(
    file: File, threads: int, json_types: dict[str, JsonType], options: TableOptions
) -> Source:
    match kind := detect_format(file):
        case "csv":
            from shoal.tables.readers.csv.csv_source import CsvSource

            return CsvSource(file, threads, options=options)
        case "json" | "jsonl":
            from shoal.tables.readers.json.json_source import JsonSource

            return JsonSource(file, kind == "json", json_types, options)
        case "parquet":
            from shoal.tables.readers.parquet.parquet_source import ParquetSource

            return ParquetSource(file.decompressed())
        case "arrow":
            from shoal.tables.readers.arrow_source import ArrowSource

            return ArrowSource(file.decompressed())
        case "npy":
            from shoal.tables.readers.npy_source import NpySource

            return NpySource(file.decompressed())
    from shoal.tables.readers.xlsx.xlsx_source import XlsxSource

    return XlsxSource(file.decompressed(), options)
