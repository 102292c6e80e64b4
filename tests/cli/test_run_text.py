import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli import tiny
from cli.tiny import token_vectors, write_encoder, write_tokenizer
from onnx import TensorProto, helper

from shoal.runtime.engine import Engine

RUN = "run model.onnx in.csv -o out.parquet --text text"
TEXTS = ["a b c", "d", "e f g"]
FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


def write_texts(texts, name="in.csv"):
    rows = [{"id": f"{number:03}", "text": text} for number, text in enumerate(texts)]
    if name.endswith(".csv"):
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *(row.values() for row in rows)])
    elif name.endswith(".jsonl"):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        schema = pa.schema({"id": pa.string(), "text": pa.string()})
        pq.write_table(pa.Table.from_pylist(rows, schema), name)


def read(name="out.parquet"):
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    with open(name, newline="") as file:
        if name.endswith(".jsonl"):
            return [json.loads(line) for line in file]
        return [row | {"embedding": json.loads(row["embedding"])} for row in csv.DictReader(file)]


def assert_column(name, expected, file="out.parquet"):
    for row, wanted in zip(read(file), expected, strict=True):
        if wanted is None:
            assert row[name] is None
        else:
            assert np.shape(row[name]) == np.shape(wanted)
            np.testing.assert_allclose(row[name], wanted, rtol=1e-4, atol=1e-4)


def means(texts, limit=64):
    return [None if text is None else token_vectors(text, limit).mean(axis=0) for text in texts]


@pytest.fixture
def feeds(monkeypatch):
    """The token ids of each feed that the job runs."""
    seen = []
    run_batches = Engine.run_batches

    def spy(self, feeds, outputs=None):
        return run_batches(self, (seen.append(f["input_ids"]) or f for f in feeds), outputs)

    monkeypatch.setattr(Engine, "run_batches", spy)
    return seen


