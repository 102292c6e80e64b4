"""Writes JSON Lines."""

from typing import BinaryIO

import pyarrow as pa

from shoal.tables import json_text
from shoal.tables.writers.sink import Sink, in_slices


class JsonlSink(Sink):
    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        super().__init__(file, schema)
        json_text.check_spellable(schema)

    def write(self, batch: pa.RecordBatch) -> None:
        for part in in_slices(batch):
            self.file.write("".join([f"{line}\n" for line in json_lines(part)]).encode())


def json_lines(batch: pa.RecordBatch) -> list[str]:
    keys = list(map(json_text.quote, batch.schema.names))
    columns = [
        [text or "null" for text in array.to_pylist()]
        if json_text.holds_json(field)
        else json_text.spell(array, json_text.is_kept(field))
        for field, array in zip(batch.schema, batch.columns, strict=True)
    ]
    return [json_text.spell_object(keys, row) for row in zip(*columns, strict=True)]
