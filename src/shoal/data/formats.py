"""Chooses a reader or a writer by a file's extension, and imports only that one."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path

from shoal.data.sink import Sink
from shoal.data.source import Form, Source, unreadable
from shoal.errors import DataError


@dataclass(frozen=True)
class Format:
    source: type[Source]
    sink: type[Sink]
    # The form in which a kept column reaches this format unchanged.
    keeps: Form


def format_of(path: Path) -> Format:
    match path.suffix.lower():
        case ".csv":
            from shoal.data.csv_file import CsvSink, CsvSource

            return Format(CsvSource, CsvSink, "verbatim")
        case ".jsonl" | ".ndjson":
            from shoal.data.jsonl_file import JsonlSink, JsonlSource

            return Format(JsonlSource, JsonlSink, "verbatim")
        case ".parquet":
            from shoal.data.parquet_file import ParquetSink, ParquetSource

            return Format(ParquetSource, ParquetSink, "typed")
    raise DataError(
        f"cannot tell the format of {path} from its extension",
        hint="shoal reads and writes .csv, .parquet and .jsonl files",
    )


def open_source(path: Path) -> Source:
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        raise unreadable(path, error) from error
    if not stat.S_ISREG(mode):
        raise DataError(
            f"{path} is a folder, a pipe or a device", hint="name one .csv, .parquet or .jsonl file"
        )
    return format_of(path).source(path)
