"""--top and --labels."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from tasks.images.pictures import logits, write_classifier, write_json, write_model

NAMES = ["ant", "bee, wild", "=cat", "dog", "élan", "fox"]
LOGITS = logits(0)
ORDER = np.argsort(-LOGITS)
SOFTMAX = np.exp(LOGITS) / np.exp(LOGITS).sum()
SIGMOID = 1 / (1 + np.exp(-LOGITS))


def write_config(**settings):
    write_json("config.json", {"id2label": dict(reversed(list(enumerate(NAMES)))), **settings})


@pytest.mark.parametrize(
    ("problem", "last", "scores"),
    [
        (None, "Identity", SOFTMAX),
        (None, "Softmax", SOFTMAX),
        (None, "LogSoftmax", SOFTMAX),
        (None, "Sigmoid", SIGMOID),
        ("multi_label_classification", "Identity", SIGMOID),
        ("regression", "Identity", LOGITS),
    ],
    ids=["logits", "softmax", "log", "sigmoid", "multi-label", "regression"],
)
def test_scores_are_the_pipelines_and_never_squashed_twice(run, problem, last, scores):
    write_classifier(last=last)
    write_config(problem_type=problem)
    row = run("photos --top 2")[0]
    assert list(row) == ["path", "label_1", "score_1", "label_2", "score_2"]
    assert [row["label_1"], row["label_2"]] == [NAMES[at] for at in ORDER[:2]]
    np.testing.assert_allclose([row["score_1"], row["score_2"]], scores[ORDER[:2]], rtol=1e-4)


def test_labels_are_offered_and_can_do_without_names(run):
    assert run("photos --top 99")[0]["label_6"] == str(ORDER[5])
    write_config()
    assert list(run()[0]) == ["path", "logits"]
    assert "--top 5" in run.told


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_from_a_text_file(run, encoding):
    Path("names.txt").write_text("\r\n".join([*NAMES, "", ""]), encoding)
    row = run("photos --labels names.txt --top 6")[0]
    assert [row[f"label_{rank + 1}"] for rank in range(6)] == [NAMES[at] for at in ORDER]


@pytest.mark.parametrize(
    ("names", "message"),
    [(NAMES[1:], "has 5 labels, but"), ({"1": "bee"}, "does not give a name to each class")],
)
def test_names_that_do_not_fit(run, names, message):
    write_json("names.json", names)
    run("photos --labels names.json", status=1)
    assert message in run.told


def test_other_outputs_stay_and_any_classifier_will_do(run):
    write_model(
        "(float[n,3] x) => (float[n,3] logits, float[n,3] y) { logits = Abs(x) y = Neg(x) }"
    )
    write_json("names.json", NAMES[:3])
    Path("in.csv").write_text("a,b,c\n1,-90,2\nnan,nan,nan\n")
    first, second = run("in.csv --labels names.json")
    assert first == {"label_1": NAMES[1], "score_1": 1, "y": [-1, 90, -2]}
    assert second["label_1"] is None


def test_a_model_without_scores(run):
    write_model("(float[n,3,8,8] x) => (float[n,3,8,8] y) { y = Neg(x) }")
    run("photos --top 1", status=1)
    assert "--top needs one output with a score for each class" in run.told


def test_other_names_start_a_job_again(run, feeds, monkeypatch):
    monkeypatch.setattr("shoal.tasks.images.feeder._MOST_RUN_ROWS", 1)
    write_config()
    feeds.stopped(2, run, "photos --top 1")
    write_json("config.json", {"id2label": dict(enumerate("uvwxyz"))})
    assert run("photos --top 1")[0]["label_1"] == "uvwxyz"[ORDER[0]]


def test_a_classifier_gives_its_best_label_unasked(run):
    write_config(architectures=["ViTForImageClassification"])
    for flags in ("", "--workers 1"):
        first = run(f"photos {flags}")[0]
        assert list(first) == ["path", "logits", "label", "score"]
        assert (first["label"], first["score"]) == (
            NAMES[ORDER[0]],
            pytest.approx(SOFTMAX.max(), 1e-4),
        )
    assert list(run("photos --task raw")[0]) == ["path", "logits"]
    run("photos --task embed", status=1)


def test_a_model_on_the_hub_brings_its_settings_and_names(shoal, folder, monkeypatch):
    write_config()
    repository = folder / "hub" / "models--owner--tiny"
    (snapshot := repository / "snapshots" / "main" / "onnx").mkdir(parents=True)
    Path("model.onnx").rename(snapshot / "model.onnx")
    for name in ("config.json", "preprocessor_config.json"):
        Path(name).rename(snapshot.parent / name)
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    shoal("run hf://owner/tiny/onnx/model.onnx photos/0.png -o out.parquet --top 1")
    assert pq.read_table("out.parquet")["label_1"].to_pylist() == [NAMES[ORDER[0]]]
