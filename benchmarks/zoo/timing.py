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


def allowed_error(case: str, feed: Feed, theirs: list[np.ndarray]) -> float:
    """Two models magnify any rounding, so they are held to what ONNX Runtime itself reaches."""
    if case == "mpnet_int8":  # Two right answers are no further apart than each is from float32.
        return worst_error(theirs, on_ort(model_path("mpnet"), feed)())
    if case == "kokoro":
        nudged = feed | {"style": np.nextafter(feed["style"], np.float32(1))}
        return 2 * worst_error(on_ort(model_path(case), nudged)(), theirs)
    return TOLERANCE


def worst_error(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    pairs = zip(ours, theirs, strict=True)
    return max(0.0 if np.array_equal(a, b) else relative_error(a, b) for a, b in pairs)


def require_as_near_as_ort(case: str, feed: Feed, ours: object, theirs: object) -> None:
    """The standard for a quantised model is its distance from the model in float32."""
    truth = on_ort(model_path(case.removesuffix("_int8")), feed)()
    if worst_error(ours, truth) > 1.1 * worst_error(theirs, truth):
        sys.exit(f"{case} lies further from float32 than on ONNX Runtime")


def compare(session: shoal.InferenceSession, case: str, rounds: int) -> dict[str, object]:
    feed = read_feed(case)
    runs = [partial(session.run, None, feed), on_ort(model_path(case), feed)]
    ours, theirs = (run() for run in runs)
    if case.endswith("_int8"):
        require_as_near_as_ort(case, feed, ours, theirs)
    return {
        "seconds": in_turns(runs, rounds),
        "error": worst_error(ours, theirs),
        "allowed": allowed_error(case, feed, theirs),
        "on_kernels": session._engine.share_on_kernels(feed),
    }


def main(rounds: str, *cases: str) -> None:
    start = time.perf_counter()
    session = shoal.InferenceSession(model_path(cases[0]), threads=THREADS)
    load = time.perf_counter() - start
    print(json.dumps([load, [compare(session, case, int(rounds)) for case in cases]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
