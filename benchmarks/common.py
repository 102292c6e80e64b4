"""What the benchmarks share. It imports little, since a child inherits its parent's peak memory."""

import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

BUILD = Path(__file__).parent.parent / "build"
PARAGRAPHS = BUILD / "paragraphs.csv"
MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
THREADS = 2
SHOAL = (sys.executable, "-m", "shoal")


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_megabytes: float
    stdout: str


@dataclass(frozen=True)
class Gain:
    """How many times as fast shoal was in each round. It prints as the median and the range."""

    rounds: list[float]

    @classmethod
    def over(cls, ours: Sequence[float], *peers: Sequence[float]) -> "Gain":
        """From the seconds of each round, against the peer whose median is the best."""
        best = min(peers, key=statistics.median)
        return cls([theirs / own for own, theirs in zip(ours, best, strict=True)])

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def __str__(self) -> str:
        return f"{self.median:.2f}× ({min(self.rounds):.2f} to {max(self.rounds):.2f})"


def milliseconds(*engines: Sequence[float]) -> str:
    """Columns with the median of each one's rounds."""
    return "".join(f"{statistics.median(seconds) * 1e3:11.4g}" for seconds in engines)


def measure(*command: object, cache: str | None = None) -> Finished:
    """Run a process to its end."""
    environment = os.environ | ({"SHOAL_CACHE_DIR": cache} if cache else {})
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        child = subprocess.Popen(map(str, command), env=environment, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if child.returncode:
            sys.exit(stderr.read())
        unit = 1 if sys.platform == "darwin" else 1024
        return Finished(seconds, usage.ru_maxrss * unit / 1e6, stdout.read())


def heading(title: str) -> None:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"model name\s*: (.*)", info)
    width = next((flag for flag in ("avx512f", "avx2", "asimd") if flag in info), "")
    print(f"\n{title} ({name[1] if name else platform.machine()}, {width}, {THREADS} threads)")


def on_ort(model: Path | bytes, feed: dict[str, Any]) -> Callable[[], list[Any]]:
    """One call of ONNX Runtime at its defaults, which are its fastest."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3  # LightGBM's exports draw a warning from every call.
    return partial(onnxruntime.InferenceSession(model, options).run, None, feed)


def relative_error(ours: object, theirs: object) -> float:
    import numpy as np

    a, b = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    return float(np.sqrt(np.square(a - b).sum() / np.square(b).sum()))


def require_close(ours: object, theirs: object, tolerance: float = 1e-4) -> float:
    """The relative error. A fast wrong answer ends the benchmark."""
    error = relative_error(ours, theirs)
    if not error <= tolerance:
        sys.exit(f"the outputs differ from ONNX Runtime's by {error:.1e}")
    return error
