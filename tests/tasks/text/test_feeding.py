"""Each model is fed as its library feeds it."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from cli import tiny
from cli.tiny import CLS, PAD, SEP, WORDS, token_ids, write_tokenizer
from onnx import TensorProto, helper
from tasks.text.models import write_config, write_json, write_modules

import shoal
from shoal.errors import ShoalError
from shoal.job import Job
from shoal.job.keywords import task_options
from shoal.job.setup import open_data, set_up

TRUNCATION = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
A, B = WORDS.index("a"), WORDS.index("b")


def write_mirror(*names, length="s"):
    """Gives back each input."""
    nodes = [helper.make_node("Identity", [name], [f"fed_{name}"]) for name in names]
    inputs = [(name, TensorProto.INT64, ["n", length]) for name in names]
    tiny.write_model("model.onnx", nodes, inputs, [(f"fed_{x}", *rest) for x, *rest in inputs])


def task_for(**options):
    job = Job("model.onnx", pa.table({"text": ["a"]}), None, options=task_options("", options))
    return set_up(job, open_data(job, str), str).task


def feed(*texts, **options):
    prepared = task_for(**options).feeder.prepare([pa.array(texts)], 1, trim=False)
    return {name: x.tolist() for name, x in prepared.feed(np.arange(len(texts))).items()}


@pytest.mark.parametrize(
    ("tokenizer_config", "config", "limit"),
    [
        ({"model_max_length": 40}, {"max_position_embeddings": 64}, 40),
        ({"model_max_length": 1e30}, {"max_position_embeddings": 64}, 64),
        ({}, {"max_position_embeddings": 258}, 256),
        ({"model_max_length": 50}, {"model_type": "roberta", "max_position_embeddings": 50}, 48),
        ({}, {"text_config": {"max_position_embeddings": 77}}, 77),
        ({}, {}, 3),
    ],
)
def test_the_limit_in_the_tokenizers_own_file_comes_last(folder, tokenizer_config, config, limit):
    write_tokenizer(folder / "tokenizer.json", truncation=TRUNCATION)
    write_json("tokenizer_config.json", **tokenizer_config)
    write_json("config.json", **config)
    assert task_for().most_tokens == limit


def test_a_damaged_file_is_not_taken_to_give_no_limit():
    assert task_for().most_tokens == 512
    Path("tokenizer_config.json").write_text('{"model_max_length": 81')
    with pytest.raises(ShoalError, match=r"tokenizer_config\.json"):
        task_for()


def test_only_texts_that_lose_tokens_count_as_cut(run, caplog):
    write_mirror("input_ids")
    texts = ["", "a b", "a b c", "a b c d", "a " * 1000] * 60
    assert run(texts, max_length=5)["fed_input_ids"] == [token_ids(text, 5) for text in texts]
    assert "120 rows cut at 5 tokens" in caplog.messages


def test_the_side_to_cut(folder):
    write_tokenizer(folder / "tokenizer.json", truncation=TRUNCATION | {"direction": "Left"})
    assert feed("a b")["input_ids"] == [[CLS, B, SEP]]
    write_json("tokenizer_config.json", truncation_side="right")
    assert feed("a b")["input_ids"] == [[CLS, A, SEP]]


def test_robertas_positions_start_after_its_pad_token():
    write_json("config.json", model_type="xlm-roberta", pad_token_id=PAD)
    assert feed("a b", "a", pool="mean")["position_ids"] == [[4, 5, 6, 7], [4, 5, 6, PAD]]


def test_siglip_sees_all_of_its_padding():
    write_mirror("input_ids", "attention_mask")
    write_json("config.json", model_type="siglip", text_config={"max_position_embeddings": 5})
    write_json("tokenizer_config.json", pad_token={"content": "b"}, model_input_names=["input_ids"])
    assert feed("a") == {"input_ids": [[CLS, A, SEP, B, B]], "attention_mask": [[1] * 5]}


def test_a_decoder_gets_an_empty_cache_and_its_end_token(run, folder):
    ends = [
        dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        | {"id": number, "content": WORDS[number], "special": True}
        for number in (CLS, SEP)
    ]
    write_tokenizer(folder / "tokenizer.json", special=False, added_tokens=ends)
    tokens = {"bos_token": "[CLS]", "eos_token": "[SEP]", "add_eos_token": True}
    write_json("tokenizer_config.json", tokenizer_class="LlamaTokenizer", **tokens)
    nodes = [
        helper.make_node("Gather", ["vectors", "input_ids"], ["new"]),
        helper.make_node("Unsqueeze", ["new", "one"], ["heads"]),
        helper.make_node("Concat", ["past_key_values.0.key", "heads"], ["present.0.key"], axis=2),
        helper.make_node("Squeeze", ["present.0.key", "one"], ["last_hidden_state"]),
    ]
    real = TensorProto.FLOAT
    inputs = [
        ("input_ids", TensorProto.INT64, ["n", "s"]),
        ("past_key_values.0.key", real, ["n", 1, "p", 4]),
    ]
    outputs = [
        ("last_hidden_state", real, ["n", "t", 4]),
        ("present.0.key", real, ["n", 1, "t", 4]),
    ]
    tiny.write_model("model.onnx", nodes, inputs, outputs, vectors=tiny.VECTORS, one=[1])
    assert run(["a"]) == {"last_hidden_state": [tiny.VECTORS[[CLS, A, SEP]].tolist()]}
    write_modules(pooling={"pooling_mode": "lasttoken"})
    assert run(["a", "b c"])["embedding"] == [tiny.VECTORS[SEP].tolist()] * 2


def test_berts_settings_override_its_tokenizers_file(folder):
    switches = dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), False)
    normalizer = {"type": "BertNormalizer", "strip_accents": None, **switches}
    file = write_tokenizer(folder / "tokenizer.json", normalizer=normalizer)
    write_json("tokenizer_config.json", tokenizer_class="BertTokenizer", do_lower_case=True)
    assert feed("Á")["input_ids"] == [[CLS, A, SEP]]
    assert feed("Á", tokenizer=file)["input_ids"] == [[CLS, 0, SEP]]


@pytest.mark.parametrize(
    ("write", "options", "is_same"),
    [
        (lambda: write_modules("Dense", max_seq_length=8), {"pool": "mean"}, True),
        (lambda: write_modules(do_lower_case=True), {"pool": "mean"}, False),
        (write_modules, {}, False),
        (write_modules, {"task": "raw"}, True),
        (lambda: write_json("config.json", model_type="roberta"), {"pool": "cls"}, False),
        (lambda: write_json("config.json", model_type="siglip"), {}, False),
        (lambda: write_json("tokenizer_config.json", truncation_side="left"), {}, False),
        (lambda: write_json("tokenizer_config.json", pad_token="a"), {}, True),
        (lambda: write_config("SequenceClassification", "wxyz"), {}, False),
        (lambda: write_config("TokenClassification", "wxyz"), {"pool": "none"}, True),
    ],
)
def test_a_job_is_another_only_if_the_models_files_change_its_rows(write, options, is_same):
    def identity():
        own = task_for(max_length=8, **options).identity()
        return json.dumps({key: value for key, value in own.items() if value})

    tiny.write_encoder("model.onnx", outputs=("last_hidden_state", "logits"))
    before = identity()
    assert set(json.loads(before)) <= {"tokenizer", "--text", "--pool", "--max-length"}
    write()
    assert (identity() == before) == is_same


def test_a_table_of_token_ids_still_feeds_the_model_itself(run):
    write_mirror("input_ids")
    assert run({"text": ["a"], "input_ids": [[5, 6]]})["fed_input_ids"] == [[5, 6]]


def test_piped_lines_keep_their_first(folder, monkeypatch):
    def rows(first, **options):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(first + b"\ndogs bark\n")))
        return len(shoal.run(folder, "-", pool="mean", **options))

    with pytest.raises(shoal.ShoalError, match="--no-header"):
        rows(b"hello")
    assert [rows(b"hello", header=False), rows(b"body", header=True), rows(b"text")] == [2, 1, 1]


@pytest.mark.parametrize("first", ["the cat sat", "Rain.", "東京は首都です。"])
def test_a_first_text_is_not_taken_for_a_header(folder, first):
    (folder / "texts.csv").write_text(f"{first}\ndogs bark\nrates rose\n")
    with pytest.raises(shoal.ShoalError, match="--no-header"):
        shoal.run(folder, "texts.csv", pool="mean")
    for options, rows in (({"header": False}, 3), ({"header": True}, 2), ({"text": first}, 2)):
        assert len(shoal.run(folder, "texts.csv", pool="mean", **options)) == rows
