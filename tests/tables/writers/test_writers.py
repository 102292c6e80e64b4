import csv
import datetime
import decimal
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.errors import DataError, UnsupportedError
from shoal.tables.arrays import from_pieces, from_strings
from shoal.tables.formats import format_of, open_source
from shoal.tables.writers.sink import replacing

NAN, INF = float("nan"), float("inf")
MANY_TYPES = {
    "when": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns")),
    "day": [datetime.date(2024, 1, 2), None],
    "price": [decimal.Decimal("1.50"), None],
    "ratio": [1.0, None],
    "flag": [True, None],
    "raw": [b"\xff", None],
    "city": pa.array(["Zürich", None]).dictionary_encode(),
    "pair": pa.array([[1, 2], None], pa.list_(pa.int8(), 2)),
    "point": [{"x": [1], "name": 'a"b'}, None],
    "counts": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int64())),
    "nothing": [None, None],
}


def write(path, *batches):
    with replacing(path) as file:
        sink = format_of(path).sink(file, batches[0].schema)
        for batch in batches:
            sink.write(batch)
        sink.close()
    return sink


def copy(path, target):
    source = open_source(path)
    schema = pa.schema([source.field(name, format_of(target).keeps) for name in source.names])
    write(target, *(pa.record_batch(arrays, schema) for arrays in source.batches(list(schema))))


def strict_json(path):
    with path.open(newline="\n") as lines:
        return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def cells(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def test_json_has_no_nan_or_infinity(tmp_path):
    vectors = pa.array([[NAN, 0.1], [-INF, INF], None], pa.list_(pa.float32()))
    write(tmp_path / "t.jsonl", pa.record_batch({"v": vectors, "x": [NAN, INF, 0.1]}))
    assert strict_json(tmp_path / "t.jsonl") == [
        {"v": [None, 0.1], "x": None},
        {"v": [None, None], "x": None},
        {"v": None, "x": 0.1},
    ]


def test_float32_survives_as_text_to_the_bit(tmp_path):
    vectors = np.random.default_rng(0).integers(0, 0x7F000000, (300, 500), np.int32).view("f4")
    array = from_pieces([(np.arange(300), vectors)], 300, vectors.dtype, 1)
    write(tmp_path / "t.jsonl", pa.record_batch({"v": array}))
    found = np.array([row["v"] for row in strict_json(tmp_path / "t.jsonl")], np.float32)
    np.testing.assert_array_equal(found, vectors)


def test_parquet_columns_keep_their_types_or_get_a_spelling(tmp_path):
    source = tmp_path / "in.parquet"
    pq.write_table(pa.table(MANY_TYPES), source)
    for name in ("t.parquet", "t.jsonl", "t.csv"):
        copy(source, tmp_path / name)
    assert pq.read_table(tmp_path / "t.parquet").equals(pq.read_table(source))
    assert strict_json(tmp_path / "t.jsonl") == [
        {
            "when": "2023-11-14 22:13:20.123456789",
            "day": "2024-01-02",
            "price": 1.5,
            "ratio": 1.0,
            "flag": True,
            "raw": "/w==",
            "city": "Zürich",
            "pair": [1, 2],
            "point": {"x": [1], "name": 'a"b'},
            "counts": [{"key": "a", "value": 1}],
            "nothing": None,
        },
        dict.fromkeys(MANY_TYPES),
    ]
    _, first, second = cells(tmp_path / "t.csv")
    assert first[2:8] == ["1.50", "1.0", "true", "/w==", "Zürich", "[1,2]"]
    assert set(second) == {""}


def test_json_values_come_out_as_they_went_in(tmp_path):
    values = [1, 1.0, "1", 2**70, True, {"a": [1, "x"]}, {"b": None}, None, "", "=1"]
    source = tmp_path / "in.jsonl"
    source.write_text("".join(json.dumps({"v": value}) + "\n" for value in values))
    copy(source, tmp_path / "t.jsonl")
    assert repr([row["v"] for row in strict_json(tmp_path / "t.jsonl")]) == repr(values)
    copy(source, tmp_path / "t.csv")
    found = [cell for (cell,) in cells(tmp_path / "t.csv")[1:]]
    assert found[:5] + found[-3:] == ["1", "1.0", "1", str(2**70), "true", "", "", "'=1"]


def test_csv_text_never_becomes_a_formula(tmp_path):
    risky = ["=1+1", "+A1", "-1+A1", "@SUM(A1)", "\t1", " =1"]
    safe = ["-5", "+1.5e3", "a=b", "007", "'quoted"]
    sink = write(tmp_path / "t.csv", pa.record_batch({"=name": risky + safe}))
    expected = [f"'{text}" for text in ["=name", *risky]] + safe
    assert [cell for (cell,) in cells(tmp_path / "t.csv")] == expected
    assert sink.guarded_cells == 7


def test_parquet_row_groups_are_written_along_the_way(tmp_path):
    batch = pa.record_batch({"x": np.arange(100_000)})
    write(tmp_path / "t.parquet", *[batch] * 7)
    metadata = pq.read_metadata(tmp_path / "t.parquet")
    assert (metadata.num_rows, metadata.num_row_groups) == (700_000, 3)


@pytest.mark.parametrize(
    "column",
    [pa.array([(1, 2, 3)], pa.month_day_nano_interval()), pa.array([2**62], "timestamp[s]")],
)
def test_what_parquet_cannot_hold_is_an_error(tmp_path, column):
    with pytest.raises(UnsupportedError, match="cannot be written as Parquet"):
        write(tmp_path / "t.parquet", pa.record_batch({"k": column}))


def test_replacing_follows_a_link_and_keeps_the_mode(tmp_path):
    real, link = tmp_path / "real.csv", tmp_path / "link.csv"
    real.write_text("old")
    real.chmod(0o600)
    link.symlink_to(real)
    with replacing(link) as file:
        file.write(b"new")
        file.flush()
        assert real.read_text() == "old"
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("new", 0o600)
    assert link.is_symlink()
    assert set(tmp_path.iterdir()) == {real, link}
    with pytest.raises(DataError, match="folder"), replacing(tmp_path):
        pass


@given(st.lists(st.none() | st.text()))
def test_strings_from_buffers(texts):
    assert from_strings(texts).equals(pa.array(texts, pa.string()))


@given(st.data(), st.integers(0, 3), st.sampled_from(["f4", "i8", "?", "O"]))
def test_pieces_of_any_shape_return_to_row_order(data, rank, dtype):
    shapes = data.draw(st.lists(st.none() | st.tuples(*[st.integers(0, 3)] * rank), max_size=12))
    expected, pieces = [None] * len(shapes), []
    for shape in set(shapes) - {None}:
        rows = np.flatnonzero([other == shape for other in shapes])
        numbers = np.arange(len(rows) * np.prod(shape, dtype=int)).reshape(len(rows), *shape)
        tensor = (numbers.astype(str) if dtype == "O" else numbers).astype(dtype)
        pieces.append((rows, tensor))
        for row, value in zip(rows, tensor.tolist(), strict=True):
            expected[row] = value
    array = from_pieces(pieces, len(shapes), np.dtype(dtype), rank)
    array.validate(full=True)
    assert array.to_pylist() == expected
