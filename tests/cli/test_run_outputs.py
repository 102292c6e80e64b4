"""Outputs that are no table in a file: NumPy's arrays, and standard output."""

import json
from pathlib import Path

import numpy as np
import pytest
from cli.tiny import WIDTH, token_vectors, write_encoder
from job.conftest import feeds, short_windows

from shoal.cli import invoke

__all__ = ["feeds", "short_windows"]

MEANS = [token_vectors(text).mean(axis=0) for text in ("a b c", "d", "e f g")]


def test_an_array_resumes_and_has_nan_for_a_null(shoal, feeds, short_windows):
    texts = [None] * 12 + [f"{a} {b}" for a in "abcdefgh" for b in "abcd"]
    Path("in.jsonl").write_text("".join(json.dumps({"t": text}) + "\n" for text in texts))
    line = "run model.onnx in.jsonl -o out.npy --text t --pool mean"
    feeds.stopped(12, shoal, line)
    assert "resuming" in shoal(line)
    expected = [token_vectors(text).mean(0) if text else [np.nan] * WIDTH for text in texts]
    assert np.load("out.npy").dtype == np.float32
    np.testing.assert_allclose(np.load("out.npy"), expected, rtol=1e-4)


def test_several_columns_are_a_structured_array(shoal):
    write_encoder("all.onnx", ("last_hidden_state", "logits", "label"))
    shoal("run all.onnx in.csv -o out.npy --text text --outputs logits,label")
    found = np.load("out.npy")
    assert found["label"].tolist() == found["logits"].argmax(axis=1).tolist()
    assert found["logits"].shape == (3, WIDTH)


@pytest.mark.parametrize(
    ("flags", "told"), [("--pool mean --keep id", "only numbers"), ("", "different shapes")]
)
def test_what_no_array_can_hold_is_refused(shoal, flags, told):
    assert told in shoal(f"run model.onnx in.csv -o out.npy --text text {flags}", status=1)
    assert not Path("out.npy").exists()


@pytest.mark.parametrize("workers", ["", "--workers 1"])
def test_standard_output(folder, capfd, workers):
    before = set(folder.iterdir())
    line = f"run model.onnx in.csv --text text --pool mean --keep id {workers} -o"
    assert invoke([*line.split(), "-"]) == 0
    out, err = capfd.readouterr()
    np.testing.assert_allclose([json.loads(x)["embedding"] for x in out.splitlines()], MEANS, 1e-4)
    assert "wrote 3 rows to standard output" in err
    if not workers:
        assert invoke([*line.split(), "-.csv"]) == 0
        assert capfd.readouterr().out.startswith("id,embedding\r\n007,")
    assert set(folder.iterdir()) == before


def test_documents_keep_their_paths(shoal, folder):
    (folder / "docs").mkdir()
    (folder / "docs/a.md").write_text("a b\nc")
    shoal("run model.onnx docs -o out.jsonl --pool mean")
    row = json.loads(Path("out.jsonl").read_text())
    assert (list(row), row["path"]) == (["path", "embedding"], "docs/a.md")
    shoal("run model.onnx docs -o out.npy --pool mean")
    np.testing.assert_allclose([row["embedding"], *np.load("out.npy")], MEANS[:1] * 2, rtol=1e-4)
