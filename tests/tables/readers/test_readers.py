import datetime
import gzip
import io
import json
import os
import sys
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from tables.reading import read, save, tolerant
from tables.workbooks import workbook

from shoal.errors import DataError, InputError
from shoal.tables.formats import open_source

F32, F64 = pa.float32(), pa.float64()
COLUMNS = {"zip": ["007", "NA", "é, ]\n"], "price": [1.5, None, -2.0]}
TABLE = pa.table(COLUMNS)
ROWS = TABLE.to_pylist()


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def arrow_stream(file):
    with pa.ipc.new_stream(file, TABLE.schema) as writer:
        writer.write_table(TABLE, 1)


CODED = TABLE.set_column(0, "zip", TABLE["zip"].dictionary_encode())
RECORDS = np.array([tuple(row.values()) for row in ROWS], [("zip", "U9"), ("price", ">f8")])
FILES = {
    "t.csv": TABLE.to_pandas().to_csv(index=False),
    "t.jsonl": "\n\n".join(map(json.dumps, ROWS)),
    "t.json": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "t.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "t.parquet": written(lambda file: pq.write_table(TABLE, file, row_group_size=2)),
    "t.parquet.gz": gzip.compress(written(lambda file: pq.write_table(TABLE, file))),
    "coded.parquet": written(lambda file: pq.write_table(CODED, file)),
    "t.feather": written(lambda file: feather.write_feather(CODED, file, chunksize=2)),
    "t.arrows": written(arrow_stream),
    "t.xlsx": workbook([["Prices"], [], list(COLUMNS), *(list(r.values()) for r in ROWS)]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_table(tmp_path, monkeypatch, name):
    monkeypatch.setattr("shoal.tables.readers.json.json_source._BLOCK_BYTES", 5)
    path = save(tmp_path / name, FILES[name])
    source = open_source(path)
    assert source.files == [path]
    assert source.estimate_rows() == 3
    for skip in range(5):
        assert read(source, "text", skip=skip, price=F32) == TABLE[skip:].to_pydict()


@pytest.mark.parametrize("name", FILES)
def test_standard_input_shows_its_format(tmp_path, monkeypatch, name):
    prints = set()
    for _ in range(2):
        with save(tmp_path / name, FILES[name]).open() as piped:
            monkeypatch.setattr(sys, "stdin", piped)
            source = open_source("-")
        assert read(source, "text", price=F32) == COLUMNS
        prints.add(source.fingerprint())
    assert (len(prints), source.files) == (1, [])
    assert source.place(1).endswith("of standard input")


def test_a_named_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "63")
    threading.Thread(target=pipe.write_text, args=[FILES["t.csv"]], daemon=True).start()
    assert read(pipe, price=F64) == COLUMNS


@pytest.mark.parametrize(
    "make",
    [
        lambda: TABLE,
        lambda: CODED,
        lambda: TABLE.to_batches()[0],
        lambda: CODED.to_reader(1),
        TABLE.to_pandas,
        lambda: pl.DataFrame(COLUMNS),
        lambda: pl.DataFrame(COLUMNS, schema_overrides={"zip": pl.Categorical}),
    ],
)
def test_tables_and_frames_are_sources(make):
    source = open_source(make())
    assert read(source, "text", price=F32) == COLUMNS
    assert read(source, skip=1) == TABLE[1:].to_pydict()
    assert source.fingerprint() != open_source(TABLE[1:]).fingerprint()


def test_fingerprints_follow_the_content(tmp_path):
    coded = [pa.table({"a": pa.array([text]).dictionary_encode()}) for text in "xxy"]
    first, same, other = (open_source(table).fingerprint() for table in coded)
    assert first == same != other
    path = save(tmp_path / "t.csv", "a\n1\n")
    before, folder, times = open_source(path).fingerprint(), open_source(tmp_path), path.stat()
    assert open_source(path).fingerprint() == before
    of_folder = folder.fingerprint()
    save(tmp_path / "new", "a\n2\n").replace(path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert open_source(path).fingerprint() != before
    assert open_source(tmp_path).fingerprint() != of_folder


def test_a_frames_index_is_marked(tmp_path):
    frame = pd.DataFrame({"x": [1, 2]}, index=[7, 3])
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx")
    for data in (frame, tmp_path / "t.parquet", tmp_path / "t.xlsx"):
        source = open_source(data)
        assert [name for name in source.names if name not in source.index_columns] == ["x"]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([2**40 + 1], F32, [2.0**40]),
        ([1.0, 2.5], pa.int64(), ["1", "2.5"]),
        ([" 1.5", "NA"], F64, [1.5, None]),
        (["1", "x"], F64, ["1", "x"]),
        ([7], pa.bool_(), ["7"]),
        ([datetime.date(2024, 1, 2)], pa.int32(), ["2024-01-02"]),
    ],
)
def test_a_typed_column_is_converted_or_left_as_text(values, kind, expected):
    assert read(pa.table({"x": values}), x=kind) == {"x": expected}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3 of .*not valid JSON"),
        ("t.jsonl", '[{"text": "a"}]', "line 1 of .* is not an object"),
        ("t.jsonl", '{"text": "a", "text": "b"}', "'text' appears twice"),
        ("t.jsonl", '{"text": "\\ud83d"}', "half of a character"),
        ("t.jsonl", '{"text": ' + "[" * 20_000, "too deep"),
        ("t.jsonl", '{"text": ' + "[" * 64 + "]" * 64 + "}", "more than 64 levels"),
        ("t.jsonl", '{"text": ["a"]}', "lists or objects"),
        ("t.json", "[" * 20_000, "too deep"),
        ("t.json", '[{"text": "a"},\n{"text": "b"}', "line 2 of .*found the end"),
        ("t.json", '[{"text": "a"},\n{"text": b}]', "line 2 of .*not valid JSON"),
        ("t.json", '[{"text": "a"}] []', "more text follows"),
        ("t.parquet", "id,text\n1,a\n", "as Parquet"),
        ("t.parquet", FILES["t.parquet"][:-9], "as Parquet"),
        ("t.arrow", FILES["t.feather"][:-9], "as Arrow"),
        ("t.npy", written(lambda file: np.save(file, np.array([{}]))), "pickled"),
        ("t.npy", written(lambda file: np.save(file, np.ones(9)))[:-1], "too short"),
        ("t.npy", written(lambda file: np.save(file, 1.0)), "no rows"),
        ("t.npy", written(lambda file: np.save(file, [1j])), "as a NumPy array"),
        ("t.npy", "text\na\n", "as a NumPy array"),
        ("t.doc", "text\na\n", "cannot tell the format"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_what_cannot_be_read_faithfully_is_an_error(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message) as caught:
        read(save(tmp_path / name, content), "text", ["text"])
    assert caught.value.hint


def test_what_is_no_table_is_an_error(tmp_path):
    with pytest.raises(DataError, match="No such file"):
        open_source(tmp_path / "t.csv")
    with pytest.raises(DataError, match="found no table"):
        open_source(tmp_path / "*.csv")
    with pytest.raises(InputError, match="from a set"):
        open_source({1})
    with pytest.raises(DataError, match="column x"):
        open_source(pd.DataFrame({"x": [1, "a"]}))


def test_json_types_hold_for_the_whole_file(tmp_path, monkeypatch):
    monkeypatch.setattr("shoal.tables.readers.json.json_source.BATCH_ROWS", 1)
    rows = [
        {"number": 1, "mixed": 1, "huge": 2**70, "tags": [], "point": {"x": 1}, "bare": {}},
        {"number": 2.5, "mixed": "1", "tags": ["a"], "point": {"y": True}, "late": "2024-01-01"},
    ]
    for at, row in enumerate(rows):
        save(tmp_path / "parts" / f"{at}.jsonl", json.dumps(row))
    save(tmp_path / "parts" / "2.jsonl", "\n")
    whole = save(tmp_path / "t.jsonl", "\n".join(map(json.dumps, rows)))
    assert read(whole) == {
        "number": [1.0, 2.5],
        "mixed": ["1", '"1"'],
        "huge": [str(2**70), None],
        "tags": [[], ["a"]],
        "point": [{"x": 1, "y": None}, {"x": None, "y": True}],
        "bare": ["{}", None],
        "late": [None, "2024-01-01"],
    }
    assert read(tmp_path / "parts") == read(whole)


def test_json_numbers_are_text_but_missing_values_are_not(tmp_path):
    lines = ['{"t": 123}', '{"t": "\\ud83d\\ude00\u2028"}', '{"t": NaN}', '{"t": null}', "{}"]
    path = save(tmp_path / "t.jsonl", "\ufeff" + "\r\n".join(lines))
    assert read(path, "text") == {"t": ["123", "😀\u2028", None, None, None]}


def test_a_line_that_is_no_json_keeps_its_row(tmp_path):
    source = tolerant(save(tmp_path / "t.jsonl", '{"x": 1}\n\noops\n{"x": "2"}\n{"x": true}\n'))
    assert read(source, x=F64) == {"x": [1, None, 2, 1]}
    assert (list(source.bad_rows), source.blank_lines) == ([2], 1)
    assert source.place(2).startswith("line 3 of")


def test_an_array_of_arrays_is_one_column(tmp_path):
    source = open_source(save(tmp_path / "t.json", "[[1, 2],\n [3.5, null]]"))
    assert read(source) == {"values": [[1, 2], [3.5, None]]}
    assert source.place(2).startswith("element 2 on line 2 of")


def test_parquet_text_comes_in_many_types(tmp_path):
    columns = {
        "large": pa.array(["a", None], pa.large_string()),
        "coded": pa.array(["a", None]).dictionary_encode(),
        "bytes": [b"a", None],
    }
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table(columns | {"score": [1.0, 2.0], "junk": [b"\xff", None]}), path)
    assert read(path, "text", columns) == {name: ["a", None] for name in columns}
    with pytest.raises(DataError, match="is double, not text"):
        read(path, "text", ["score"])
    with pytest.raises(DataError, match="UTF-8"):
        read(path, "text", ["junk"])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "u1", "?", "U3"])
