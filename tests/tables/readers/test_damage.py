"""Damage in a binary table is an error, and no rows of a sound one are passed over."""

import io

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tables.reading import read, save

from shoal.errors import DataError
from shoal.tables.writers.parquet_file import ParquetSink

ONE, TWO = (
    pa.table({"x": [1.5, 2.5], "t": ["abc", "d"]}),
    pa.table({"x": [3.5, 4.5], "t": ["efg", "h"]}),
)
BOTH = pa.concat_tables([ONE, TWO])


def arrow(table, new=pa.ipc.new_stream):
    with new(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def npy(*arrays):
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array)
    return file.getvalue()


def test_a_page_that_fails_its_checksum_is_an_error(tmp_path):
    values = np.random.default_rng(0).random(100)
    sink = ParquetSink(file := io.BytesIO(), pa.schema({"x": pa.float64()}))
    sink.write(pa.record_batch({"x": values}))
    sink.close()
    assert read(save(tmp_path / "t.parquet", file.getvalue())) == {"x": values.tolist()}
    damaged = file.getvalue().replace(values[50].tobytes(), bytes(8))
    with pytest.raises(DataError, match=r"t\.parquet.*CRC"):
        read(save(tmp_path / "t.parquet", damaged))


def test_all_streams_of_a_file_are_read(tmp_path):
    path = save(tmp_path / "t.arrows", arrow(ONE) + arrow(ONE[:0]) + arrow(TWO))
    for skip in range(5):
        assert read(path, skip=skip) == BOTH[skip:].to_pydict()


def test_all_arrays_of_a_file_are_read(tmp_path):
    values = np.arange(10).reshape(5, 2)
    path = save(tmp_path / "t.npy", npy(values[:2], values[:0], np.asfortranarray(values[2:])))
    for skip in range(6):
        assert read(path, skip=skip) == {"values": values[skip:].tolist()}


def test_a_zero_does_not_end_a_text_of_numpy(tmp_path):
    assert read(save(tmp_path / "t.npy", npy(["a\0b"]))) == {"values": ["a\0b"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.arrows", arrow(ONE) + arrow(TWO.select(["x"])), "and later 'x: double'"),
        ("t.arrows", arrow(ONE) + b"rubbish", "is no stream"),
        ("t.arrows", arrow(ONE) + arrow(TWO, pa.ipc.new_file), "is no stream"),
        *[("t.arrows", (arrow(ONE) + arrow(TWO))[:-cut], "as Arrow") for cut in (2, 4, 6, 20)],
        ("t.arrows", arrow(ONE).replace(b"abc", b"a\xffc"), "UTF"),
        ("t.arrows", arrow(ONE).replace(b"\3\0\0\0\4\0\0\0", b"\x7f\0\0\0\4\0\0\0"), "[Oo]ffset"),
        ("t.arrow", arrow(ONE, pa.ipc.new_file) + arrow(TWO, pa.ipc.new_file), "several files"),
        ("t.parquet", parquet(ONE) + parquet(TWO), "several files"),
        ("t.parquet", parquet(ONE[:1]) + parquet(BOTH, write_page_index=True), "several files"),
        ("t.parquet", parquet(ONE) + parquet(ONE[:0]), "several files"),
        ("t.npy", npy(np.ones((2, 3)), np.ones(2)), "different rows"),
        ("t.npy", npy(np.ones(2)) + bytes(8), "is no array"),
        ("t.npy", npy(np.ones(2), np.ones(2))[:-1], "too short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_lose_rows_is_an_error(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message) as caught:
        read(save(tmp_path / name, content))
    assert caught.value.hint


def test_indexes_before_a_footer_are_no_second_file(tmp_path):
    table = pa.table({"t": ["PAR1PAR1 is text"] * 50})
    content = parquet(table, write_page_index=True, row_group_size=1, compression="none")
    assert read(save(tmp_path / "t.parquet", content)) == table.to_pydict()
    pl.from_arrow(table).write_parquet(tmp_path / "polars.parquet")
    pl.from_arrow(table).write_ipc(tmp_path / "polars.arrow")
    assert read(tmp_path / "polars.parquet") == read(tmp_path / "polars.arrow") == table.to_pydict()
