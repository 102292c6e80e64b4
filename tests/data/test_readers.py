import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shoal.data.formats import open_source
from shoal.errors import DataError


def read(path, form="typed", names=None):
    source = open_source(path)
    fields = [source.field(name, form) for name in names or source.names]
    batches = [pa.record_batch(arrays, pa.schema(fields)) for arrays in source.batches(fields)]
    table = pa.Table.from_batches(batches, pa.schema(fields))
    assert source.count_rows() == table.num_rows
    return table


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n007,NA\n 1.50 ,"a, ""b""\r\nc"\n,\n',
        '\ufeffid,text\r\n007,NA\r\n 1.50 ,"a, ""b""\r\nc"\r\n,',
        '\n"id","text"\r007,NA\r\r 1.50 ,"a, ""b""\r\nc"\r"",""\r\r',
    ],
)
def test_csv_cells_stay_as_written(saved, content):
    assert read(saved("t.CSV", content)).to_pydict() == {
        "id": ["007", " 1.50 ", ""],
        "text": ["NA", 'a, "b"\r\nc', ""],
    }


def test_long_cells_are_read_whole_in_short_batches(saved):
    cell = "word\n" * 600_000
    source = open_source(saved("t.csv", "text\n" + f'"{cell}"\n' * 2))
    batches = source.batches([source.field("text", "text")])
    assert [texts.to_pylist() for (texts,) in batches] == [[cell], [cell]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", 'id,text\n1,"a\nb"\n2,"open\n3,lost\n', "line 4: a quote is never closed"),
        ("t.csv", 'id,text\n1,"a" b\n', "line 2"),
        ("t.csv", "id,text\n1,a\n2\n", "line 3: the header has 2 columns, but this row has 1"),
        ("t.csv", "id,text\n1,a,b\n", "line 2"),
        ("t.csv", "id;text\n1;a\n", "with commas between"),
        ("t.csv", "text,text\na,b\n", "2 columns named 'text'"),
        ("t.csv", "text\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("t.csv", "text\na\n".encode("utf-16"), "not UTF-8"),
        ("t.csv", "text\na\n".encode("utf-16-le"), "not UTF-8"),
        ("t.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3: not valid JSON"),
        ("t.jsonl", '[{"text": "a"}]', "line 1: .* is not an object"),
        ("t.jsonl", '{"text": "a", "text": "b"}', "'text' appears twice"),
        ("t.jsonl", '{"text": "\\ud83d"}', "half of a character"),
        ("t.jsonl", '{"text": ' + "[" * 20_000, "too deep"),
        ("t.jsonl", '{"text": ["a"]}', "lists or objects"),
        ("t.parquet", "id,text\n1,a\n", "as Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_faithfully_is_an_error(saved, name, content, message):
    with pytest.raises(DataError, match=message) as caught:
        read(saved(name, content), "text", ["text"])
    assert caught.value.hint


def test_json_types_hold_for_the_whole_file(saved, monkeypatch):
    monkeypatch.setattr("shoal.data.source.BATCH_ROWS", 1)
    rows = [
        {"number": 1, "mixed": 1, "huge": 2**70, "tags": [], "point": {"x": 1}, "bare": {}},
        {"number": 2.5, "mixed": "1", "tags": ["a"], "point": {"y": True}, "late": "2024-01-01"},
    ]
    assert read(saved("t.jsonl", "\n".join(map(json.dumps, rows)))).to_pydict() == {
        "number": [1.0, 2.5],
        "mixed": ["1", '"1"'],
        "huge": [str(2**70), None],
        "tags": [[], ["a"]],
        "point": [{"x": 1, "y": None}, {"x": None, "y": True}],
        "bare": ["{}", None],
        "late": [None, "2024-01-01"],
    }


def test_json_numbers_are_text_but_missing_values_are_not(saved):
    lines = ['{"t": 123}', '{"t": "\\ud83d\\ude00\u2028"}', '{"t": NaN}', '{"t": null}', "{}"]
    table = read(saved("t.jsonl", "\ufeff" + "\r\n".join(lines)), "text")
    assert table["t"].to_pylist() == ["123", "😀\u2028", None, None, None]


def test_parquet_text_comes_in_many_types(tmp_path):
    columns = {
        "large": pa.array(["a", None], pa.large_string()),
        "coded": pa.array(["a", None]).dictionary_encode(),
        "bytes": [b"a", None],
    }
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table(columns | {"score": [1.0, 2.0], "junk": [b"\xff", None]}), path)
    assert read(path, "text", columns).to_pydict() == {name: ["a", None] for name in columns}
    with pytest.raises(DataError, match="is double, not text"):
        read(path, "text", ["score"])
    with pytest.raises(DataError, match="UTF-8"):
        read(path, "text", ["junk"])
