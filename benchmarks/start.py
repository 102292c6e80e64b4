"""From starting Python to MiniLM's first result."""

import statistics
import sys
import tempfile

from benchmarks.common import MINILM, THREADS, heading, measure
from shoal.model.hub import locate

ROUNDS = 5
PROGRAM = """
import os, sys
import numpy as np
import {engine} as engine
{session}
ids = np.arange(1000, 1016)[None]
session.run(None, dict(input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0))
os._exit(0)
"""
SHOAL = PROGRAM.format(
    engine="shoal", session=f"session = engine.InferenceSession(sys.argv[1], threads={THREADS})"
)
ORT = PROGRAM.format(
    engine="onnxruntime",
    session=f"options = engine.SessionOptions(); options.intra_op_num_threads = {THREADS}\n"
    "session = engine.InferenceSession(sys.argv[1], options)",
)


def main() -> None:
    heading(f"Process start to MiniLM's first result, median of {ROUNDS}")
    programs = {"shoal, empty cache": SHOAL, "shoal, warm": SHOAL, "ONNX Runtime": ORT}
    times: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            for name, program in programs.items():
                run = measure(sys.executable, "-c", program, locate(MINILM), cache=cache)
                times[name].append(run.seconds)
    for name, seconds in times.items():
        print(f"  {name:32}{statistics.median(seconds):6.2f} s")


if __name__ == "__main__":
    main()
