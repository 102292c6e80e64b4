"""The tasks classify and rerank, and how their columns of text are found."""

import numpy as np
import pytest
from cli import tiny
from onnx import TensorProto, helper
from tasks.text.models import with_pairs, write_config, write_json, write_modules

from shoal.cli import invoke
from shoal.errors import ShoalError

HEAD = "SequenceClassification"
TEXTS = ["a b", "h", "c c g"]
PAIRS = {"query": ["a", "b c d e f g", None], "passage": ["h g", "a b", "c"]}
BOTH = ["query", "passage"]


def write_classifier(classes):
    node = helper.make_node
    nodes = [
        node("Gather", ["vectors", "input_ids"], ["word"]),
        node("Gather", ["types", "token_type_ids"], ["type"]),
        node("Mul", ["word", "type"], ["both"]),
        node("ReduceMean", ["both"], ["logits"], axes=[1], keepdims=0),
    ]
    inputs = [(name, TensorProto.INT64, ["n", "s"]) for name in ("input_ids", "token_type_ids")]
    weights = {"vectors": tiny.VECTORS[:, :classes], "types": tiny.TYPES[:, :classes]}
    outputs = [("logits", TensorProto.FLOAT, ["n", classes])]
    tiny.write_model("model.onnx", nodes, inputs, outputs, **weights)
    with_pairs()


def logits(first, second=None):
    ids = tiny.token_ids(first)
    more = [] if second is None else tiny.token_ids(second)[1:]
    return (tiny.VECTORS[ids + more] * tiny.TYPES[[0] * len(ids) + [1] * len(more)]).mean(axis=0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("problem", "score"),
    [
        (None, lambda x: np.exp(x) / np.exp(x).sum()),
        ("multi_label_classification", sigmoid),
        ("regression", lambda x: x),
    ],
)
def test_the_best_label_goes_beside_the_outputs(run, problem, score):
    write_classifier(4)
    write_config(HEAD, "wxyz", problem_type=problem)
    result = run(TEXTS)
    assert list(result) == ["logits", "label", "score"]
    assert result["label"] == ["wxyz"[logits(text).argmax()] for text in TEXTS]
    np.testing.assert_allclose(result["score"], [score(logits(x)).max() for x in TEXTS], 1e-5)


def test_other_columns_stay_as_they_are(run):
    write_classifier(2)
    write_config(HEAD, [])
    assert set(run(TEXTS)["label"]) <= {"LABEL_0", "LABEL_1"}
    assert list(run(TEXTS, top=1)) == ["label_1", "score_1"]
    assert list(run(TEXTS, task="raw")) == ["logits"]
    kept = run({"text": TEXTS, "label": ["x"] * 3}, keep="label")
    assert list(kept) == ["label", "logits", "predicted_label", "score"]
    tiny.write_encoder("model.onnx", outputs=("label", "logits"))
    assert list(run(TEXTS)) == ["label", "logits", "predicted_label", "score"]
    tiny.write_encoder("model.onnx")
    assert list(run(TEXTS)) == ["last_hidden_state"]


@pytest.mark.parametrize(
    ("settings", "score"),
    [
        ({}, sigmoid),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, float),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}, np.tanh),
    ],
)
def test_a_pair_has_its_own_types_and_the_longer_text_is_cut(run, settings, score):
    write_classifier(1)
    write_config(HEAD, ["x"], **settings)
    result = run(PAIRS, text=BOTH, max_length=8)
    expected = [score(logits("a", "h g")[0]), score(logits("b c d", "a b")[0])]
    assert result == {"score": [*map(pytest.approx, expected), None]}


def test_pairs_are_classified_too(run):
    write_classifier(1)
    write_config(HEAD, ["x"], problem_type="regression")
    result = run({"text": ["a"], "text_pair": ["b"]})
    assert (result["label"], result["score"]) == (["x"], [pytest.approx(logits("a", "b")[0])])


def test_a_kept_query_is_not_passed_over_by_a_reranker_that_is_not_marked(run):
    write_classifier(1)
    write_config(HEAD, ["x"])
    with pytest.raises(ShoalError, match="--text query --text passage"):
        run({"query": ["a"], "passage": ["b c d"]}, keep="query")
    assert run(["a"])["label"] == ["x"]


