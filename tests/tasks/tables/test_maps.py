"""Maps as a job's inputs and outputs."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from onnx import helper
from tasks.tables.graphs import FLOAT, INT64, STRING, from_map, model, node, tensor

from shoal.cli import invoke


def vectorizer(keys, value=FLOAT):
    if isinstance(keys[0], int):
        return from_map("DictVectorizer", INT64, value, value, int64_vocabulary=keys)
    return from_map("DictVectorizer", STRING, value, value, string_vocabulary=keys)


PEOPLE = vectorizer(["age", "city=oslo", "city=rome", "zip=02139"])
EXPECTED = [[30, 0, 1, 1], [0, 1, 0, 0]]
ROWS = [{"age": 30, "city": "rome", "zip": "02139"}, {"city": "oslo", "agee": 5}]
OBJECTS = ['{"age": 30, "city": "rome", "zip=02139": 1}', '{"city": ["oslo"], "agee": 5}']
PAIRS = [[("age", 30), ("city=rome", 1), ("zip=02139", 1)], [("city=oslo", 1), ("agee", 5)]]


@pytest.mark.parametrize(
    ("data", "name"),
    [
        ("ZIP,City,age,agee\n02139,rome,30,\n,oslo,,5\n", "in.csv"),
        ('{"age":30,"city":"rome","zip":"02139"}\n{"city":["oslo"],"agee":5}', "in.jsonl"),
        ("\n".join(f'{{"id": 1, "f": {each}}}' for each in OBJECTS), "in.jsonl"),
        ("\n".join(["x", *('"' + each.replace('"', '""') + '"' for each in OBJECTS)]), "in.csv"),
        ({"f": pa.array(PAIRS, pa.map_(pa.string(), pa.float64()))}, ""),
        ({"id": [1, 2], "f": ROWS}, ""),
    ],
    ids=["columns", "json lines", "json member", "json cell", "map", "struct"],
)
def test_every_way_of_holding_maps_gives_the_same_matrix(score, data, name):
    found = score(PEOPLE, data, name=name)
    assert found.out["y"] == EXPECTED
    assert "'agee'" in found.err


def test_unknown_categories_and_absent_columns_are_reported(score):
    found = score(PEOPLE, "age,city\n1,Rome\n,oslo\n")
    assert found.out["y"] == [[1, 0, 0, 0], [0, 1, 0, 0]]
    assert "never uses in 'x': 'city=Rome'" in found.err
    assert "left absent from every row: 'zip'" in found.err
    assert "empty cells left 'age' out" in found.err


def test_rows_without_a_usable_map_are_rejected(score):
    cells = ["{}", None, "{", "[1]", '{"age": "old"}', '{"age": {"a": 1}}', '{"age": true}']
    found = score(PEOPLE, {"x": cells}, "--rejects", "bad.csv")
    assert found.out["y"] == [[0] * 4, *[None] * 5, [1, 0, 0, 0]]


def test_a_map_column_is_known_by_its_name_or_else_its_first_rows(score):
    cells = [*[None] * 99, '{"age": 1}']
    assert score(PEOPLE, {"x": cells}, "--rejects", "bad.csv").out["y"][-1] == [1, 0, 0, 0]


def test_a_category_that_is_no_text_is_rejected(score):
    assert "not a number or text" in score(PEOPLE, {"x": [{"city": [1]}]}, status=1)


def test_an_empty_number_is_missing_but_an_absent_member_is_zero(score):
    graph = vectorizer(["a", "b"])
    graph.graph.node[0].output[0] = "matrix"
    fill = {"imputed_value_floats": [9.0], "replaced_value_float": float("nan")}
    graph.graph.node.append(node("Imputer", ["matrix"], "y", **fill))
    assert score(graph, "a,b\n1,\n").out["y"] == [[1, 9]]
    assert score(graph, '{"a": 1}\n{"b": 2}', name="in.jsonl").out["y"] == [[1, 0], [0, 2]]
    lines = '{"a": null}\n{"a": 1, "b": null}\n{"b": 2}'
    assert score(graph, lines, name="in.jsonl").out["y"] == [[9, 0], [1, 9], [0, 2]]
    Path("parts").mkdir()
    Path("parts/part-0").write_text(lines)
    assert invoke(["run", "model.onnx", "parts", "-o", "parts.parquet"]) == 0
    assert pq.read_table("parts.parquet")["y"].to_pylist() == [[9, 0], [1, 9], [0, 2]]


def test_a_name_may_have_both_numbers_and_categories(score):
    found = score(vectorizer(["size", "size=big"]), "size\n3\nbig\nsmall\n")
    assert found.out["y"] == [[3, 0], [0, 1], [0, 0]]
    assert "1 key that the model never uses in 'x': 'size=small'" in found.err


@pytest.mark.parametrize(
    ("graph", "text", "expected"),
    [
        (vectorizer(["a", "b", "a"], INT64), f"b,a\n1,{2**60 + 1}\n", [2**60 + 1, 1, 2**60 + 1]),
        (vectorizer([5, 3], STRING), "3,k\n007,x\n", ["", "007"]),
        (
            from_map("CastMap", INT64, FLOAT, FLOAT, map_form="SPARSE", max_map=3),
            "2,0,k\n1.5,4,1\n",
            [4, 0, 1.5],
        ),
    ],
)
def test_other_types_of_key_and_value(score, graph, text, expected):
    assert score(graph, text).out["y"] == [expected]


def test_a_dense_map_gives_each_row_s_values_in_the_order_of_their_keys(score):
    maps = pa.array([[(9, 1), (2, 2)], [(4, 3)], [(1, 4), (7, 5)]], pa.map_(pa.int64(), pa.int8()))
    found = score(from_map("CastMap", INT64, FLOAT, FLOAT), {"x": maps})
    assert found.out["y"] == [[2, 1], [3], [4, 5]]


def test_a_table_with_no_keys_or_two_sources_of_them_is_refused(score):
    assert "'age', 'city', 'zip'" in score(PEOPLE, "a,b\n1,2\n", status=1)
    assert "from 'f', or from 'age'" in score(PEOPLE, {"f": ROWS, "age": [1, 2]}, status=1)
    assert score(PEOPLE, {"f": ROWS, "age": [1, 2]}, "--bind", "x=f").out["y"] == EXPECTED


def test_a_map_output_is_a_column_for_each_key_in_every_format(score):
    maps = helper.make_map_type_proto(STRING, helper.make_tensor_type_proto(FLOAT, []))
    graph = model(
        [node("ZipMap", ["x"], "p", classlabels_strings=["no", "yes"])],
        [tensor("x", FLOAT, ["n", 2])],
        [helper.make_value_info("p", helper.make_sequence_type_proto(maps))],
    )
    assert score(graph, "a,b\n0.25,0.75\n").out == {"p.no": [0.25], "p.yes": [0.75]}
    texts = {"o.csv": ["p.no,p.yes", "0.25,0.75"], "o.jsonl": ['{"p.no":0.25,"p.yes":0.75}']}
    for name, lines in texts.items():
        assert invoke(["run", "model.onnx", "in.csv", "-o", name]) == 0
        assert Path(name).read_text().split() == lines
