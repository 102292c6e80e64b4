from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli.tiny import write_identity, write_model
from onnx import TensorProto, helper

FLOAT, INT64, STRING = TensorProto.FLOAT, TensorProto.INT64, TensorProto.STRING


def run(shoal, name, content, status=0):
    Path(name).write_text(content)
    err = shoal(f"run model.onnx {name} -o out.parquet", status)
    return err if status else pq.read_table("out.parquet")["y"].to_pylist()


def test_inputs_are_bound_by_name_whatever_the_order(shoal):
    inputs = [("a", FLOAT, ["n", 1]), ("b", FLOAT, ["n", 1])]
    write_model(
        "model.onnx", [helper.make_node("Sub", "ab", "y")], inputs, [("y", FLOAT, ["n", 1])]
    )
    assert run(shoal, "in.csv", "b,note,a\n1,x,5\n0.5,y,-1e1\n") == [4, -10.5]


@pytest.mark.parametrize(
    ("element", "shape", "values"),
    [
        (STRING, ["n"], ["007", "NA", "None"]),
        (INT64, ["n"], [2**60 + 1, -3]),
        (TensorProto.BOOL, ["n"], [True, False, True]),
        (FLOAT, ["n", 2], [[1, 2.5], [3, 4]]),
        (FLOAT, ["n", "k"], [[1], [2, 3], [4], [5, 6, 7]]),
        (INT64, ["n", 2, 2], [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]),
    ],
)
def test_values_survive_a_trip_through_every_format(shoal, element, shape, values):
    write_identity("model.onnx", element, shape)
    pq.write_table(pa.table({"x": values}), "0.parquet")
    shoal("run model.onnx 0.parquet -o 1.csv --keep x")
    shoal("run model.onnx 1.csv -o 2.jsonl")
    assert run(shoal, "3.jsonl", Path("2.jsonl").read_text().replace('"y"', '"x"')) == values


@pytest.mark.parametrize(
    ("element", "shape", "cells", "message"),
    [
        (FLOAT, ["n"], ["1", "many"], "line 3 of in.csv, column 'x', value 'many': not a number"),
        (FLOAT, ["n"], ["1", "NA"], "does not handle missing values"),
        (INT64, ["n"], ["1.5"], "'1.5': not a whole number"),
        (FLOAT, ["n", 2], ['"[1,2]"', "[3]"], "'[3]': a list of shape [1], and the model takes"),
        (FLOAT, ["n", 2], ['"[1,2]"', '"[3,null]"'], "'[3,null]': a list with an item that is"),
        (FLOAT, ["n", 2], ['"[1,2]"', "[3"], "'[3': not a JSON list"),
        (FLOAT, ["n", 2], ["1"], "'1': no list"),
        (FLOAT, ["n", "k", "m"], ['"[[1],[2,3]]"'], "lists of equal length"),
    ],
)
def test_a_value_that_does_not_fit_is_named(shoal, element, shape, cells, message):
    write_identity("model.onnx", element, shape)
    assert message in run(shoal, "in.csv", "\n".join(["x", *cells]), status=1)
    assert not Path("out.parquet").exists()


def test_a_null_never_becomes_the_text_none(shoal):
    write_identity("model.onnx", STRING, ["n"])
    assert "line 2" in run(shoal, "in.jsonl", '{"x": "a"}\n{"x": null}', status=1)


def test_a_missing_input_is_named_beside_the_columns(shoal):
    write_identity("model.onnx", FLOAT, ["n", 4], name="features")
    err = run(shoal, "in.csv", "a,b,c\n1,2,3\n", status=1)
    assert "'features'" in err
    assert "'a', 'b', 'c'" in err


def test_an_output_that_is_not_one_value_a_row_is_refused(shoal):
    nodes = [helper.make_node("Concat", ["x", "x"], ["y"], axis=0)]
    write_model("model.onnx", nodes, [("x", FLOAT, ["n"])], [("y", FLOAT, ["m"])])
    assert "first axis" in run(shoal, "in.csv", "x\n1\n2\n", status=1)
