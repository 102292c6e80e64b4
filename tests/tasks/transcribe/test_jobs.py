"""Recordings as rows, on a tiny model whose words mean nothing but depend on the sound."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from docs.pages import in_shell
from runtime.decoding import tiny
from tasks.transcribe.sounds import chirp, encoded

import shoal
from shoal.job import stream
from shoal.tasks.transcribe.transcriber import Transcriber

PATHS = ["calls/1.wav", "calls/2.flac", "calls/10.mp3"]
COLUMNS = ["text", "language", "segments"]


def run(model, data="calls", output=None, **options):
    return shoal.run(model, data, output, threads=1, **options)


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_a_folder_gives_a_row_for_each_recording_with_its_segments(model, caplog):
    Path("calls/cover.jpg").write_bytes(b"\xff\xd8\xff")
    Path("calls/1.txt").write_text("what was said")
    rows = run(model).to_pylist()
    assert "left out calls/1.txt and 1 more, as not a recording" in caplog.text
    assert [row["path"] for row in rows] == PATHS
    assert len({row["text"] for row in rows}) == 3
    for row in rows:
        assert list(row) == ["path", *COLUMNS]
        assert row["text"].split() == " ".join(each["text"] for each in row["segments"]).split()
        assert "w3" not in row["text"].split()
    times = [each[key] for each in rows[1]["segments"] for key in ("start", "end")]
    assert times == sorted(times)
    assert times[-1] > 3


def test_paths_and_contents_give_the_same_in_tables_and_in_calls(model):
    expected = run(model).select(COLUMNS).to_pydict()
    contents = [Path(path).read_bytes() for path in PATHS]
    Path("calls/in.csv").write_text("id,file\n7,1.wav\n8,2.flac\n9,10.mp3\n")
    stored = [{"bytes": content, "path": None} for content in contents]
    pq.write_table(pa.table({"name": ["a", "b", "c"], "sound": stored}), "in.parquet")
    assert run(model, "calls/in.csv").to_pydict() == expected
    assert run(model, "in.parquet", audio="sound").to_pydict() == expected
    loaded = shoal.load(model, threads=1)
    calls = [PATHS, list(map(Path, PATHS)), contents, [PATHS[0], *contents[1:]], {"x": contents}]
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(loaded, calls)) == [expected] * len(calls)
    for row in (PATHS[1], PATHS[1], contents[1]):
        assert loaded(row)["text"] == expected["text"][1:2]
    assert loaded([]) == {name: [] for name in COLUMNS}
    with pytest.raises(shoal.ShoalError, match="not a whole recording"):
        loaded([b"noise"])


def test_a_language_may_be_given_for_each_call(model):
    loaded = shoal.load(model, threads=1)
    detected = loaded(PATHS[1])
    answers = {code: loaded(PATHS[1], language=code) for code in ("en", "de")}
    assert detected == answers[detected["language"][0]]
    assert [each["language"] for each in answers.values()] == [["en"], ["de"]]
    for name in ("German", "de-AT", "<|de|>"):
        assert loaded(PATHS[1], language=name) == answers["de"]
    with pytest.raises(shoal.ShoalError, match="knows no language 'fr'"):
        loaded(PATHS[1], language="fr")


def test_an_english_model_takes_no_other_language(model):
    settings = {"is_multilingual": False, "lang_to_id": None, "forced_decoder_ids": [[1, 28]]}
    change(model / "generation_config.json", **settings)
    assert run(model) == run(model, language="en")
    assert run(model)["language"].to_pylist() == ["en"] * 3
    with pytest.raises(shoal.ShoalError, match="only English"):
        run(model, language="de")


def test_a_broken_file_is_a_rejected_row_and_what_is_passed_over_is_told(model, caplog):
    Path("calls/3.wav").write_bytes(encoded(chirp(2))[:-9000])
    Path("calls/4.m4a").write_bytes(encoded(chirp(1), "m4a", tracks=2))
    with pytest.raises(shoal.ShoalError, match=r"calls/3\.wav: cut short"):
        run(model)
    change(model / "generation_config.json", suppress_tokens=list(range(22, 50)), max_length=8)
    rows = run(model, "calls/[134].*", rejects="bad.csv").to_pylist()
    assert [row["text"] and len(row["text"].split()) for row in rows][:2] == [4, None]
    assert "calls/3.wav" in Path("bad.csv").read_text()
    assert "1 row with several tracks" in caplog.text
    assert "reached the model's limit of tokens" in caplog.text


@pytest.mark.parametrize("language", [None, "de"])
def test_a_stopped_job_resumes_with_the_same_rows_unless_it_is_another(
    model, monkeypatch, language
):
    whole, outputs, answered = run(model, language=language), Transcriber.outputs, []

    def counted(transcriber):
        answered.append(transcriber)
        if len(answered) == 3:
            raise KeyboardInterrupt
        return outputs(transcriber)

    monkeypatch.setattr(Transcriber, "outputs", counted)
    monkeypatch.setattr(stream, "SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        run(model, output="out.parquet")
    run(model, output="out.parquet", language=language)
    assert pq.read_table("out.parquet").to_pylist() == whole.to_pylist()
    assert len(answered) == (6 if language else 4)


@pytest.mark.parametrize("are_shared", [True, pytest.param(False, marks=pytest.mark.long)])
def test_workers_give_the_same_rows(model, monkeypatch, are_shared):
    Path("calls/5.ogg").touch()
    if not are_shared:
        stamp = "shoal.job.workers.transfer.linked_files.stamp_files"
        monkeypatch.setattr(stamp, lambda paths: os.urandom(8).hex())
    options = {"language": "de", "rejects": "bad.csv"}
    assert shoal.run(model, "calls", workers=2, **options) == run(model, **options)


def test_the_command_says_how_to_run_it_and_writes_over_no_recording(model):
    assert "recordings/ -o transcripts.csv" in in_shell("shoal inspect tiny").stdout
    Path("in.csv").write_text("file\ncalls/1.wav\nodd.csv\ncalls/2.flac\n")
    Path("odd.csv").write_bytes(encoded(chirp(1)))
    with pytest.raises(shoal.ShoalError, match=r"odd\.csv"):
        run(model, "in.csv", "odd.csv")


@pytest.mark.parametrize(
    ("name", "values", "options", "words"),
    [
        ("config", {}, {"top": 1}, "--top does not go with transcribing"),
        ("preprocessor_config", {"feature_size": 80}, {}, r"shape \[80, 40\], but the model"),
        ("preprocessor_config", {"feature_extractor_type": "Other"}, {}, "only Whisper's"),
        ("preprocessor_config", {"hop_length": -1}, {}, "make no spectrogram"),
        ("generation_config", {"no_timestamps_token_id": None}, {}, "special tokens"),
        ("generation_config", {"forced_decoder_ids": [[3, 1]]}, {}, "forced_decoder_ids in"),
        ("generation_config", {"condition_on_prev_tokens": True}, {}, "does not implement"),
    ],
)
def test_refusals(model, name, values, options, words):
    change(model / f"{name}.json", **values)
    with pytest.raises(shoal.ShoalError, match=words):
        run(model, **options)


def test_other_models_are_refused_in_plain_words(model):
    other = tiny.spelled_out(Path("other").absolute())
    with pytest.raises(shoal.ShoalError, match="cannot transcribe"):
        run(other)
    (other / "config.json").write_text('{"architectures": ["Wav2Vec2ForCTC"]}')
    for data in ("calls", PATHS):
        with pytest.raises(shoal.ShoalError, match="by CTC"):
            run(other, data)


@pytest.mark.parametrize("data", ["", "calls"])
def test_tuning_takes_the_encoder(model, data):
    told = in_shell(f"shoal tune {model} {data} --budget 20")
    assert told.returncode == 0 and "input_features (1, 32, 40)" in told.stdout
