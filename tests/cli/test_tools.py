"""`shoal tune`, `shoal bench` and `shoal cache`."""

import re

import onnx
import pytest
from encoders import encoder

from shoal.cli import invoke

TEXT = "model.onnx in.csv --text text --pool mean"


@pytest.fixture
def stdout(folder, capsys, monkeypatch):
    """Runs a command line that must succeed, with bert.onnx and an empty cache at hand."""
    onnx.save(encoder(), "bert.onnx")
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(folder / "cache"))

    def run(line):
        status = invoke(line.split())
        out, err = capsys.readouterr()
        assert status == 0, err
        return out

    return run


@pytest.mark.parametrize("log", ["log.pb", "log.textproto"])
def test_tune_shows_and_logs_its_candidates(stdout, log):
    shown = stdout(f"tune bert.onnx --shape ids:2,9 --budget 60 --log {log} --verbose")
    outcome = r"(before, [\d.]+ .s after.*×\)|nothing beat the defaults)"
    assert re.match(rf"[\d.]+ .s.* {outcome}: ids \(2, 9\), mask \(2, 9\)\n", shown)
    assert "whole model: ids (2, 9), mask (2, 9)" in shown
    assert "onnxruntime" in shown and "runner-up" in shown
    assert stdout(f"log {log}").count("winner") == shown.count("winner") > 5


def test_tune_keeps_its_candidates_to_itself_unless_asked(stdout):
    assert "winner" not in stdout("tune bert.onnx --shape ids:2,9 --budget 2")


def test_bench_times_both_engines_for_each_shape(stdout, monkeypatch):
    monkeypatch.setattr("shoal.tuning.turns._TURN_SECONDS", 0.001)
    monkeypatch.setattr("shoal.tuning.turns._REST_SECONDS", 0)
    lines = stdout("bench bert.onnx --shape ids:2,9 --shape mask:2,9 --shape ids:1,3").splitlines()
    assert lines[1::3] == ["ids (2, 9), mask (2, 9)", "ids (1, 3), mask (1, 3)"]
    assert all("× as fast" in line for line in lines[2::3])
    assert "input_ids (2, 5)" in stdout(f"bench {TEXT}")


def test_the_cache_can_be_found_pruned_and_cleaned(stdout, folder):
    assert stdout("cache dir") == f"{folder / 'cache'}\n"
    assert stdout("cache dir --cache-dir other") == f"{folder / 'other'}\n"
    stdout("tune bert.onnx --budget 0")
    entries = set(folder.glob("cache/*/*"))
    stdout("cache prune")
    assert set(folder.glob("cache/*/*")) == entries != set()
    stdout("cache clean")
    assert not list(folder.glob("cache/*/*"))


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("tune model.onnx --shape input_ids", 2, "not like x:1,3,224,224"),
        ("tune model.onnx --shape input_ids:0,3", 2, "not like"),
        ("tune model.onnx in.csv --shape input_ids:1,3", 2, "DATA sets the shapes"),
        ("tune model.onnx --text text", 2, "needs a DATA file"),
        ("tune model.onnx --budget nan", 2, "number of seconds"),
        ("tune model.onnx --shape a:b:1,3", 1, "'a:b', which is not an input"),
        ("tune model.onnx --shape input_ids:3", 1, "has shape (3,)"),
        ("tune model.onnx --shape input_ids:99999999,9999", 1, "smaller --shape"),
        ("tune model.onnx --log nowhere/log.pb", 1, "cannot write the log"),
        ("tune model.onnx --log model.onnx", 1, "is also an input"),
        ("tune model.onnx --cache-dir in.csv", 1, "cannot write to the cache"),
        ("bench model.onnx missing.csv", 1, "missing.csv"),
        ("bench model.onnx --device cuda:9999", 1, "CUDA"),
    ],
)
def test_mistakes(shoal, line, status, message):
    assert message in shoal(line, status)


@pytest.mark.parametrize("takes_map", [False, True])
def test_tune_and_bench_bind_columns(stdout, folder, monkeypatch, takes_map):
    monkeypatch.setattr("shoal.tuning.turns._TURN_SECONDS", 0.001)
    monkeypatch.setattr("shoal.tuning.turns._REST_SECONDS", 0)
    takes = "map(string, float) x" if takes_map else "float[n, 2] x"
    step = 'ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "c"]>' if takes_map else "Identity"
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
        scores ({takes}) => (seq(map(int64, float)) y) {{
            features = {step}(x)
            shares = Softmax(features)
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(shares)
        }}""")
    onnx.save(model, "scores.onnx")
    (folder / "rows.csv").write_text("a,b,c\n1,2,3\n4,5,6\n")
    arguments = "scores.onnx rows.csv --bind x=c,a"
    assert stdout(f"bench {arguments}").splitlines()[1] == ("x map" if takes_map else "x (2, 2)")
    stdout(f"tune {arguments} --budget 0")
