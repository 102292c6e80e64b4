"""Single calls within a tolerance, against the peers in float32 and OpenVINO in bf16."""

import re
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import openvino
from onnx import helper, numpy_helper

import shoal
from benchmarks.calls import ROUNDS, Feed, images, on_openvino, tokens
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
        ours, *peers = in_turns(runs, ROUNDS)
    print(f"  {name}, {re.findall('tolerance .*', session.explain())[0]}; error {error:.1e}")
    print(f"    shoal, ORT, OpenVINO, and that in bf16 if it can: {milliseconds(ours, *peers)}")
    against_bf16 = "".join(f", {Gain.over(ours, each)} OpenVINO bf16" for each in peers[2:])
    print(f"    {Gain.over(ours, *peers[:2])} the best peer{against_bf16}", flush=True)


def perceptron(path: Path, widths: tuple[int, ...] = (64, 512, 512, 32)) -> Path:
    """Its first feature has tiny weights."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for i, shape in enumerate(pairwise(widths)):
        matrix = random.standard_normal(shape, np.float32) / shape[0] ** 0.5
        matrix[0] *= 1 if i else 1e-4
        weights.append(numpy_helper.from_array(matrix, f"w{i}"))
        nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"y{i}"]))
        nodes.append(helper.make_node("Relu", [f"y{i}"], [f"x{i + 1}"]))
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", width])
        for name, width in [("x0", widths[0]), (nodes[-2].output[0], widths[-1])]
    )
    graph = helper.make_graph(nodes[:-1], "perceptron", [x], [y], weights)
    opsets = [helper.make_opsetid("", 20)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def features(seed: int, *, rare: bool = False) -> Feed:
    """The first is always 20. In `rare` rows the others are near 0, or huge."""
    x = np.random.default_rng(seed).standard_normal((40_000, 64), np.float32)
    if rare:
        x[1000::4000] *= 1e-3
        x[3000::4000] *= 1e3
    x[:, 0] = 20
    return {"x0": x}


def main() -> None:
    heading("Within a tolerance, median milliseconds")
    sentences = [tokens(32, 128, types=True, seed=seed) for seed in (0, 1)]
    for tolerance in (1e-2, 3e-3):
        compare("MiniLM 32 × 128", locate(MINILM), tolerance, *sentences)
    compare("ResNet-50, batch 8", BUILD / "models/resnet.onnx", 2e-2, images(8), images(8, seed=1))
    with tempfile.TemporaryDirectory() as folder:
        model = perceptron(Path(folder) / "perceptron.onnx")
        compare(
            "Perceptron, 20 of 40,000 rows odd", model, 1e-2, features(0), features(1, rare=True)
        )


if __name__ == "__main__":
    main()
