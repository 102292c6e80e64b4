"""Single calls, after tuning from an empty cache, against ONNX Runtime and OpenVINO."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import openvino

import shoal
from benchmarks.common import (
    BUILD,
    MINILM,
    THREADS,
    Gain,
    heading,
    milliseconds,
    on_ort,
    require_close,
)
from shoal.model.reading.hub import locate
from shoal.tuning.turns import in_turns

ROUNDS = 11
Feed = dict[str, np.ndarray]


def tokens(batch: int, length: int, *, types: bool = False, seed: int = 0) -> Feed:
    ids = np.random.default_rng(seed).integers(1000, 20000, (batch, length))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return feed | {"token_type_ids": np.zeros_like(ids)} if types else feed


def images(batch: int, seed: int = 0) -> Feed:
    shape = (batch, 3, 224, 224)
    return {"pixel_values": np.random.default_rng(seed).standard_normal(shape, np.float32)}


def on_openvino(model: Path, feed: Feed, precision: str = "f32") -> Callable[[], object]:
    """Compiled for exactly this shape, which spares it work that the other two must do."""
    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in feed.items()})
    settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": THREADS}
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return partial(request.infer, feed, share_inputs=True, share_outputs=True)


def compare(name: str, model: Path, feed: Feed) -> None:
    with tempfile.TemporaryDirectory() as cache:
        session = shoal.InferenceSession(model, threads=THREADS, cache_dir=cache)
        session.tune([feed], budget=15)
        runs = [partial(session.run, None, feed), on_ort(model, feed), on_openvino(model, feed)]
        error = require_close(runs[0]()[0], runs[1]()[0])
        ours, *peers = in_turns(runs, ROUNDS)
    print(f"  {name:22}{milliseconds(ours, *peers)}   {Gain.over(ours, *peers)}{error:10.0e}")


def table(title: str) -> None:
    heading(f"{title}, median milliseconds")
    print(f"  {'':22}{'shoal':>11}{'ORT':>11}{'OpenVINO':>11}   gain on the better, error")


def main() -> None:
    table("Single calls")
    compare("MiniLM 1 × 16", locate(MINILM), tokens(1, 16, types=True))
    compare("MiniLM 32 × 128", locate(MINILM), tokens(32, 128, types=True))
    compare("DistilBERT 8 × 64", BUILD / "models/distilbert.onnx", tokens(8, 64))
    compare("ViT-base, batch 1", BUILD / "models/vit.onnx", images(1))


if __name__ == "__main__":
    main()
