import csv
import errno
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli.test_failures import in_a_process
from cli.tiny import token_vectors, write_tokenizer

from shoal.job.resume.checkpoint import locked_checkpoint
from shoal.tables.formats import open_source

TEXTS = [" ".join("abcdefgh"[: 1 + number % 7]) for number in range(60)]
RUN = "run model.onnx in.csv -o out.parquet --keep id --text text --pool mean --max-length 32"
CHECKPOINT = Path(".out.parquet.checkpoint")
FIXTURES = Path(__file__).parent / "version_1"


@pytest.fixture(autouse=True)
def texts(folder):
    Path("in.csv").write_text("id,text\n" + "".join(f"={n},{t}\n" for n, t in enumerate(TEXTS)))


def check_finished():
    table = pq.read_table("out.parquet").to_pydict()
    assert table["id"] == [f"={n}" for n in range(len(TEXTS))]
    expected = [token_vectors(text).mean(0) for text in TEXTS]
    np.testing.assert_allclose(table["embedding"], expected, rtol=1e-4, atol=1e-4)
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("output", ["out.parquet", "out.csv", "out.jsonl"])
def test_a_job_stopped_twice_runs_no_row_twice(shoal, feeds, short_windows, slow, output):
    line = RUN.replace("out.parquet", output)
    guarded = [each for each in shoal(line).splitlines() if "formula" in each]
    unbroken = Path(output).read_bytes()
    Path(output).write_text("yesterday's")
    done = feeds.stopped(14, shoal, line) + feeds.stopped(13, shoal, f"{line} --threads 1")
    assert Path(output).read_text() == "yesterday's"
    err = shoal(line)
    assert f"resuming with {done} rows done" in err
    assert done + feeds.rows == len(TEXTS)
    assert Path(output).read_bytes() == unbroken
    assert guarded == [each for each in err.splitlines() if "formula" in each]


def test_saved_rows_serve_windows_that_are_cut_differently(shoal, feeds, slow, monkeypatch):
    done = feeds.stopped(20, shoal, RUN)
    monkeypatch.setattr("shoal.batching.windows.WINDOW_BYTES", 100)
    done += feeds.stopped(20, shoal, RUN)
    shoal(RUN)
    assert done + feeds.rows == len(TEXTS)
    check_finished()


def scale_weights():
    weights = np.fromfile("weights.bin", np.float32)
    (2 * weights).tofile("weights.bin")


def edit_data():
    before = os.stat("in.csv")
    Path("in.csv").write_text(Path("in.csv").read_text().replace("=1,a", "=1,b"))
    os.utime("in.csv", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (scale_weights, "the model"),
        (edit_data, "the data"),
        (lambda: write_tokenizer(Path("tokenizer.json"), special=False), "the tokenizer"),
        ("--max-length 5", "--max-length"),
        ("--pool cls", "--pool"),
        ("--normalize", "--normalize"),
        ("--keep text", "--keep"),
    ],
)
def test_nothing_stale_is_reused(shoal, feeds, short_windows, change, cause):
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 200}
    onnx.save(onnx.load("model.onnx"), "model.onnx", **external)
    feeds.stopped(30, shoal, RUN)
    if callable(change):
        change()
    assert f"as {cause} changed" in shoal(RUN if callable(change) else f"{RUN} {change}")
    assert feeds.rows == len(TEXTS)


def test_data_that_changes_under_the_job_is_an_error(shoal, monkeypatch):
    monkeypatch.setattr(
        "shoal.cli.display.Progress.advance", lambda _, done, total: done == 60 and edit_data()
    )
    assert "changed while" in shoal(RUN, status=1)
    assert not list(Path().glob("*out*"))


