"""Times one model of the zoo, in a process of its own so that its first load is really cold."""

import json
import sys
import time
from functools import partial

import numpy as np

import shoal
from benchmarks.common import THREADS, on_ort, relative_error
from benchmarks.zoo import Feed, model_path, read_feed
from shoal.tuning.turns import in_turns

TOLERANCE = 1e-4
Outputs = list[np.ndarray]


def allowed_error(case: str, feed: Feed, ours: Outputs, theirs: Outputs) -> float:
    """Two models magnify any rounding, so they are held to what ONNX Runtime itself reaches."""
    if case.endswith("_int8"):
        return quantised_allowance(case, feed, ours, theirs)
    if case == "kokoro":
        nudged = feed | {"style": np.nextafter(feed["style"], np.float32(1))}
        return 2 * worst_error(on_ort(model_path(case), nudged)(), theirs)
    return TOLERANCE


def worst_error(ours: Outputs, theirs: Outputs) -> float:
    pairs = zip(ours, theirs, strict=True)
    return max(0.0 if np.array_equal(a, b) else relative_error(a, b) for a, b in pairs)


def quantised_allowance(case: str, feed: Feed, ours: Outputs, theirs: Outputs) -> float:
    """Both engines must lie as near to the model in float32, and no further from each other."""
    truth = on_ort(model_path(case.removesuffix("_int8")), feed)()
    distance = worst_error(theirs, truth)
    if worst_error(ours, truth) > 1.1 * distance:
        sys.exit(f"{case} lies further from float32 than on ONNX Runtime")
    return distance


def compare(session: shoal.InferenceSession, case: str, rounds: int) -> dict[str, object]:
    feed = read_feed(case)
    runs = [partial(session.run, None, feed), on_ort(model_path(case), feed)]
    ours, theirs = (run() for run in runs)
    return {
        "seconds": in_turns(runs, rounds),
        "error": worst_error(ours, theirs),
        "allowed": allowed_error(case, feed, ours, theirs),
        "on_kernels": session._engine.share_on_kernels(feed),
    }


def main(rounds: str, *cases: str) -> None:
    start = time.perf_counter()
    session = shoal.InferenceSession(model_path(cases[0]), threads=THREADS)
    load = time.perf_counter() - start
    print(json.dumps([load, [compare(session, case, int(rounds)) for case in cases]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