@pytest.mark.parametrize("shape", [(5,), (5, 3), (5, 2, 3)])
def test_npy_rows_are_the_first_axis(tmp_path, monkeypatch, shape, dtype, order):
    monkeypatch.setattr("shoal.tables.readers.npy_source.BATCH_BYTES", 30)
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype, order=order)
    np.save(tmp_path / "t.npy", array)
    assert read(tmp_path / "t.npy", skip=1) == {"values": array[1:].tolist()}


def test_npy_fields_are_columns(tmp_path):
    np.save(tmp_path / "t.npy", RECORDS)
    np.testing.assert_equal(read(tmp_path / "t.npy"), COLUMNS | {"price": [1.5, np.nan, -2]})


def test_parts_are_read_in_natural_order_and_by_name(tmp_path):
    save(tmp_path / "part-10.csv", "x,id\n4,d\n5\n")
    save(tmp_path / "part-2.csv.gz", gzip.compress(b"id;x;more\nb;2,5;z\n\nc;3;z\n"))
    save(tmp_path / "part-1.csv", "id,x\na,1\n")
    save(tmp_path / "part-3.csv", "id,x\n")
    for name in ("_SUCCESS", ".part-1.csv", "_temporary/part-4.csv", "README.md"):
        save(tmp_path / name, "id,x\nno,0\n")
    expected = {"id": ["a", "b", "c", "d", None], "x": [1, 2.5, 3, 4, None]}
    for data in (tmp_path, f"{tmp_path}/", tmp_path / "part-*"):
        for skip in range(5):
            source = tolerant(data)
            found = read(source, names=["id", "x"], skip=skip, x=F64)
            assert found == {name: values[skip:] for name, values in expected.items()}
            assert list(source.bad_rows) == [5]
    assert len(source.files) == 4
    assert open_source(tmp_path).place(3) == f"line 4 of {tmp_path}/part-2.csv.gz"
    assert "README.md" in open_source(tmp_path).notes[-1]
    with pytest.raises(DataError, match=r"line 3 of .*part-10\.csv"):
        read(tmp_path, names=["x"])
    with pytest.raises(DataError, match=r"part-1\.csv has no column 'more'"):
        read(tmp_path, names=["more"])
    save(tmp_path / "scores.parquet", FILES["t.parquet"])
    with pytest.raises(DataError, match="different formats"):
        open_source(tmp_path)


