import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli import tiny
from cli.tiny import token_vectors
from onnx import TensorProto, helper
from tasks.text.models import DENSE, unit, write_json, write_modules

import shoal
from shoal.errors import ShoalError

TEXTS = ["a b", "c d e f g h", "", "h"]
FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


def check(result, make, texts=TEXTS, limit=6):
    expected = [make(token_vectors(text, limit)) for text in texts]
    np.testing.assert_allclose(result["embedding"], expected, rtol=1e-4, atol=1e-5)


def mean(tokens):
    return tokens.mean(axis=0)


def unit_mean(tokens):
    return unit(mean(tokens))


def dense(vector):
    return np.tanh(DENSE["linear.weight"] @ vector + DENSE["linear.bias"])


def overridden(caplog):
    return [each for each in caplog.messages if " overrides " in each or " replaces " in each]


def test_the_files_give_the_whole_recipe(run, caplog, folder):
    write_modules("Dense", "Dropout", "Normalize", do_lower_case=True)
    result = run([text.upper() for text in TEXTS])
    check(result, lambda tokens: unit(dense(mean(tokens))))
    assert caplog.messages[0] == (
        "task embed, from modules.json: mean pooling, a dense layer, normalised; lower case; "
        "using --max-length 6, from sentence_bert_config.json"
    )
    shoal.run(folder, pa.table({"text": ["a", None]}), "out.parquet")
    assert pq.read_schema("out.parquet").types == [pa.list_(pa.float32(), 3)]


@pytest.mark.parametrize(
    ("pooling", "make"),
    [
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode": ["mean", "cls"]}, lambda x: [*mean(x), *x[0]]),
        (
            {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True},
            lambda x: [*x[0], *x.max(0)],
        ),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda x: x.sum(0) / len(x) ** 0.5),
        ({"pooling_mode": "weightedmean"}, lambda x: np.average(x, 0, range(1, len(x) + 1))),
    ],
)
def test_each_pooling(run, pooling, make):
    write_modules(pooling=pooling)
    check(run(TEXTS), make)


def test_prompts(run):
    write_modules()
    write_json(
        "config_sentence_transformers.json", prompts={"q": "a ", "d": "b "}, default_prompt_name="d"
    )
    for options, prefix in [({}, "b "), ({"prompt": "q"}, "a "), ({"prefix": ""}, "")]:
        check(run(TEXTS, **options), mean, [prefix + text for text in TEXTS])
    with pytest.raises(ShoalError, match=r"(?s)no prompt named 'x'.*'q'"):
        run(TEXTS, prompt="x")
    write_modules(pooling={"include_prompt": False})
    check(run(TEXTS), lambda tokens: mean(tokens[2:]), [f"b {text}" for text in TEXTS])


@pytest.mark.parametrize(
    ("options", "make", "limit", "warning"),
    [
        ({"normalize": False}, mean, 6, "--no-normalize overrides"),
        ({"max_length": 5}, unit_mean, 5, "--max-length 5 overrides the model's 6"),
        ({"max_length": 6, "normalize": True, "task": "embed"}, unit_mean, 6, None),
        ({"dimensions": 2}, lambda x: unit_mean(x)[:2], 6, None),
        ({"dimensions": 2, "normalize": True}, lambda x: unit(mean(x)[:2]), 6, None),
        ({"pool": "mean"}, mean, 6, "--pool mean replaces the model's Normalize"),
        ({"pool": "mean", "normalize": True}, unit_mean, 6, None),
        ({"pool": "max"}, lambda x: x.max(0), 6, "replaces the model's mean pooling, Normalize"),
    ],
)
def test_a_flag_changes_one_setting_but_pool_replaces_all(
    run, caplog, options, make, limit, warning
):
    write_modules("Normalize")
    check(run(TEXTS, **options), make, limit=limit)
    assert [warning in each for each in overridden(caplog)] == ([True] if warning else [])


@pytest.mark.parametrize(
    "options", [{"task": "raw"}, {"pool": "none"}, {"outputs": "last_hidden_state"}]
)
def test_the_graphs_outputs_are_still_to_be_had(run, options):
    write_modules("LSTM")
    [vectors] = run(["a b c d e"], **options)["last_hidden_state"]
    np.testing.assert_allclose(vectors, token_vectors("a b c d e", 6), rtol=1e-4)


def test_no_recipe_is_invented(run, caplog):
    assert list(run(TEXTS)) == ["last_hidden_state"]
    assert "--pool mean gives one vector a row" in caplog.text
    for options in ({"task": "embed"}, {"dimensions": 2}, {"task": "embed", "pool": "none"}):
        with pytest.raises(ShoalError, match="--pool"):
            run(TEXTS, **options)


