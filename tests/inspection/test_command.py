import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from encoders import Builder, encoder, tokens
from inspection.models import (
    HOSTILE,
    HOSTILE_SHOWN,
    hostile,
    interrupted_encoder,
    layer,
    unknown_operator,
)
from onnx import TensorProto, helper, numpy_helper

import shoal

TEXT = """\
Model
  producer    tests 1.0
  IR version  10

Inputs
  x  tensor(float) [n: DATA_BATCH, 16] TENSOR

Outputs
  y  tensor(float) [n: DATA_BATCH, 8]
     rows: independent of each other

Operator sets
  ai.onnx 20  Identity×1, MatMul×1, Relu×1

Parameters
  total  128 in 512 B
  float  128

Arithmetic per row
  matrix products  128 multiply-adds
  not counted      elementwise work, norms, pooling, reductions and moving data

Metadata
  licence  MIT

Plan
  region 0: generated kernels, 3 nodes in 1 step
     1 × linear n × 16 × 8, with max
  Not tuned for this machine and thread count. Times appear after shoal tune.

Run
  shoal run m.onnx table.csv -o scores.parquet
"""


def described():
    model = layer()
    model.producer_name, model.producer_version = "tests", "1.0"
    model.graph.input[0].type.denotation = "TENSOR"
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    helper.set_model_props(model, {"licence": "MIT"})
    return model


def save_with_external_data():
    onnx.save(layer(), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)


def test_text(inspect):
    assert inspect(described()) == TEXT


def test_json_keeps_its_keys(inspect):
    report = inspect(described(), "--json")
    (region,) = report["plan"].pop("regions")
    (step,) = region.pop("steps")
    assert step.keys() == {"kernel", "title", "nodes", "seconds", "after"}
    assert region.keys() == {"backend", "inputs", "outputs", "nodes", "seconds", "purpose"}
    port = {"type": "tensor(float)", "denotations": ["DATA_BATCH", ""]}
    proof = {"mixes_rows": None, "reads_padding": "no input is a sequence that could be padded"}
    assert report == {
        "version": 1,
        "model": {
            "producer": "tests 1.0",
            "ir_version": 10,
            "domain": "",
            "version": 0,
            "description": "",
            "metadata": {"licence": "MIT"},
        },
        "inputs": [port | {"name": "x", "shape": ["n", 16], "denotation": "TENSOR"}],
        "outputs": [port | {"name": "y", "shape": ["n", 8], "denotation": ""} | proof],
        "opsets": {"ai.onnx": 20},
        "operators": {"ai.onnx": {"Identity": 1, "MatMul": 1, "Relu": 1}},
        "parameters": {
            "count": 128,
            "bytes": 512,
            "external_bytes": 0,
            "count_by_type": {"float": 128},
        },
        "arithmetic": {
            "batch": "n",
            "counts": {"matrix products": [{"factor": 128, "sizes": []}]},
            "uncounted": [],
        },
        "faults": [],
        "warnings": [],
        "plan": {"notes": [], "tuned_for": None},
        "cannot_run": None,
    }


def test_rows_and_padding_are_judged_for_each_output(inspect):
    assert "padding: has no effect" in inspect(encoder())
    b = Builder()
    x = b.input("x", ["n", "length", 4])
    text = inspect(
        b.model(alone=b.Relu(x), mixed=b.Softmax(x, axis=0), summed=b.Softmax(x, axis=1))
    )
    alone, mixed, summed = text.split("  tensor(float)")[2:]
    assert "rows: independent" in alone
    assert "rows: may mix, since the Softmax" in mixed
    assert "padding: may matter, since the Softmax" in summed


