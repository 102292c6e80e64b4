import logging

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli.tiny import token_vectors, write_identity
from job import categories
from onnx import TensorProto

from shoal import ShoalError
from shoal.job.api import run

PEOPLE = {"age": [1, 2, 3], "city": ["oslo", "rome", "oslo"], "colour": ["red"] * 3}


@pytest.fixture(autouse=True)
def models(folder):
    categories.write_model("categories.onnx")
    write_identity(folder / "matrix.onnx", TensorProto.FLOAT, ["rows", 2])


def test_paths_give_a_table_or_a_file(folder, capsys):
    options = {"keep": "id", "text": "text", "pool": "mean"}
    table = run("model.onnx", folder / "in.csv", **options)
    assert table["id"].to_pylist() == ["007", "NA", "3"]
    np.testing.assert_allclose(table["embedding"][1].as_py(), token_vectors("d").mean(0), 1e-4)
    assert run(folder / "model.onnx", "in.csv", "out.parquet", **options) == 3
    assert pq.read_table("out.parquet").to_pylist() == table.to_pylist()
    assert capsys.readouterr() == ("", "")


def test_a_frame_comes_back_with_its_index_and_types():
    frame = pd.DataFrame(PEOPLE, index=["c", "a", "c"]).astype({"city": "category", "age": "Int8"})
    scores = run("categories.onnx", frame, keep=["city", "age"])
    assert list(scores) == ["city", "age", "twice", "citys", "colours"]
    assert scores["twice"].tolist() == [2, 4, 6]
    pd.testing.assert_frame_equal(scores[["city", "age"]], frame[["city", "age"]])


def test_a_model_in_memory_and_a_binding():
    table, model = pa.table({"a": [1.0], "b": [2.0], "c": [3.0]}), onnx.load("matrix.onnx")
    assert run(model, table, bind={"x": ["c", "a"]}).to_pylist() == [{"y": [3, 1]}]
    assert run(model, table, "out.csv", bind={"x": ["c", "a"]}) == 1
    assert run(model, table[:0], bind={"x": "c,a"}).column_names == ["y"]


def test_rejects_without_an_output(folder, caplog):
    table = pa.table(PEOPLE | {"city": ["oslo", "paris", "rome"]})
    with pytest.raises(ShoalError, match=r"row 2.*'city', value 'paris'"):
        run("categories.onnx", table)
    with caplog.at_level(logging.WARNING):
        assert run("categories.onnx", table, rejects="bad.csv")["twice"].to_pylist() == [2, None, 6]
    assert "1 row rejected" in caplog.text
    assert "city,paris" in (folder / "bad.csv").read_text()


def test_a_table_resumes_by_its_content(feeds, short_windows):
    def score(first):
        rows = pa.table({"x": [[first, n] for n in range(100)]})
        return run("matrix.onnx", rows, "out.parquet")

    for first, rows_run in [(1.0, 60), (2.0, 100)]:
        feeds.stopped(40, score, 1.0)
        score(first)
        assert feeds.rows == rows_run
        assert pq.read_table("out.parquet")["y"].to_pylist() == [[first, n] for n in range(100)]


@pytest.mark.parametrize(
    "options",
    [{"threads": 0}, {"text": "text", "pool": "median"}, {"bind": ["x=a"]}],
)
def test_wrong_arguments_are_named(options):
    with pytest.raises(ShoalError, match=list(options)[-1]):
        run("model.onnx", "in.csv", **options)


@pytest.mark.parametrize("names", [["a, b", '"c'], ["a\nb", " c"]])
def test_bound_columns_may_have_any_name(names):
    table = pa.table([[1.0], [2.0], [3.0]], [*names, "c"])
    result = run("matrix.onnx", table, bind={"x": names[::-1]})
    assert result[0].to_pylist() == [[2, 1]]