def test_damage_anywhere_costs_only_the_rows_after_it(shoal, feeds, short_windows):
    feeds.stopped(45, shoal, RUN)
    whole, reruns = CHECKPOINT.read_bytes(), []
    for at in [0, 19, 30, *range(60, len(whole), len(whole) // 9)]:
        flipped = whole[:at] + bytes([whole[at] ^ 64]) + whole[at + 1 :]
        for content in (whole[: at + 1], flipped):
            CHECKPOINT.write_bytes(content)
            feeds.rows = 0
            assert "damaged" in shoal(RUN) or content is not flipped
            check_finished()
        reruns.append(feeds.rows)
    assert reruns == sorted(reruns, reverse=True)
    assert (reruns[0], reruns[-1]) == (60, 30)


def test_a_job_goes_on_past_a_torn_record(shoal, feeds, short_windows):
    feeds.stopped(25, shoal, RUN)
    os.truncate(CHECKPOINT, CHECKPOINT.stat().st_size - 5)
    feeds.stopped(25, shoal, RUN)
    assert "resuming with 30 rows done" in shoal(RUN)
    check_finished()


def test_a_newer_checkpoint_is_left_alone(shoal):
    CHECKPOINT.write_bytes(b"shoal checkpoint 2\nanything")
    assert "newer shoal" in shoal(RUN, status=1)
    assert CHECKPOINT.read_bytes() == b"shoal checkpoint 2\nanything"


@pytest.mark.parametrize("output", ["out.parquet", "out.csv"])
def test_version_1_still_resumes(shoal, feeds, monkeypatch, output):
    """The files in version_1 are never to be made again: users hold checkpoints like them."""
    # A file's fingerprint has its times, which a checkout does not keep.
    monkeypatch.setattr(type(open_source("in.csv")), "fingerprint", lambda _: "fixed")
    for name in ("model.onnx", "tokenizer.json"):
        shutil.copy(FIXTURES / name, name)
    line = RUN.replace("out.parquet", output)
    shutil.copy(FIXTURES / f"{output}.checkpoint", f".{output}.checkpoint")
    assert "resuming with 13 rows done" in shoal(line)
    assert feeds.rows == 47
    if output == "out.csv":
        with open(output, newline="") as file:
            _, *rows = csv.reader(file)
        ids, vectors = zip(*((key[1:], json.loads(cell)) for key, cell in rows), strict=True)
        pq.write_table(pa.table({"id": ids, "embedding": vectors}), "out.parquet")
    check_finished()


def test_a_second_job_on_one_output_is_refused(shoal, folder):
    Path("link.parquet").symlink_to("out.parquet")
    with locked_checkpoint(folder / "out.parquet"):
        assert "another job is writing out.parquet" in shoal(RUN, status=1)
        assert "another job" in shoal(RUN.replace("out.", "link."), status=1)
        assert CHECKPOINT.exists()
    shoal(RUN)
    check_finished()


def test_a_mistyped_command_keeps_the_checkpoint(shoal, feeds, short_windows):
    feeds.stopped(25, shoal, RUN)
    shoal(f"{RUN} --keep name", status=1)
    assert "resuming" in shoal(RUN)


def test_a_file_system_without_locks_gets_no_checkpoint(shoal, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert "will not resume" in shoal(RUN)
    check_finished()


@pytest.mark.parametrize(
    ("event", "status", "message"),
    [
        ("signal.raise_signal(signal.SIGKILL)", -signal.SIGKILL, ""),
        ("signal.raise_signal(signal.SIGINT)", 130, "kept in"),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))", 1, "cannot write out.parquet"),
    ],
)
def test_a_real_process_resumes(shoal, event, status, message):
    prelude = f"""
import resource, signal, shoal.job.stream, shoal.batching.windows
from shoal.cli.display import Progress
signal.signal(signal.SIGINT, signal.default_int_handler)
shoal.batching.windows.WINDOW_BYTES = 160
shoal.job.stream.SAVE_SECONDS = 1e9
Progress.advance = lambda self, done, total: done > 35 and {event}
"""
    result = in_a_process(RUN, prelude)
    assert result.returncode == status
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert "resuming with 30 rows done" in shoal(RUN)
    check_finished()