def test_a_kept_premise_is_not_passed_over(run):
    write_classifier(2)
    write_config(HEAD, ["ENTAILMENT", "NEUTRAL"])
    with pytest.raises(ShoalError, match="--text premise --text claim"):
        run({"premise": ["a"], "claim": ["b c d"]}, keep="premise")


def test_an_encoders_vectors_are_not_taken_for_scores(run):
    with pytest.raises(ShoalError, match="needs one output with the scores"):
        run(TEXTS, task="entities")


def test_a_head_with_no_task_is_named(run, caplog):
    write_classifier(2)
    write_config("MaskedLM", [])
    assert list(run(TEXTS)) == ["logits"]
    assert "shoal has none for BertForMaskedLM" in caplog.text


def test_a_graph_for_texts_and_images_says_how_to_part_it(run):
    inputs = [
        ("input_ids", TensorProto.INT64, ["n", "s"]),
        ("pixel_values", TensorProto.FLOAT, ["m", 3, 2, 2]),
    ]
    nodes = [helper.make_node("Identity", [name], [f"{name}_out"]) for name, *_ in inputs]
    tiny.write_model("model.onnx", nodes, inputs, [(f"{x}_out", *rest) for x, *rest in inputs])
    with pytest.raises(ShoalError, match=r"text_model\.onnx"):
        run(TEXTS)


def test_normalize_still_scales_a_classifiers_outputs(run):
    write_classifier(4)
    write_config(HEAD, "wxyz")
    expected = logits("a b") / np.linalg.norm(logits("a b"))
    assert run(["a b"], text="text", normalize=True) == {"logits": [pytest.approx(expected)]}


def test_only_a_classifier_leaves_out_an_empty_second_text(run):
    write_classifier(1)
    write_config(HEAD, ["x"], problem_type="regression")
    pairs = {"text": ["a", "a"], "text_pair": ["", "b"]}
    scores = run(pairs)["score"]
    assert scores == pytest.approx([*run(["a"])["score"], logits("a", "b")[0]])
    assert run(pairs, task="raw")["logits"][0] == pytest.approx(logits("a", "")[0])


def test_a_tokenizer_of_a_class_without_types_gives_a_pair_none(run):
    write_classifier(1)
    pair, scores = {"text": ["a"], "text_pair": ["b"]}, []
    for settings in (
        {"tokenizer_class": "DistilBertTokenizer"},
        {"model_input_names": ["input_ids", "attention_mask"]},
        {"tokenizer_class": "BertTokenizer"},
    ):
        write_json("tokenizer_config.json", **settings)
        scores += run(pair)["logits"]
    assert scores[0] == scores[1] != scores[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "query"}, "scores pairs"),
        ({}, "--text query --text passage"),
        ({"text": [*BOTH, "query"]}, "3 columns"),
        ({"text": BOTH, "dimensions": 2}, "--dimensions does not go with the task rerank"),
        ({"text": BOTH, "task": "entities"}, "one text a row"),
        ({"text": BOTH, "prefix": "a", "prompt": "b"}, "both say"),
    ],
)
def test_a_request_that_does_not_fit_is_refused(run, options, message):
    write_classifier(1)
    write_config(HEAD, ["x"], sentence_transformers={})
    with pytest.raises(ShoalError, match=message):
        run(PAIRS, **options)


def test_the_column_of_text_is_found_only_where_it_is_clear(run):
    write_classifier(4)
    expected = run(TEXTS)["logits"]
    assert (
        run({"doc_id": ["x", "y", "z"], "n": ["01", "2", ""], "body": TEXTS})["logits"] == expected
    )
    named = {"title": ["x", "y", "z"], "body": TEXTS}
    assert run(named, keep="title")["logits"] == expected
    for keep in ([], ["body"]):
        with pytest.raises(ShoalError, match="--text body"):
            run(named, keep=keep)


@pytest.mark.parametrize(
    ("write", "ending"),
    [
        (lambda: None, "texts.csv -o vectors.parquet --pool mean"),
        (write_modules, "texts.csv -o vectors.parquet"),
        (lambda: write_classifier(1) or write_config(HEAD, "x"), "--text query --text passage"),
        (
            lambda: write_classifier(2) or write_config("QuestionAnswering", []),
            "--text question --text context",
        ),
    ],
)
def test_inspect_ends_with_a_command_that_suits_the_model(capsys, write, ending):
    write()
    assert invoke(["inspect", "."]) == 0
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("  shoal run . ") and last.endswith(ending)
