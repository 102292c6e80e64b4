"""Quantised and float16 models against ONNX Runtime, with each one's error from the float model."""

import logging
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

import shoal
from benchmarks.calls import ROUNDS, Feed, images, tokens
from benchmarks.common import BUILD, MINILM, THREADS, Gain, heading, milliseconds, on_ort
from shoal.model.reading.hub import locate
from shoal.tuning.turns import in_turns

RESNET = BUILD / "models/resnet.onnx"
# How much further from the float model's outputs than ONNX Runtime's ours may lie.
LEEWAY = 1.1


class Samples(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        shape = (4, 1, 3, 224, 224)
        self._pixels = iter(np.random.default_rng(1).standard_normal(shape, np.float32))

    def get_next(self) -> Feed | None:
        return next(({"pixel_values": pixels} for pixels in self._pixels), None)


def quantised_resnet(name: str, **options: object) -> Path:
    path = RESNET.with_stem(f"resnet-{name}")
    if not path.exists():
        quantization.quantize_static(RESNET, path, Samples(), per_channel=True, **options)
    return path


def in_four_bits(model: Path, level: int) -> bytes:
    quantiser = MatMulNBitsQuantizer(
        str(model), block_size=32, is_symmetric=True, accuracy_level=level
    )
    quantiser.process()
    return bytes(quantiser.model.model.SerializeToString())


def in_halves(model: Path) -> bytes:
    return bytes(convert_float_to_float16(onnx.load(model), keep_io_types=True).SerializeToString())


def without_saturation(model: Path | bytes, feed: Feed) -> Callable[[], list[Any]]:
    """ONNX Runtime with exact products of bytes. By default they saturate on x86 without VNNI."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry("session.x64quantprecision", "1")
    return partial(onnxruntime.InferenceSession(model, options).run, None, feed)


def compare(
    name: str,
    model: Path | bytes,
    original: Path,
    feed: Feed,
    *,
    tuned: bool = False,
    exact: bool = False,
) -> None:
    """The peer is ONNX Runtime at its defaults, and in a second line with `exact` products."""
    truth = on_ort(original, feed)()[0].astype(np.float64)
    peers = {name: on_ort(model, feed)}
    if exact:
        peers["  ONNX Runtime without saturation"] = without_saturation(model, feed)
    with tempfile.TemporaryDirectory() as cache:
        session = shoal.InferenceSession(model, threads=THREADS, cache_dir=cache)
        if tuned:
            session.tune([feed], budget=15)
        runs = [partial(session.run, None, feed), *peers.values()]
        error, *errors = (
            np.sqrt(np.square(run()[0] - truth).sum() / np.square(truth).sum()) for run in runs
        )
        ours, *times = in_turns(runs, ROUNDS if tuned else ROUNDS // 2)
    for title, theirs, their_error in zip(peers, times, errors, strict=True):
        speed = f"{milliseconds(ours, theirs)}   {Gain.over(ours, theirs)}"
        print(f"  {title:38}{speed}{error:13.2e}{their_error:13.2e}", flush=True)
    if not error <= LEEWAY * errors[-1]:
        sys.exit("the outputs lie further from the float model's than ONNX Runtime's do")


def main() -> None:
    logging.disable(logging.WARNING)
    heading("Quantised models, median milliseconds")
    errors = "".join(f"{name:>13}" for name in ("shoal error", "ORT error"))
    print(f"  {'':38}{'shoal':>11}{'ORT':>11}{'':23}{errors}")
    original = locate(MINILM)
    dynamic = locate(MINILM.replace("model.onnx", "model_quantized.onnx"))
    feed = tokens(32, 128, types=True)
    compare("MiniLM dynamic int8, 32 × 128, tuned", dynamic, original, feed, tuned=True)
    for name, minilm in [
        ("dynamic int8", dynamic),
        ("4 bits", in_four_bits(original, 1)),
        ("4 bits, level 4", in_four_bits(original, 4)),
        ("float16", in_halves(original)),
    ]:
        for batch, length in [(1, 16), (4, 128)]:
            feed = tokens(batch, length, types=True)
            compare(f"MiniLM {name}, {batch} × {length}", minilm, original, feed)
    unsigned = {"activation_type": quantization.QuantType.QUInt8}
    for name, model in [
        ("int8", quantised_resnet("int8")),
        ("uint8", quantised_resnet("uint8", **unsigned)),
        ("uint8, 7-bit weights", quantised_resnet("reduced", reduce_range=True, **unsigned)),
    ]:
        compare(f"ResNet-50 QDQ {name}", model, RESNET, images(1), exact=name == "uint8")


if __name__ == "__main__":
    main()
