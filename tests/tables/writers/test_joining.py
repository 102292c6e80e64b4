"""Parquet files that are joined into one, row group by row group."""

import datetime
import os

import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shoal.tables.writers.byte_range import ByteRange
from shoal.tables.writers.parquet_file import JoiningParquetSink, ParquetSink


def batch(start, stop):
    numbers = range(start, stop)
    columns = {
        "id": pa.array(numbers, pa.int64()),
        "kind": pa.array([str(n % 3) for n in numbers], pa.string()).dictionary_encode(),
        "day": pa.array([datetime.date.fromordinal(7 * 10**5 + n) for n in numbers], pa.date32()),
        "vector": pa.array([[n, -n] if n % 5 else None for n in numbers], pa.list_(pa.float32())),
        **{f"flag {at}": pa.array([n % 2 == 0 for n in numbers], pa.bool_()) for at in range(15)},
    }
    return pa.record_batch(columns)


@pytest.mark.parametrize("pieces", [0, 1, 20])
@pytest.mark.parametrize("kernel_copies", [True, False])
def test_the_joined_file_is_the_table(tmp_path, monkeypatch, pieces, kernel_copies):
    if not kernel_copies:
        monkeypatch.delattr(os, "copy_file_range", raising=False)
    schema, piece, whole = batch(0, 0).schema, tmp_path / "piece", tmp_path / "whole.parquet"
    with whole.open("wb") as file:
        joined = JoiningParquetSink(file, schema)
        for start in range(0, 100 * pieces, 100):
            joined.write(batch(start, start + 10))
            with piece.open("w+b") as own:
                own.write(b"before")
                sink = ParquetSink(own, schema)
                sink.write(batch(start + 10, start + 100))
                sink.close()
                own.flush()
                joined.join(ByteRange(own.fileno(), 6, own.tell() - 6))
        joined.close()
    expected = batch(0, 100 * pieces)
    assert pq.read_schema(whole) == schema
    assert pq.read_table(whole).to_pylist() == expected.to_pylist()
    assert polars.read_parquet(whole).to_dicts() == expected.to_pylist()
    assert pq.read_table(whole, filters=[("id", "==", 50)]).num_rows == bool(pieces)


def test_a_piece_that_is_cut_short_is_noticed(tmp_path):
    (tmp_path / "piece").write_bytes(b"abc")
    with (
        (tmp_path / "piece").open("rb") as piece,
        (tmp_path / "whole").open("wb") as whole,
        pytest.raises(OSError, match="cut short"),
    ):
        ByteRange(piece.fileno(), 0, 10).copy_to(whole.fileno())
