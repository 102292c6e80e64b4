"""Single calls within a tolerance, against the peers in float32 and OpenVINO in bf16."""

import re
import tempfile
from functools import partial
from pathlib import Path

import openvino

import shoal
from benchmarks.calls import ROUNDS, Feed, images, on_openvino, tokens
from benchmarks.common import BUILD, MINILM, THREADS, heading, on_ort, require_close
from shoal.model.hub import locate
from shoal.tuning.turns import median_seconds


def compare(name: str, model: Path, tolerance: float, sample: Feed, unseen: Feed) -> None:
    """Tuning sees the sample. Times and the error are those of the other feed."""
    with tempfile.TemporaryDirectory() as cache:
        session = shoal.InferenceSession(
            model, threads=THREADS, tolerance=tolerance, cache_dir=cache
        )
        session.tune([sample], budget=15)
        runs = [partial(session.run, None, unseen), on_ort(model, unseen)]
        runs.append(on_openvino(model, unseen))
        # Where the CPU has no bf16, OpenVINO would run float32 without a word.
        if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            runs.append(on_openvino(model, unseen, "bf16"))
        error = require_close(runs[0]()[0], runs[1]()[0], tolerance)
        ours, *peers = median_seconds(runs, ROUNDS)
    print(f"  {name}, {re.findall('tolerance .*', session.explain())[0]}; error {error:.1e}")
    times = zip(("shoal", "ORT", "OpenVINO", "OpenVINO bf16"), (ours, *peers), strict=False)
    print(f"    {', '.join(f'{engine} {seconds * 1e3:.1f}' for engine, seconds in times)}")
    against_bf16 = "".join(f", {seconds / ours:.2f}× OpenVINO bf16" for seconds in peers[2:])
    print(f"    {min(peers[:2]) / ours:.2f}× the best peer{against_bf16}", flush=True)


def main() -> None:
    heading("Within a tolerance, median milliseconds")
    sentences = [tokens(32, 128, types=True, seed=seed) for seed in (0, 1)]
    for tolerance in (1e-2, 3e-3):
        compare("MiniLM 32 × 128", locate(MINILM), tolerance, *sentences)
    compare("ResNet-50, batch 8", BUILD / "models/resnet.onnx", 2e-2, images(8), images(8, seed=1))


if __name__ == "__main__":
    main()
