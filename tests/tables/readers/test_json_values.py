import csv
import json

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tables.reading import read, save, tolerant

import shoal

NO_FLOAT_HOLDS = [
    "12345678901234567.89",
    "0.1234567890123456789012",
    "9007199254740993.0",
    "123456789012345678901234567890",
    "9007199254740993",
    "1e400",
    "-1e-400",
    "1e99999999999999999999",
    '{"amounts": [12345678901234567.89, 1.10]}',
]


@pytest.fixture
def model(tmp_path):
    header = '<ir_version: 8, opset_import: ["": 17]>'
    graph = "g (float[n] x) => (float[n] y) { y = Neg(x) }"
    onnx.save(onnx.parser.parse_model(header + graph), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_kept_numbers_come_out_as_they_went_in(tmp_path, model):
    names = [f"k{n}" for n in range(len(NO_FLOAT_HOLDS))]
    members = ",".join(f'"{k}":{value}' for k, value in zip(names, NO_FLOAT_HOLDS, strict=True))
    plain = json.dumps({"x": 1, **dict.fromkeys(names, 0.5)})
    data = save(tmp_path / "t.jsonl", f'{{{members},"x":12345678901234567.89}}\n{plain}\n')
    for name in ("o.parquet", "o.csv", "o.jsonl"):
        shoal.run(model, data, output=tmp_path / name, keep=names)
    table = shoal.run(model, data, keep=names)
    assert table["y"].to_pylist() == [-np.float32(12345678901234567.89), -1]
    for kept in (table, pq.read_table(tmp_path / "o.parquet")):
        assert [kept[name].to_pylist() for name in names] == [[x, "0.5"] for x in NO_FLOAT_HOLDS]
    assert list(csv.reader((tmp_path / "o.csv").read_text().splitlines()))[1][:-1] == NO_FLOAT_HOLDS
    assert (tmp_path / "o.jsonl").read_text().startswith("{" + members)


@pytest.mark.parametrize(
    "number", ["1.10", "1E2", "0.10000000000000001", "1e23", "0e0", "Infinity"]
)
def test_a_float_is_a_float_however_it_is_written(tmp_path, number):
    path = save(tmp_path / "t.json", f'[{{"a": {number}, "b": [{number}]}}, {{"a": 1}}]')
    assert read(path) == {"a": [float(number), 1], "b": [[float(number)], None]}
    assert read(path, "verbatim") == {"a": [number, "1"], "b": [f"[{number}]", None]}
    assert read(path, "text", ["a"]) == {"a": [number, "1"]}
    assert read(path, "verbatim", a=pa.float64())["a"] == [float(number), 1]


def test_a_key_that_comes_twice_deep_inside_is_a_bad_row(tmp_path):
    source = tolerant(save(tmp_path / "t.jsonl", '{"a": [{"b": 1, "b": 2}]}\n{"a": []}'))
    read(source)
    assert source.bad_rows == {1: "the key 'b' appears twice"}


@pytest.mark.parametrize("end", ["\r", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("size", [5, 1 << 18])
def test_json_lines_may_end_in_any_way(tmp_path, monkeypatch, end, size):
    monkeypatch.setattr("shoal.tables.readers.json.json_source._BLOCK_BYTES", size)
    source = tolerant(save(tmp_path / "t.jsonl", end.join(['{"a": 1}', "", "oops", '{"a": 2}\n'])))
    assert read(source) == {"a": [1, None, 2]}
    assert end == "\r\r\n" or source.place(2).startswith("line 3 of")


def test_a_long_number_in_a_later_part_makes_a_kept_column_text(tmp_path):
    save(tmp_path / "1.jsonl", '{"n": 0.5}\n')
    save(tmp_path / "2.jsonl", '{"n": 12345678901234567.89}\n')
    assert read(tmp_path, "exact") == {"n": ["0.5", "12345678901234567.89"]}
