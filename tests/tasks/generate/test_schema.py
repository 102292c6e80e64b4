import json
from pathlib import Path

import pyarrow as pa
import pytest
from tasks.generate import models

import shoal
from shoal.tasks.generate.answers.fields import Fields

PROMPTS = [f"row {n}" for n in range(8)]
PLACE = {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]}
PROPERTIES = {
    "s": {"type": "string", "maxLength": 3},
    "n": {"type": "integer"},
    "e": {"enum": [0.5, 2]},
    "l": {"type": "array", "items": {"$ref": "#/$defs/place"}, "minItems": 1, "maxItems": 1},
    "o": {"anyOf": [{"enum": ["é"]}, {"type": "null"}]},
    "finish_reason": {"enum": ["a", 1]},
}
SCHEMA = {"properties": PROPERTIES, "required": list(PROPERTIES), "$defs": {"place": PLACE}}


def test_answers_follow_the_schema_and_become_typed_columns(folder):
    models.write_json("config.json", n_positions=500)
    models.write_settings(no_repeat_ngram_size=1, min_length=400)
    table = shoal.run(folder, PROMPTS, schema=SCHEMA, temperature=1)
    assert table.schema.types[3:] == [
        *(pa.string(), pa.int64(), pa.float64()),
        *(pa.list_(pa.struct({"x": pa.bool_()})), pa.string(), pa.string()),
    ]
    for row in table.to_pylist():
        answer = json.loads(row["generated_text"])
        assert row["finish_reason"] == "stop" and list(answer) == list(PROPERTIES)
        assert json.loads(row["predicted_finish_reason"]) == answer.pop("finish_reason")
        assert answer == {name: row[name] for name in answer}
        assert len(row["s"]) <= 3 and len(row["l"]) == 1


def test_fields_keep_apart_from_other_columns_and_json_lines_nest_their_json(folder):
    values = {"id": [1], "finish_reason": "a", "predicted_finish_reason": "b"}
    schema = {"properties": {k: {"const": x} for k, x in values.items()}, "required": list(values)}
    table = pa.table({"id": [7], "prompt": ["a"]})
    shoal.run(folder, table, "out.jsonl", text="prompt", keep=["id"], schema=schema)
    row = json.loads(Path("out.jsonl").read_text())
    assert (row["id"], row["predicted_id"], row["finish_reason"]) == (7, [1], "stop")
    assert row["predicted_finish_reason"] == "b"
    assert row["predicted_predicted_finish_reason"] == "a"


def test_an_answer_that_the_limit_cuts_off_has_empty_fields(run, caplog):
    found = run(["a"], schema=PLACE, max_new_tokens=4)
    assert list(found.values()) == [['{"x"'], [4], ["length"], [None]]
    assert "1 row reached the limit" in caplog.text and "empty fields" in caplog.text
    found = run(["a"], schema={"const": [1]}, max_new_tokens=3)
    assert (found["value"], found["finish_reason"]) == (["[1]"], ["stop"])


def test_a_loaded_model_gives_the_fields_too(folder):
    schema = {"properties": {k: PROPERTIES[k] for k in "nl"}, "required": ["n", "l"]}
    found = shoal.load(folder, schema=schema | {"$defs": SCHEMA["$defs"]})(PROMPTS)
    answers = list(map(json.loads, found["generated_text"]))
    assert found["n"].tolist() == [each["n"] for each in answers]
    assert found["l"] == [each["l"] for each in answers]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "text"},
        {"type": "array", "uniqueItems": True},
        {"$ref": "other.json"},
        {"properties": 3},
        {"type": "integer", "minimum": 2, "maximum": 1},
    ],
)
def test_a_schema_that_cannot_be_followed_is_an_error(run, schema):
    with pytest.raises(shoal.ShoalError, match="cannot follow the schema"):
        run(["a"], schema=schema)


def test_a_schema_that_refers_to_itself_has_json_in_that_place():
    fields = Fields({"properties": {"next": {"$ref": "#"}, "n": {"type": ["integer", "null"]}}})
    assert fields.cells('{"next": {"n": 1}}') == ['{"n": 1}', None]
    assert fields.cells("{}") == [None, None]
