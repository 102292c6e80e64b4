"""A model that refuses a whole feed for one unknown city or colour, and rows for it."""

import csv

import onnx
from onnx import TensorProto, helper

CITIES, COLOURS = ["oslo", "rome"], ["red", "blue", "green"]


def write_model(path, batch="rows"):
    def encode(name, known):
        return helper.make_node(
            "OneHotEncoder", [name], [f"{name}s"], domain="ai.onnx.ml", cats_strings=known, zeros=0
        )

    def tensor(name, element, *shape):
        return helper.make_tensor_value_info(name, element, [batch, *shape])

    nodes = [
        encode("city", CITIES),
        encode("colour", COLOURS),
        helper.make_node("Add", ["age", "age"], ["twice"]),
    ]
    text, number = TensorProto.STRING, TensorProto.INT64
    inputs = [tensor("age", number), tensor("city", text), tensor("colour", text)]
    outputs = [
        tensor("twice", number),
        tensor("citys", TensorProto.FLOAT, 2),
        tensor("colours", TensorProto.FLOAT, 3),
    ]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    graph = helper.make_graph(nodes, "categories", inputs, outputs)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def write_rows(path, count, faults=None):
    """Row n, counted from 1, has the id and age n. `faults` has other cells for some rows."""
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "age", "city", "colour"])
        writer.writeheader()
        for n in range(1, count + 1):
            row = {"id": n, "age": n, "city": CITIES[n % 2], "colour": COLOURS[n % 3]}
            writer.writerow(row | (faults or {}).get(n, {}))
