import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from shoal.cli import invoke
from shoal.errors import InputError
from shoal.runtime.engine import Engine

RUN = "run model.onnx in.csv -o out.parquet --text text --pool mean"


def in_a_process(line, prelude="", **options):
    script = f"import sys\nfrom shoal.cli import main\n{prelude}\nsys.exit(main())"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-c", script, *line.split()], text=True, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone.csv -o out.csv", "cannot read gone.csv"),
        (". -o out.csv", "different formats"),
        ("model.onnx -o out.csv", "cannot tell the format of model.onnx"),
        ("in.csv -o out.xlsx", "cannot tell the format of out.xlsx"),
        ("in.csv -o gone/out.csv", "cannot write gone/out.csv"),
        ("in.csv -o in.csv/out.csv", "cannot write in.csv/out.csv"),
        ("in.csv -o ./in.csv", "also an input"),
        ("in.csv -o link.csv", "also an input"),
        ("in.csv -o out.csv --text body", "no column 'body'"),
        ("in.csv -o out.csv --keep id,[bold]name", "no column '[bold]name'"),
        ("in.csv -o out.csv --text text --tokenizer gone.json", "gone.json is not a file"),
        ("in.csv -o out.csv --device cuda:9999", "CUDA"),
        ("in.csv -o out.csv", "'gone.onnx' does not exist"),
    ],
)
def test_mistakes_are_found_before_the_model_is_needed(shoal, folder, arguments, message):
    (folder / "link.csv").symlink_to("in.csv")
    before = set(folder.iterdir())
    assert message in shoal(f"run gone.onnx {arguments}", status=1)
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize(
    "line",
    [
        "",
        "swim",
        "run model.onnx in.csv",
        f"{RUN} --text id --text text",
        f"{RUN} --pool median",
        f"{RUN} --max-length 0",
        f"{RUN} --threads 0",
        f"{RUN} --device tpu",
        f"{RUN} --bind text",
        "tune model.onnx --bind x=a,b",
    ],
)
def test_wrong_usage_exits_with_2(shoal, line):
    assert "--help" in shoal(line, status=2)


def test_mistakes_that_only_the_model_shows(shoal, folder):
    (folder / "numbers.csv").write_text("id,age\n1,30\n")
    err = shoal("run model.onnx numbers.csv -o out.csv", status=1)
    assert "--text; its columns are 'id', 'age'" in err
    assert "at least 3" in shoal(f"{RUN} --max-length 2", status=1)
    assert "cannot read the tokenizer" in shoal(f"{RUN} --tokenizer in.csv", status=1)


def test_control_characters_in_a_name_do_not_reach_the_terminal(shoal):
    assert "\x1b" not in shoal(["run", "model.onnx", "\x1b[2J.csv", "-o", "out.csv"], status=1)


def test_version_and_help(capsys):
    assert invoke(["--version"]) == 0
    assert capsys.readouterr().out.startswith("shoal 0.")
    assert invoke(["run", "--help"]) == 0
    assert "--max-length" in capsys.readouterr().out.partition("Text options:")[2]


def test_an_existing_output_survives_a_failure(shoal, folder, monkeypatch):
    def fail(self, feeds, outputs=None):
        next(iter(feeds))
        raise InputError("index 70 is out of range")

    monkeypatch.setattr(Engine, "run_batches", fail)
    (folder / "out.parquet").write_text("yesterday's")
    before = set(folder.iterdir())
    assert "--max-length" in shoal(RUN, status=1)
    assert (folder / "out.parquet").read_text() == "yesterday's"
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing_behind(folder, number):
    before = set(folder.iterdir())
    prelude = f"""
import signal
from shoal.cli.display import Progress
signal.signal(signal.SIGINT, signal.default_int_handler)
Progress.advance = lambda self, done, total: done and signal.raise_signal({int(number)})
"""
    result = in_a_process(f"{RUN} --max-length 9", prelude)
    assert (result.returncode, result.stderr) == (128 + number, "interrupted\n")
    assert set(folder.iterdir()) == before


def test_a_full_disk_is_explained(folder):
    before = set(folder.iterdir())
    (folder / "in.csv").write_text("text\n" + "".join(f"a {n:0200}\n" for n in range(2000)))
    prelude = """
import resource
from shoal.cli.display import Progress
Progress.advance = lambda self, done, total: done and resource.setrlimit(
    resource.RLIMIT_FSIZE, (1000, 1000)
)
"""
    result = in_a_process(f"{RUN} --keep text", prelude)
    assert result.returncode == 1
    assert "error: cannot write out.parquet: File too large" in result.stderr
    assert "Traceback" not in result.stderr
    assert set(folder.iterdir()) == before


def test_a_closed_pipe_stops_results_quietly_but_not_a_job(folder):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        version = in_a_process("--version", stdout=closed)
        job = in_a_process(RUN, stderr=closed)
    assert (version.returncode, version.stderr) == (1, "")
    assert job.returncode == 0
    assert Path("out.parquet").exists()


def test_a_text_job_imports_nothing_slow(folder):
    # Stands in for pandas, which Arrow imports on many calls wherever it is installed.
    (folder / "pandas.py").write_text("raise SystemExit('pandas was imported')")
    slow = ["rich", "pyarrow.compute", "pyarrow.dataset", "huggingface_hub"]
    prelude = f"import atexit; atexit.register(lambda: print(sys.modules.keys() & {slow}))"
    result = in_a_process(f"{RUN} --keep id", prelude)
    assert (result.returncode, result.stdout) == (0, "set()\n"), result.stderr
