"""Crashes, stalls, resuming and shared tuning. The workers are threads."""

import shutil
import threading
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from job.conftest import Stop
from job.workers.models import check, table, write_network

from shoal.base import cache
from shoal.cluster.links import LinkLost
from shoal.errors import DataError, UnsupportedError
from shoal.job.output import FileOutput
from shoal.job.workers import launchers, messages
from shoal.job.workers.schedule import Schedule
from shoal.job.workers.shared_tuning import SharedTuning
from shoal.runtime.engine import Engine

RUN = "run net.onnx in.parquet -o out.parquet --keep id"
ROWS = 600
pytestmark = pytest.mark.usefixtures("said")


@pytest.fixture(autouse=True)
def data(net, parts_of):
    parts_of(100)
    pq.write_table(table(ROWS), "in.parquet", row_group_size=100)


@pytest.fixture
def before_feed(monkeypatch):
    """Has a function called with the engine and the rows' numbers, ahead of each small feed."""
    monkeypatch.setattr("shoal.tasks.limits.COMPILED_FEED_TOKENS", 20)
    monkeypatch.setattr("shoal.tasks.tables.task._LIGHT_GROWTH", 1)
    monkeypatch.setattr("shoal.tasks.limits.SHARED_FEED_TOKENS", 20)
    original = Engine.run_batches

    def install(function):
        def run_batches(engine, feeds, outputs=None):
            for feed in feeds:
                function(engine, feed["x"][:, 0].astype(int).tolist())
                yield from original(engine, [feed], outputs)

        monkeypatch.setattr(Engine, "run_batches", run_batches)

    return install


def crash_at(*numbers):
    def crash(engine, rows):
        if set(numbers) & set(rows):
            raise MemoryError

    return crash


@pytest.mark.parametrize("data_name", ["in.parquet", "in.csv"])
def test_rows_that_crash_every_worker_are_rejected(shoal, before_feed, data_name):
    table(ROWS).to_pandas().to_csv("in.csv", index=False)
    before_feed(crash_at(250, 251))
    told = shoal(f"{RUN.replace('in.parquet', data_name)} --workers 2 --rejects bad.csv")
    found = pq.read_table("out.parquet")
    check(found.set_column(0, "id", found["id"].cast("int64")), ROWS, without=[250, 251])
    listed = Path("bad.csv").read_text().splitlines()[1:]
    assert [line.split(",")[0] for line in listed] == ["250", "251"]
    assert (
        "crashed 3 workers that ran nothing else; the last one failed with MemoryError" in listed[0]
    )
    assert "failed with MemoryError" in told


def test_a_row_that_crashes_every_worker_is_named_and_the_rows_before_it_kept(shoal, before_feed):
    before_feed(crash_at(250))
    assert "error: row 250 of in.parquet: it crashed" in shoal(f"{RUN} --workers 2", status=1)
    before_feed(crash_at())
    assert "resuming with 249 rows done" in shoal(RUN)
    check("out.parquet", ROWS)


def test_workers_that_always_crash_end_the_job(shoal, before_feed, monkeypatch):
    monkeypatch.setattr("shoal.job.workers.liveness._FRUITLESS_LOSSES", 6)
    before_feed(crash_at(*range(ROWS + 1)))
    assert "with no row finished" in shoal(f"{RUN} --workers 1 --rejects bad.csv", status=1)
    assert not Path("out.parquet").exists()


def test_the_driver_reads_what_a_worker_turns_out_not_to_be_able_to(shoal, said, monkeypatch):
    def read_span(*_):
        raise DataError("the mount has gone")

    monkeypatch.setattr("shoal.job.workers.worker.read_span", read_span)
    shoal(f"{RUN} --workers 2")
    check("out.parquet", ROWS)
    assert said("failed")


def test_an_error_on_a_worker_ends_the_job_after_the_rows_before_it(shoal, before_feed):
    def fail(engine, rows):
        if 450 in rows:
            raise UnsupportedError("this cannot be done", hint="do something else")

    before_feed(fail)
    assert "error: this cannot be done\n\nhint: do something" in shoal(f"{RUN} --workers 2", 1)
    before_feed(crash_at())
    assert "resuming with" in shoal(RUN)


def test_a_part_that_cannot_be_sent_is_sent_again(shoal, monkeypatch):
    table(ROWS).to_pandas().to_json("in.jsonl", orient="records", lines=True)
    faults, original = [MemoryError], messages.columns_body

    def columns_body(columns):
        if faults:
            raise faults.pop()
        return original(columns)

    monkeypatch.setattr(messages, "columns_body", columns_body)
    told = shoal(f"{RUN.replace('in.parquet', 'in.jsonl')} --workers 1")
    assert "could not be sent its work: MemoryError" in told
    check("out.parquet", ROWS)


def test_a_worker_that_speaks_but_cannot_be_reached_is_replaced(shoal, said, monkeypatch):
    links = [launchers.Process(), deaf := launchers.Process()]
    original = deaf.send

    def send(frames):
        if said("done"):
            raise LinkLost("was out of reach")
        original(frames)

    deaf.send = send
    monkeypatch.setattr(launchers, "Process", lambda *_: links.pop())
    assert "was out of reach" in shoal(f"{RUN} --workers 1")
    check("out.parquet", ROWS)


def test_workers_count_as_alive_even_if_the_job_is_over_before_they_are_ready(shoal):
    pq.write_table(table(0), "in.parquet")
    assert "3 workers alive, 0 lost" in shoal(f"{RUN} --workers 3")