@pytest.mark.parametrize("source", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("target", ["csv", "jsonl", "parquet"])
def test_every_format_in_and_out(shoal, source, target):
    texts = ["NA", "123", 'a "b",\r\nc', "", "é d", "h"]
    write_texts(texts, f"in.{source}")
    err = shoal(
        f"run model.onnx in.{source} -o out.{target} --text text --pool mean --keep text,id"
    )
    rows = read(f"out.{target}")
    assert list(rows[0]) == ["text", "id", "embedding"]
    assert [(row["id"], row["text"]) for row in rows] == [
        (f"00{n}", t) for n, t in enumerate(texts)
    ]
    assert_column("embedding", means(texts), f"out.{target}")
    assert "1 row with empty text" in err
    assert f"wrote 6 rows to out.{target}" in err


def test_rows_keep_their_order_across_windows_and_are_never_padded(shoal, feeds, monkeypatch):
    monkeypatch.setattr("shoal.batching.windows.copies_among", lambda cells, wanted: {})
    monkeypatch.setattr("shoal.tables.source.BATCH_ROWS", 64)
    random = np.random.default_rng(1)
    texts = [" ".join(random.choice(list("abcdefgh"), random.integers(1, 9))) for _ in range(300)]
    write_texts(texts)
    err = shoal(f"{RUN} --pool mean --max-length 8 --keep id")
    assert_column("embedding", means(texts, limit=8))
    assert [row["id"] for row in read()] == [f"{number:03}" for number in range(300)]
    assert f"{sum(len(text.split()) > 6 for text in texts)} rows cut at 8 tokens" in err
    assert sum(ids.size for ids in feeds) == sum(len(tiny.token_ids(t, 8)) for t in texts)
    assert len(feeds) <= 5 * 6


def test_cls_and_normalize(shoal):
    shoal(f"{RUN} --pool cls --normalize")
    firsts = [token_vectors(text)[0] for text in TEXTS]
    assert_column("embedding", [vector / np.linalg.norm(vector) for vector in firsts])
    assert pq.read_schema("out.parquet").types == [pa.list_(pa.float32())]


@pytest.mark.parametrize("length", ["length", 8])
@pytest.mark.parametrize("pool", ["--pool none", ""])
def test_unpooled_vectors_cover_the_real_tokens(shoal, length, pool):
    write_encoder("model.onnx", length=length)
    err = shoal(f"{RUN} {pool}")
    assert_column("last_hidden_state", list(map(token_vectors, TEXTS)))
    assert ("--pool mean" in err) == (not pool)


def test_a_fixed_length_is_padded_but_not_pooled_over(shoal, feeds):
    write_encoder("model.onnx", length=4, ints=TensorProto.INT32)
    err = shoal(f"{RUN} --pool mean")
    assert_column("embedding", means(TEXTS, limit=4))
    assert feeds[-1][-1].tolist() == [*tiny.token_ids("d"), tiny.PAD]
    assert "might change" not in err
    assert "--max-length 4, the model's fixed length" in err
    assert "2 rows cut" in err
    assert "fixed at 4" in shoal(f"{RUN} --max-length 5", status=1)


def test_a_classifier_writes_each_output_under_its_name(shoal):
    write_encoder("model.onnx", outputs=("label", "logits"))
    shoal(f"{RUN} --keep id")
    logits = [token_vectors(t).sum(axis=0) / (len(tiny.token_ids(t)) + 1) for t in TEXTS]
    assert list(read()[0]) == ["id", "label", "logits"]
    assert_column("logits", logits)
    assert_column("label", np.argmax(logits, axis=1))
    assert "leave out --pool" in shoal(f"{RUN} --pool mean", status=1)


def test_the_last_hidden_state_is_pooled_among_several_outputs(shoal):
    write_encoder("model.onnx", outputs=("logits", "embedded", "last_hidden_state"))
    assert "pooling the output 'last_hidden_state'" in shoal(f"{RUN} --pool mean")
    assert_column("embedding", means(TEXTS))


def test_an_output_of_undeclared_shape_is_pooled(shoal):
    nodes = [
        helper.make_node("Gather", ["vectors", "tokens"], ["found"]),
        helper.make_node("Shape", ["found"], ["shape"]),
        helper.make_node("Reshape", ["found", "shape"], ["out"]),
    ]
    inputs, outputs = [("tokens", INT64, None)], [("out", FLOAT, None)]
    tiny.write_model("model.onnx", nodes, inputs, outputs, vectors=tiny.VECTORS)
    shoal(f"{RUN} --pool mean")
    assert_column("embedding", [tiny.VECTORS[tiny.token_ids(t)].mean(axis=0) for t in TEXTS])


def test_a_batch_of_one_goes_row_by_row(shoal, feeds):
    write_encoder("model.onnx", batch=1)
    assert "one row at a time" in shoal(f"{RUN} --pool mean")
    assert list(map(len, feeds)) == [1, 1, 1]
    assert_column("embedding", means(TEXTS))


@pytest.mark.parametrize("length", ["length", 8])
@pytest.mark.parametrize("rows", [1, 4, 9])
def test_a_fixed_batch_runs_over_any_number_of_rows(shoal, feeds, length, rows):
    texts = [
        " ".join("abcdefgh"[number % 3 : 2 + number % 5 + number % 3]) for number in range(rows)
    ]
    write_texts(texts)
    write_encoder("model.onnx", batch=4, length=length)
    shoal(f"{RUN} --pool none")
    assert_column("last_hidden_state", list(map(token_vectors, texts)))
    assert list(map(len, feeds)) == [4] * -(-rows // 4)


def write_centred(batch="batch", length="length"):
    """Token vectors as they are, less the mean of their row, and less that of their batch."""
    node = helper.make_node
    nodes = [node("Gather", ["vectors", "input_ids"], ["last_hidden_state"])]
    for name, axes in {"by_row": [1], "by_batch": [0, 1]}.items():
        nodes.append(node("ReduceMean", ["last_hidden_state"], [f"mean_{name}"], axes=axes))
        nodes.append(node("Sub", ["last_hidden_state", f"mean_{name}"], [name], name))

    def write(*outputs):
        results = [(name, FLOAT, [batch, length, tiny.WIDTH]) for name in outputs]
        inputs = [("input_ids", INT64, [batch, length])]
        tiny.write_model("model.onnx", nodes, inputs, results, vectors=tiny.VECTORS)

    return write


CENTRED = [(x := tiny.VECTORS[tiny.token_ids(text)]) - x.mean(axis=0) for text in TEXTS]


def test_a_fixed_batch_is_not_padded_further_unless_that_is_harmless(shoal, feeds):
    write_centred(batch=2)("by_row")
    shoal(RUN)
    assert_column("by_row", CENTRED)
    assert [ids.shape for ids in feeds] == [(2, 5), (2, 3)]


def test_a_fixed_batch_whose_rows_mix_is_refused(shoal):
    write_centred(batch=2)("by_batch")
    err = shoal(RUN, status=1)
    assert "exactly 2 rows" in err
    assert "the ReduceMean node that makes 'mean_by_batch'" in err


def test_padding_to_a_fixed_length_is_mentioned_where_it_may_matter(shoal):
    write_centred(length=8)("by_row")
    assert "fixed length of 8, which might change their results, as the ReduceMean" in shoal(RUN)


def test_only_the_outputs_that_are_written_decide(shoal, feeds):
    write_centred()("last_hidden_state", "by_batch")
    assert "one row at a time" not in shoal(f"{RUN} --pool mean")
    assert list(map(len, feeds)) == [2, 1]


def test_rows_that_might_mix_go_one_by_one(shoal, feeds):
    write_centred()("by_batch")
    assert "each other's results, as the ReduceMean node" in shoal(RUN)
    assert_column("by_batch", CENTRED)
    assert list(map(len, feeds)) == [1, 1, 1]


@pytest.mark.parametrize("source", ["in.jsonl", "in.parquet"])
def test_a_null_text_gives_null_outputs(shoal, source):
    texts = [None, "None", None, "a"]
    write_texts(texts, source)
    err = shoal(f"run model.onnx {source} -o out.parquet --text text --pool mean")
    assert_column("embedding", means(texts))
    assert "2 rows with no text" in err


def test_a_text_without_tokens_gives_null_outputs(shoal, folder):
    write_tokenizer(folder / "tokenizer.json", special=False)
    write_texts([" ", "a"])
    shoal(f"{RUN} --pool mean")
    assert [row["embedding"] is None for row in read()] == [True, False]


@pytest.mark.parametrize("source", ["in.csv", "in.jsonl", "in.parquet"])
def test_an_empty_table_gives_an_empty_output_with_its_columns(shoal, source):
    write_texts([], source)
    for target in ("csv", "jsonl", "parquet"):
        shoal(f"run model.onnx {source} -o out.{target} --text text --pool mean --keep id")
        assert read(f"out.{target}") == []
    assert Path("out.csv").read_text() == "id,embedding\n"
    assert pq.read_schema("out.parquet").types == [pa.string(), pa.list_(pa.float32())]


def test_the_tokenizer_is_found_above_the_model_or_named(shoal, folder):
    deep = folder / "onnx" / "deep"
    deep.mkdir(parents=True)
    write_encoder(deep.parent / "model.onnx")
    write_encoder(deep / "model.onnx")
    shoal("run onnx/model.onnx in.csv -o out.parquet --text text")
    line = "run onnx/deep/model.onnx in.csv -o out.parquet --text text --pool mean"
    assert "--tokenizer" in shoal(line, status=1)
    shoal(f"{line} --tokenizer tokenizer.json")
    assert_column("embedding", means(TEXTS))


def test_an_input_that_text_cannot_fill_is_named(shoal):
    nodes = [helper.make_node("Gather", ["image", "input_ids"], ["out"])]
    inputs = [("input_ids", INT64, ["n", "s"]), ("image", FLOAT, ["n", 3])]
    tiny.write_model("model.onnx", nodes, inputs, [("out", FLOAT, ["n", "s", 3])])
    assert "'image'" in shoal(RUN, status=1)


def test_a_model_that_takes_strings_gets_the_text_itself(shoal):
    tiny.write_identity("model.onnx", TensorProto.STRING, ["n", 1])
    shoal(RUN)
    assert read() == [{"y": text} for text in TEXTS]