def test_nested_types(inspect):
    b = Builder()
    x = b.input("x", ["n", 2])
    model = b.model(scores=x)
    model.graph.node[0].CopyFrom(
        helper.make_node(
            "ZipMap", [x], ["scores"], domain="ai.onnx.ml", classlabels_strings=["a", "b"]
        )
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    assert "scores  seq(map(string,tensor(float)))\n" in inspect(model)


def test_parameters_of_every_kind(inspect):
    model = layer()
    words = numpy_helper.from_array(np.array(["ab", "cde"], object))
    model.graph.node.append(helper.make_node("Constant", [], ["words"], value=words))
    model.graph.node.append(helper.make_node("Constant", [], ["few"], value_floats=[1.0, 2.0]))
    model.graph.initializer.append(helper.make_tensor("narrow", TensorProto.INT4, [3], [1, 2, 3]))
    parameters = inspect(model, "--json")["parameters"]
    assert parameters["count_by_type"] == {"float": 130, "int4": 3, "string": 2}
    assert parameters["bytes"] == 130 * 4 + 2 + 5


def test_arithmetic_inside_functions(inspect):
    model = layer()
    product = helper.make_node("MatMul", ["a", "b"], ["c"])
    model.functions.append(
        helper.make_function("local", "Dense", ["a", "b"], ["c"], [product], model.opset_import)
    )
    model.graph.node[0].domain, model.graph.node[0].op_type = "local", "Dense"
    model.opset_import.add(domain="local", version=1)
    assert "128 multiply-adds" in inspect(model)


@pytest.mark.long
def test_times_appear_once_tuned(inspect):
    assert "%" not in inspect(interrupted_encoder(), "--cache-dir", "cache")
    session = shoal.InferenceSession("m.onnx", threads=1, cache_dir="cache")
    for budget in (0.5, 4, 30):  # On a busy machine, a short one may end before any result.
        session.tune([tokens(2, 8)], budget=budget)
        plan = inspect("m.onnx", "--json", "--cache-dir", "cache")["plan"]
        if plan["tuned_for"]:
            break
    backends = [region["backend"] for region in plan["regions"]]
    assert backends == ["generated kernels", "ONNX Runtime", "generated kernels"]
    assert all(region["seconds"] > 0 for region in plan["regions"])
    text = inspect("m.onnx", "--cache-dir", "cache")
    shares = [line.split()[-1] for line in text.splitlines() if line.startswith("  region")]
    assert sum(float(share.strip("<%")) for share in shares) == pytest.approx(100, abs=0.3)
    assert "Tuned for feeds like ids (2, 8)" in text


def test_a_model_that_cannot_run_is_still_described(inspect):
    report = inspect(unknown_operator(), "--json")
    assert (report["plan"], report["parameters"]["count"]) == (None, 128)
    assert "'acme'" in report["cannot_run"]["cause"]
    assert [fault["operator"] for fault in report["faults"]] == ["Frob"]
    assert "\nCannot run\n  cause " in inspect("m.onnx")


def test_missing_external_data_is_an_error_after_the_description(inspect):
    save_with_external_data()
    assert "128 in 512 B, 512 B of it in external data" in inspect("m.onnx")
    os.remove("m.data")
    report = inspect("m.onnx", "--json", status=1)
    assert (report["parameters"]["external_bytes"], report["outputs"][0]["shape"]) == (
        512,
        ["n", 8],
    )
    assert "missing external data" in inspect.stderr


@pytest.mark.parametrize(
    ("content", "words"), [(b"", "empty"), (b"<!DOCTYPE html><html></html>", "HTML page")]
)
def test_other_files_are_named(inspect, content, words):
    Path("m.onnx").write_bytes(content)
    assert inspect("m.onnx", "--html", "page.html", status=1) == ""
    assert words in inspect.stderr
    assert os.listdir() == ["m.onnx"]


@pytest.mark.parametrize("target", ["m.onnx", "m.data", "link", "folder", "absent/page.html"])
def test_the_page_never_replaces_the_model(inspect, target):
    save_with_external_data()
    os.symlink("m.onnx", "link")
    os.mkdir("folder")
    before = {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}
    assert inspect("m.onnx", "--html", target, status=1) == ""
    assert "hint: give --html another name" in inspect.stderr
    assert {path: path.is_file() and path.read_bytes() for path in Path().iterdir()} == before


def test_names_stay_text(inspect):
    text = inspect(hostile())
    assert all(line.isprintable() for line in text.split("\n"))
    assert f"in{HOSTILE_SHOWN}" in text
    assert inspect("m.onnx", "--json")["inputs"][0]["name"] == f"in{HOSTILE}"


def test_a_model_with_a_state_is_not_said_to_suit_a_table(inspect):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        step (float[n, 4] x, float[2, n, 4] state) => (float[2, n, 4] next) {
            next = Add(x, state)
        }""")
    last = inspect(model).splitlines()[-1]
    assert last == "  shoal.InferenceSession('m.onnx').run(None, {'x': ..., 'state': ...})"
