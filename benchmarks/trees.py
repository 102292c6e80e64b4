"""Forests, after tuning from an empty cache, against ONNX Runtime."""

import tempfile
from functools import partial

import numpy as np
import onnx

import shoal
from benchmarks import forests
from benchmarks.common import THREADS, Gain, heading, milliseconds, on_ort, require_close
from shoal.tuning.turns import in_turns


def compare(name: str, model: onnx.ModelProto, x: np.ndarray) -> None:
    feed = {"x": x}
    with tempfile.TemporaryDirectory() as cache:
        session = shoal.InferenceSession(model, threads=THREADS, cache_dir=cache)
        session.tune([feed], budget=10)
        runs = [partial(session.run, None, feed), on_ort(model.SerializeToString(), feed)]
        error = require_close(runs[0]()[-1], runs[1]()[-1])
        ours, theirs = in_turns(runs, rounds=5)
    print(f"  {name:34}{milliseconds(ours, theirs)}   {Gain.over(ours, theirs)}{error:10.0e}")


def main() -> None:
    heading("Forests, median milliseconds")
    print(f"  {'':34}{'shoal':>11}{'ORT':>11}   gain, error")
    boosted, with_gaps = forests.boosted(zipmap=False), forests.rows(50_000, seed=1, missing=0.05)
    compare("LightGBM, 50,000 rows", boosted, with_gaps)
    compare("LightGBM, one row", boosted, with_gaps[:1])
    compare("Random forest, 50,000 rows", forests.bagged(), forests.rows(50_000, seed=1))


if __name__ == "__main__":
    main()