def test_partitions_are_columns_and_types_are_widened(tmp_path):
    for folder, values in {"city=a%20b": pa.array([1], pa.int8()), "city=007": [300]}.items():
        table = pa.table({"x": values})
        save(tmp_path / folder / "0.parquet", written(lambda f, t=table: pq.write_table(t, f)))
    for data in (tmp_path, tmp_path / "**" / "*.parquet"):
        assert read(data) == {"x": [300, 1], "city": ["007", "a b"]}
    pq.write_table(pa.table({"x": ["a"]}), tmp_path / "city=007" / "1.parquet")
    with pytest.raises(DataError, match=r"'x' is int64 in .* but string in"):
        read(tmp_path)


def test_a_name_with_brackets_is_no_pattern(tmp_path):
    assert read(save(tmp_path / "t [1].csv", "a\nb\n")) == {"a": ["b"]}


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_read_or_explained(tmp_path, name):
    whole, random = save(tmp_path / name, FILES[name]).read_bytes(), np.random.default_rng(0)
    explained = 0
    for trial in range(40):
        damaged = bytearray(whole if trial % 4 else whole[: random.integers(1, len(whole))])
        damaged[random.integers(len(damaged))] = random.integers(256)
        try:
            read(save(tmp_path / name, damaged), "text", ["zip", "price"], price=F64)
        except DataError as error:
            explained += bool(error.hint)
    assert explained


def test_a_long_text_that_parquet_stores_once_comes_in_short_batches(tmp_path):
    codes = pa.DictionaryArray.from_arrays(pa.array([0] * 500, pa.int8()), ["a" * (1 << 20)])
    pq.write_table(pa.table({"t": codes}), tmp_path / "t.parquet", store_schema=False)
    before = pa.total_allocated_bytes()
    batches = open_source(tmp_path / "t.parquet").batches([pa.field("t", pa.string())])
    assert len(next(batches)[0]) <= 4
    assert pa.total_allocated_bytes() - before < 64 << 20


def test_among_objects_any_other_element_is_a_bad_row(tmp_path):
    source = tolerant(save(tmp_path / "a.json", '["title", {"a": 1}, null, [3], {"a": 5}]'))
    assert read(source) == {"a": [None, 1, None, None, 5]}
    assert list(source.bad_rows) == [1, 3, 4]
