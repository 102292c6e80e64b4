"""JPEGs through ResNet-50: shoal's whole process against a loop over Pillow and ONNX Runtime.

python -m benchmarks.images [COUNT [ROUNDS]]
"""

import csv
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import BUILD, SHOAL, THREADS, Finished, Gain, heading, measure, require_close

REPOSITORY = "hf://microsoft/resnet-50/model.onnx"
# The peer gets whichever of these is fastest on a few images.
BATCHES, TRIAL = (1, 4, 8, 32), 96
FETCH = (
    "import sys; from shoal.model.reading.hub import find_beside; print(find_beside(*sys.argv[1:]))"
)


def place_model(folder: Path) -> None:
    """The export, with the Hub's settings beside it. A child fetches them, to keep this small."""
    os.symlink(BUILD / "models" / "resnet.onnx", folder / "model.onnx")
    for name in ("config.json", "preprocessor_config.json"):
        fetched = measure(sys.executable, "-c", FETCH, REPOSITORY, name).stdout.strip()
        os.symlink(fetched, folder / name)


def run_shoal(folder: Path, photos: Path) -> Finished:
    arguments = (folder / "model.onnx", photos, "-o", folder / "shoal.csv", "--top", 5)
    return measure(*SHOAL, "run", *arguments, "--threads", THREADS, cache=f"{folder}/cache")


def run_peer(folder: Path, photos: Path, batch: int) -> Finished:
    arguments = (folder, photos, folder / "peer.csv", batch)
    return measure(sys.executable, "-m", "benchmarks.pillow_loop", *arguments)


def check_labels(folder: Path) -> None:
    with open(folder / "shoal.csv") as first, open(folder / "peer.csv") as second:
        ours, theirs = list(csv.reader(first))[1:], list(csv.reader(second))
    error = require_close([row[2::2] for row in ours], [row[2::2] for row in theirs])
    same = sum(a[:2] == b[:2] for a, b in zip(ours, theirs, strict=True))
    print(f"  the same best label for {same:,} of {len(ours):,}; scores within {error:.1e}")
    if same < 0.99 * len(ours):  # Rounding may tip a near tie.
        sys.exit("the labels differ from ONNX Runtime's")


def fastest_batch(folder: Path, photos: Path) -> int:
    trials = {batch: run_peer(folder, photos, batch) for batch in BATCHES}
    for batch, trial in trials.items():
        show(f"Pillow and ORT, batch {batch}", [trial])
    return min(trials, key=lambda batch: trials[batch].seconds)


def show(label: str, runs: list[Finished]) -> list[float]:
    seconds = [run.seconds for run in runs]
    peak = max(run.peak_megabytes for run in runs)
    print(f"  {label:28}{statistics.median(seconds):6.1f} s {peak:6.0f} MB", flush=True)
    return seconds


def main(count: int = 1000, rounds: int = 3) -> None:
    few, photos = (BUILD / "photos" / str(each) for each in (TRIAL, count))
    for each in (few, photos):
        measure(sys.executable, "-m", "benchmarks.photos", each, each.name)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        place_model(folder)
        heading(f"{TRIAL} JPEGs through ResNet-50, to fill shoal's cache and find the peer's batch")
        show("shoal, empty cache", [run_shoal(folder, few)])
        batch = fastest_batch(folder, few)
        heading(f"{count:,} JPEGs through ResNet-50, whole process, untuned, median of {rounds}")
        ours, theirs = [], []
        for _ in range(rounds):
            theirs.append(run_peer(folder, photos, batch))
            ours.append(run_shoal(folder, photos))
        gain = Gain.over(show("shoal", ours), show(f"Pillow and ORT, batch {batch}", theirs))
        print(f"  shoal's gain is {gain}")
        check_labels(folder)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
