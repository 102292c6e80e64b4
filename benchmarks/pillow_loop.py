"""The labelling job as a careful user of Pillow and ONNX Runtime writes it.

    python -m benchmarks.pillow_loop MODEL_FOLDER PHOTOS OUT.csv BATCH

Threads decode the next batch while the model runs this one.
"""

import csv
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

from benchmarks.common import THREADS

TOP = 5


def load(settings: dict, path: Path) -> np.ndarray:
    size = settings["size"]
    with Image.open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        image = image if image.mode == "RGB" else image.convert("RGB")
        shorter = int(size / settings["crop_pct"])
        width, height = (int(shorter * side / min(image.size)) for side in image.size)
        left, top = (width - size) // 2, (height - size) // 2
        image = image.resize((width, height), settings["resample"])
    pixels = np.asarray(image.crop((left, top, left + size, top + size)))
    planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    planes -= 255 * np.float32(settings["image_mean"])[:, None, None]
    planes /= 255 * np.float32(settings["image_std"])[:, None, None]
    return planes


def main(folder: str, photos: str, output: str, batch: str) -> None:
    settings = json.loads(Path(folder, "preprocessor_config.json").read_text())
    names = json.loads(Path(folder, "config.json").read_text())["id2label"]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), options)
    paths = sorted(Path(photos).glob("*.jpg"))
    batches = [paths[at : at + int(batch)] for at in range(0, len(paths), int(batch))]
    with ThreadPoolExecutor(THREADS) as decoders, open(output, "w", newline="") as file:
        start = partial(decoders.map, partial(load, settings))
        writer, coming = csv.writer(file), start(batches[0])
        for own, following in zip(batches, [*batches[1:], []], strict=True):
            pixels, coming = np.stack(list(coming)), start(following)
            (logits,) = session.run(None, {"pixel_values": pixels})
            scores = np.exp(logits - logits.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
            for path, row in zip(own, scores, strict=True):
                best = np.argsort(-row)[:TOP]
                writer.writerow([path, *(x for i in best for x in (names[str(i)], row[i]))])


if __name__ == "__main__":
    main(*sys.argv[1:])