def test_another_models_modules_above_are_not_taken(run, folder):
    write_modules()
    (folder / "other").mkdir()
    tiny.write_encoder("other/model.onnx")
    write_json("other/config.json")
    rows = pa.table({"text": TEXTS})
    assert shoal.run("other/model.onnx", rows).column_names == ["last_hidden_state"]
    Path("other").rename("onnx")
    assert shoal.run("onnx/model.onnx", rows).column_names == ["embedding"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", {"pooling_mode_median": True}, "pooling_mode_median"),
        ("1_Pooling/config.json", None, "there is no 1_Pooling/config.json"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "Mish"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/model.safetensors", None, "no model.safetensors"),
        ("2_Dense/model.safetensors", {}, "cannot read weights"),
        ("sentence_bert_config.json", {"max_seq_length": "many"}, "max_seq_length"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {}}}, "processing_kwargs"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name"),
        ("modules.json", [{"path": "", "type": "custom_st.Transformer"}], "custom_st"),
        ("modules.json", {}, "not a list of modules"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "max"]}, "for vectors of 8 values"),
    ],
)
def test_what_is_not_understood_is_refused(run, file, content, message):
    write_modules("Dense")
    if content is None:
        Path(file).unlink()
    else:
        Path(file).write_text(json.dumps(content))
    with pytest.raises(ShoalError, match=message) as caught:
        run(TEXTS)
    assert caught.value.hint


def test_a_graphs_own_vector_is_used(run):
    nodes = [
        helper.make_node("Gather", ["vectors", "input_ids"], ["token_embeddings"]),
        helper.make_node("ReduceMax", ["token_embeddings"], ["most"], axes=[1], keepdims=0),
        helper.make_node("LpNormalization", ["most"], ["sentence_embedding"]),
    ]
    outputs = [
        ("token_embeddings", FLOAT, ["n", "s", 4]),
        ("sentence_embedding", FLOAT, ["n", "w"]),
    ]
    tiny.write_model(
        "model.onnx", nodes, [("input_ids", INT64, ["n", "s"])], outputs, vectors=tiny.VECTORS
    )
    most = tiny.VECTORS[tiny.token_ids("a b")].max(axis=0)
    np.testing.assert_allclose(run(["a b"])["embedding"], [unit(most)], rtol=1e-5)
    with pytest.raises(ShoalError, match="cannot undo"):
        run(["a b"], normalize=False)
    write_modules("Normalize", pooling={"pooling_mode": "max"})
    np.testing.assert_allclose(run(["a b"], normalize=False)["embedding"], [most], rtol=1e-5)


def write_own_mean(first):
    """A graph with all of its modules, the first of which has the tokenizer."""
    nodes = [
        helper.make_node("Gather", ["vectors", "input_ids"], ["tokens"]),
        helper.make_node("ReduceMean", ["tokens"], ["sentence_embedding"], axes=[1], keepdims=0),
    ]
    ends = [("input_ids", INT64, ["n", "s"])], [("sentence_embedding", FLOAT, ["n", 4])]
    tiny.write_model("model.onnx", nodes, *ends, vectors=tiny.VECTORS)
    Path("modules.json").write_text(json.dumps([{"path": "0_first", "type": first}]))
    Path("0_first").mkdir()
    shutil.copy("tokenizer.json", "0_first")


def test_a_static_model_gets_no_special_tokens_and_no_limit(run):
    write_own_mean("sentence_transformers.models.StaticEmbedding")
    Path("tokenizer.json").unlink()
    texts = ["a b", "c " * 600 + "d " * 600]
    expected = [tiny.VECTORS[tiny.token_ids(text, 2000)[1:-1]].mean(0) for text in texts]
    np.testing.assert_allclose(run(texts)["embedding"], expected, rtol=1e-4)


def test_a_graphs_own_vector_needs_a_known_first_module(run):
    write_own_mean("sentence_transformers.models.Router")
    with pytest.raises(ShoalError, match="Router"):
        run(["a"])


def test_a_switch_takes_no_word(run):
    with pytest.raises(ShoalError, match="normalize is 'no'"):
        run(["a"], normalize="no")


def test_nan_among_texts_is_a_null(folder):
    write_modules()
    assert shoal.run(folder, ["a", float("nan")])["embedding"].is_null().to_pylist() == [0, 1]


def test_workers_are_sent_the_recipe_and_its_weights(run):
    write_modules("Dense", do_lower_case=True)
    texts = ["A b", "c d e. f G h a b c"]
    assert run(texts, chunk=True, workers=1) == run(texts, chunk=True)


@pytest.mark.parametrize("file", ["1_Pooling/config.json", "2_Dense/model.safetensors"])
def test_a_modules_files_are_not_written_over(run, folder, file):
    write_modules("Dense")
    before = (folder / file).read_bytes()
    with pytest.raises(ShoalError, match="also an input"):
        run(["a"], rejects=file)
    assert (folder / file).read_bytes() == before


def test_a_start_on_text_imports_no_other_task():
    write_modules()
    program = "import sys, shoal; shoal.load('.', threads=1)('a'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    others = ("generate.recipe", "transcribe.recipe", "media.binding", "tables.columns")
    assert not {f"shoal.tasks.{name}" for name in others} & set(loaded)
    assert "shoal.runtime.decoding.decoder" not in loaded
