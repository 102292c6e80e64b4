"""JPEGs through ResNet-50: shoal's whole process against a loop over Pillow and ONNX Runtime.

python -m benchmarks.images [COUNT [ROUNDS]]
"""

import csv
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import BUILD, SHOAL, THREADS, Finished, heading, measure, require_close

REPOSITORY = "hf://microsoft/resnet-50/model.onnx"
# A batch of 1 takes the least memory, and a larger one may take the least time.
BATCHES = (1, 8)
FETCH = "import sys; from shoal.model.hub import find_beside; print(find_beside(*sys.argv[1:]))"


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


def main(count: int = 1000, rounds: int = 1) -> None:
    photos = BUILD / "photos" / str(count)
    measure(sys.executable, "-m", "benchmarks.photos", photos, count)
    heading(f"{count:,} JPEGs through ResNet-50, whole process, untuned, median of {rounds}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        place_model(folder)
        runs = {"shoal, empty cache": [run_shoal(folder, photos)], "shoal": []}
        for _ in range(rounds):
            for batch in BATCHES:
                peer = runs.setdefault(f"Pillow and ORT, batch {batch}", [])
                peer.append(run_peer(folder, photos, batch))
            runs["shoal"].append(run_shoal(folder, photos))
        seconds = {key: statistics.median(x.seconds for x in each) for key, each in runs.items()}
        for key, each in runs.items():
            gain = f"   shoal is {seconds[key] / seconds['shoal']:.2f}× as fast" * ("ORT" in key)
            peak = max(run.peak_megabytes for run in each)
            print(f"  {key:28}{seconds[key]:6.1f} s {peak:6.0f} MB{gain}")
        check_labels(folder)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
