"""The embedding job: shoal's whole process against loops over ONNX Runtime."""

import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import paragraphs
from benchmarks.common import (
    MINILM,
    PARAGRAPHS,
    SHOAL,
    THREADS,
    Finished,
    Gain,
    heading,
    measure,
    require_close,
)
from shoal.model.reading.hub import find_beside, locate

ROUNDS = 3
ORDERS = {"file": "in file order", "sorted": "sorted by length"}


def run_shoal(data: Path, folder: Path, cache: str | None) -> Finished:
    options = f"--text text --pool mean --max-length 128 --keep id --threads {THREADS}".split()
    output = folder / f"{data.stem}.parquet"
    return measure(*SHOAL, "run", MINILM, data, "-o", output, *options, cache=cache)


def run_ort(order: str, folder: Path) -> Finished:
    files = (locate(MINILM), find_beside(MINILM, "tokenizer.json"), PARAGRAPHS)
    run = measure(sys.executable, "-m", "benchmarks.ort_loop", *files, folder / "ort.npy", order)
    return replace(run, seconds=float(run.stdout))


def compare(folder: Path, cache: str | None, rounds: int) -> float:
    """Print the times of runs in turns, and return shoal's peak memory."""
    runs: dict[str, list[Finished]] = {name: [] for name in ("shoal", *ORDERS)}
    for _ in range(rounds):
        runs["shoal"].append(run_shoal(PARAGRAPHS, folder, cache))
        for order in ORDERS:
            runs[order].append(run_ort(order, folder))
    seconds = {name: [run.seconds for run in each] for name, each in runs.items()}
    peaks = {name: max(run.peak_megabytes for run in each) for name, each in runs.items()}
    for name, own in seconds.items():
        label = f"ONNX Runtime, {ORDERS[name]}" if name in ORDERS else "shoal, whole process"
        gain = f"   shoal's gain is {Gain.over(seconds['shoal'], own)}" if name in ORDERS else ""
        print(f"  {label:32}{statistics.median(own):6.1f} s {peaks[name]:6.0f} MB{gain}")
    return peaks["shoal"]


def check_vectors(folder: Path) -> None:
    import numpy as np
    import pyarrow.parquet as pq

    ours = pq.read_table(folder / f"{PARAGRAPHS.stem}.parquet")["embedding"].to_pylist()
    error = require_close(ours, np.load(folder / "ort.npy"))
    print(f"  {len(ours):,} vectors, within {error:.1e} of ONNX Runtime's")


def main() -> None:
    heading(f"Embedding job, untuned, median of {ROUNDS} runs after the first")
    with tempfile.TemporaryDirectory() as name:
        folder, cache = Path(name), f"{name}/cache"
        first = run_shoal(PARAGRAPHS, folder, cache)
        print(f"  {'shoal, empty cache':32}{first.seconds:6.1f} s {first.peak_megabytes:6.0f} MB")
        peak = compare(folder, cache, ROUNDS)
        paragraphs.write(folder / "many.csv", copies=10)
        many = run_shoal(folder / "many.csv", folder, cache)
        print(
            f"  {'shoal, ten times the rows':32}{many.seconds:6.1f} s {many.peak_megabytes:6.0f} MB"
            f"   memory {many.peak_megabytes / peak - 1:+.0%}"
        )
        check_vectors(folder)


if __name__ == "__main__":
    main()
