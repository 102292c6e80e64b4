"""`shoal exec`, in a process of its own."""

import os
import subprocess
import sys

import onnx
import pytest
from session.models import dense, echo

PROGRAM = """
import os, sys
import numpy as np
from onnxruntime import InferenceSession
import neighbour

for _ in range(2):
    InferenceSession("dense.onnx").run(None, {"x": np.ones((1, 4), "f")})
InferenceSession("echo.onnx")
print(__name__, sys.argv[1:], os.environ.get("OPENBLAS_NUM_THREADS"))
sys.exit(3)
"""


@pytest.fixture
def execute(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "shoal", "exec", *arguments]
        env = {name: x for name, x in os.environ.items() if name != "OPENBLAS_NUM_THREADS"}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("start", [["code/program.py"], ["-m", "program"]])
def test_a_program_runs_as_under_python_and_each_model_gets_a_line(execute, tmp_path, start):
    onnx.save(dense(), tmp_path / "dense.onnx")
    (tmp_path / "echo.onnx").write_bytes(echo())
    folder = tmp_path / os.path.dirname(start[-1])
    folder.mkdir(exist_ok=True)
    (folder / "program.py").write_text(PROGRAM)
    (folder / "neighbour.py").touch()
    done = execute(*start, "--help", "-m", "--", "x")
    assert (done.returncode, done.stdout) == (3, "__main__ ['--help', '-m', '--', 'x'] None\n")
    first, second = done.stderr.splitlines()
    assert first == "shoal: dense.onnx: generated kernels, 2 calls"
    assert second.startswith("shoal: echo.onnx: ")


def test_a_programs_error_is_its_own_traceback(execute, tmp_path):
    (tmp_path / "bad.py").write_text("import shoal\nraise shoal.ShoalError('its own')")
    done = execute("bad.py")
    assert done.returncode == 1
    assert done.stderr.startswith('Traceback (most recent call last):\n  File "bad.py", line 2')
    assert done.stderr.endswith("its own\nshoal: this process made no ONNX Runtime session\n")


@pytest.mark.parametrize("start", [["absent.py"], ["-m", "absent"]])
def test_a_missing_program_is_named(execute, start):
    done = execute(*start)
    assert done.returncode == 1 and done.stderr.startswith("error: there is no ")
