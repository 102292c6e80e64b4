"""The job's pacing, on an engine that reads ahead as a parallel one does."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli.tiny import token_vectors, write_encoder, write_tokenizer

from shoal.base.options import Options
from shoal.errors import DataError
from shoal.job import Job, run_job, sample_feeds
from shoal.job.tuning_budget import Throughput, tuning_budget
from shoal.runtime.engine import Engine
from shoal.tasks.text.options import TextOptions

TEXTS = [" ".join("abcdefgh"[: 1 + number % 7]) for number in range(100)]


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr("shoal.tables.source.BATCH_ROWS", 10)
    model = write_encoder(tmp_path / "model.onnx")
    write_tokenizer(tmp_path / "tokenizer.json")
    pq.write_table(pa.table({"text": TEXTS}), tmp_path / "in.parquet")
    text = Options.of(TextOptions(("text",), "mean", max_length=64))
    return Job(str(model), tmp_path / "in.parquet", tmp_path / "out.parquet", options=text)


@pytest.fixture
def events(monkeypatch):
    events = []

    def run_batches(self, feeds, outputs=None):
        events.append("start")
        running = deque()
        for feed in feeds:
            running.append(self.run(feed, outputs))
            if len(running) > 4:
                yield running.popleft()
        yield from running
        events.append("dry")

    monkeypatch.setattr(Engine, "run_batches", run_batches)
    monkeypatch.setattr(Engine, "tune", lambda self, feeds, budget: events.append(budget))
    return events


def run_and_check(job, texts=TEXTS):
    notes, shares = [], []
    reporter = SimpleNamespace(note=notes.append, advance=lambda done, n: shares.append(done / n))
    assert run_job(job, reporter).rows == len(texts)
    for found, text in zip(pq.read_table(job.output)[0].to_pylist(), texts, strict=True):
        if text is None:
            assert found is None
        else:
            np.testing.assert_allclose(found, token_vectors(text).mean(0), rtol=1e-4, atol=1e-4)
    assert shares == sorted(shares)
    assert shares[-1] == pytest.approx(1)
    return notes


def test_the_engine_gets_one_stream_for_all_windows(job, events):
    run_and_check(job)
    assert events == ["start", "dry"]


def test_wide_outputs_shorten_the_windows(job, events, monkeypatch):
    monkeypatch.setattr("shoal.batching.windows.WINDOW_BYTES", 50)
    run_and_check(job)


def test_long_runs_of_nulls_keep_their_places(job, events):
    texts = [None] * 25 + TEXTS[:12] + [None] * 90 + TEXTS[:3] + [None] * 20
    pq.write_table(pa.table({"text": texts}), job.data)
    run_and_check(job, texts)


@pytest.mark.parametrize(
    ("tuned", "budget", "expected"),
    [
        (False, 10.0, ["start", "dry", 10.0, "start", "dry"]),
        (True, 10.0, ["start", "dry"]),
        (False, 0.0, ["start", "dry"]),
    ],
)
def test_tuning_happens_once_on_an_idle_engine(job, events, monkeypatch, tuned, budget, expected):
    monkeypatch.setattr(Engine, "is_tuned", lambda self, feed: tuned)
    monkeypatch.setattr(
        "shoal.job.stream.tuning_budget", lambda seconds, done, left: budget if done > 20 else None
    )
    notes = run_and_check(job)
    assert events == expected
    assert any("tuning for 10 s" in note for note in notes) == (10.0 in expected)


@pytest.mark.parametrize(
    ("seconds", "done", "left", "budget"),
    [
        (1, 10, 10**9, None),
        (5, 0, 10**9, None),
        (5, 500, 19_000, 0),
        (5, 500, 20_000, 10),
        (5, 500, 200_000, 25),
        (5, 500, 10**9, 60),
    ],
)
def test_tuning_must_repay_its_budget(seconds, done, left, budget):
    assert tuning_budget(seconds, done, left) == budget


@pytest.mark.parametrize(
    ("pauses", "rate"),
    [
        ([0.01, 15] + [0.01] * 400, 100),
        ([15, 0.01, 4] + [0.01] * 400, 100),
        ([5] * 9, 0.2),
        ([0, 0, 0, 8] * 9, 0.5),
    ],
    ids=["a stall", "and a restart", "slow rows", "bursts"],
)
def test_the_rate_that_decides_on_tuning_leaves_out_stalls(pauses, rate):
    gauge = Throughput()
    for done, now in enumerate(np.cumsum([30, *pauses])):
        gauge.note_result(now, done)
        if tuning_budget(gauge.seconds, gauge.done, 1000) is not None:
            break
    assert gauge.seconds < 30
    assert gauge.done / gauge.seconds == pytest.approx(rate)


def test_samples_are_feeds_of_the_usual_sizes(job):
    text = Options.of(TextOptions(("text",), "mean"))
    engine, feeds = sample_feeds(Job(job.model, job.data, None, options=text), print, {})
    assert [engine.run(feed)[0].shape[1] for feed in feeds] == [9, 6, 4]
    pq.write_table(pa.table({"text": pa.nulls(3)}), job.data)
    with pytest.raises(DataError, match="no rows"):
        sample_feeds(job, print, {})


def test_feeds_that_take_too_long_are_split(job, events, monkeypatch):
    monkeypatch.setattr("shoal.tables.source.BATCH_ROWS", 100)
    monkeypatch.setattr("shoal.batching.feed_timer.FEED_SECONDS", 1e-12)
    sizes, run = [], Engine.run

    def counting(self, feed, outputs):
        sizes.append(len(feed["input_ids"]))
        return run(self, feed, outputs)

    monkeypatch.setattr(Engine, "run", counting)
    run_and_check(job)
    assert sum(sizes) == 100
    assert sizes[0] > 1
    assert set(sizes[5:]) == {1}