def test_another_version_of_shoal_is_refused(shoal, monkeypatch):
    shutil.copytree(Path(cache.__file__).parents[1], "copy", ignore=shutil.ignore_patterns("*.pyc"))
    versions = [messages.code_version()]
    monkeypatch.setattr(cache, "__file__", "copy/base/cache.py")
    monkeypatch.setattr(messages, "code_digest", cache.code_digest.__wrapped__)
    assert messages.code_version() == versions[0]
    Path("copy/loader.py").write_text("another way to load")
    versions.append(messages.code_version())
    monkeypatch.setattr(messages, "code_version", versions.pop)
    assert "another version of shoal" in shoal(f"{RUN} --workers 1", status=1)


def test_a_stalled_part_is_finished_by_another_worker_from_where_it_stood(
    shoal, before_feed, slow, monkeypatch
):
    stalled, released, run, saved = [], threading.Event(), [], []

    def stall(engine, rows):
        if 250 in rows and not stalled:
            stalled.append(engine)
            released.wait()
        run.extend(rows)

    def is_late(schedule, worker, now):
        return stalled and 201 in saved and worker.parts

    before_feed(stall)
    monkeypatch.setattr(Schedule, "_is_late", is_late)
    monkeypatch.setattr(FileOutput, "save_partial", lambda _, partial: saved.extend(partial.rows))
    try:
        assert " 0 lost" in shoal(f"{RUN} --workers 2")
    finally:
        released.set()
    check("out.parquet", ROWS)
    assert run.count(201) == 1


@pytest.mark.parametrize("output", ["out.parquet", "out.csv"])
def test_a_job_resumes_with_any_number_of_workers_or_none(
    shoal, before_feed, slow, monkeypatch, output
):
    monkeypatch.setattr("shoal.job.workers.transfer.results.LEAST_BYTES", 0)
    line = RUN.replace("out.parquet", output)
    shoal(line)
    unbroken = shutil.move(output, f"unbroken-{output}")
    saves, original = [], FileOutput.save_partial

    def save_partial(self, partial):
        original(self, partial)
        saves.append(partial)
        if len(saves) % 6 == 0:
            raise Stop

    before_feed(lambda engine, rows: None)
    monkeypatch.setattr(FileOutput, "save_partial", save_partial)
    for workers in ("--workers 2", "", "--workers 1"):
        with pytest.raises(Stop):
            shoal(f"{line} {workers}")
    monkeypatch.setattr(FileOutput, "save_partial", original)
    saved = [row for partial in saves for row in partial.rows.tolist()]
    assert len(saved) == len(set(saved))
    assert "resuming with" in shoal(f"{line} --workers 3")
    if output == "out.csv":
        assert Path(output).read_bytes() == Path(unbroken).read_bytes()
    else:
        check(output, ROWS)
    assert not list(Path().glob(".*"))


def test_the_tuning_is_done_once_and_every_worker_adopts_it(shoal, said, monkeypatch, parts_of):
    parts_of(10)
    tuned = []

    def tune(engine, feeds, budget):
        tuned.append(budget)
        engine.info.cache.put("tuning", "0" * 32, b"the best")

    def budget(seconds, done, left):
        return 12.0 if len({messages.span_in(part) for part in said("done")}) > 3 else None

    monkeypatch.setattr(Engine, "tune", tune)
    monkeypatch.setattr(Engine, "is_tuned", lambda engine, feed: False)
    monkeypatch.setattr("shoal.job.workers.driver.tuning_budget", budget)
    # No row may run before the others are ready, nor end the job while one of them is tuning.
    monkeypatch.setattr(
        "shoal.job.workers.shared_tuning.SharedTuning.may_work",
        lambda self: (
            [1, 2, 3] * (len(self._machines) == 3 and len(said("tuned")) == len(said("tune")))
        ),
    )
    assert "tuning for 12 s" in shoal(f"{RUN} --workers 3 --cache-dir cache")
    check("out.parquet", ROWS)
    assert sorted(order["share"] for order in said("tune")) == [[0, 3], [1, 3], [2, 3]]
    assert tuned == [12.0]
    assert [each["entries"] for each in said("adopt")] == [{"0" * 32: "the best"}] * 2


def test_a_worker_that_reloads_never_runs_a_model_that_has_changed(shoal, said, monkeypatch):
    changes = [lambda: write_network(width=8)]

    def updates(choices):
        if changes and said("done"):
            changes.pop()()
            yield 1, {}

    monkeypatch.setattr(SharedTuning, "updates", updates)
    assert "error: the model or its tokenizer changed" in shoal(f"{RUN} --workers 1", status=1)
    write_network()
    assert "resuming with" in shoal(RUN)
    check("out.parquet", ROWS)


@pytest.mark.parametrize("workers", ["", "--workers 2"])
def test_the_engines_notes_and_largest_error_are_told(shoal, before_feed, monkeypatch, workers):
    def watch(engine, rows):
        engine.report.notes += ["2 layers in int16"] * (1 in rows or 599 in rows)
        engine.report.error_seen = max(
            engine.report.error_seen or 0, 3.1e-3 if 333 in rows else 1e-3
        )
        engine.report.rows_redone += (2 in rows) + (598 in rows)

    before_feed(watch)
    monkeypatch.setattr("shoal.job.setup.open_model", lambda model, **_: Engine(model))
    told = shoal(f"{RUN} --tolerance 1e-2 {workers}")
    assert "note: 2 layers in int16" in told
    assert "2 doubtful rows redone exactly" in told
    assert "recomputed exactly was 3.1e-03, within --tolerance 1e-02" in told
