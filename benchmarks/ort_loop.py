"""The embedding job as a careful user of ONNX Runtime writes it.

    python -m benchmarks.ort_loop MODEL TOKENIZER DATA OUT.npy file|sorted

Prints the seconds from loading the model to the last vector, so imports and writing are free.
"""

import csv
import sys
import time

import numpy as np
import onnxruntime
import tokenizers

from benchmarks.common import THREADS

BATCH, MAX_LENGTH = 32, 128


def token_ids(path: str, texts: list[str]) -> list[list[int]]:
    """Unpadded, although the model's tokenizer.json asks to pad every row to 128."""
    tokenizer = tokenizers.Tokenizer.from_file(path)
    if hasattr(tokenizer, "compile"):
        tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(MAX_LENGTH)
        tokenizer = tokenizer.compile()
    else:
        tokenizer.no_padding()
        tokenizer.enable_truncation(MAX_LENGTH)
    return [encoding.ids for encoding in tokenizer.encode_batch(texts)]


def embed(model: str, tokenizer: str, texts: list[str], by_length: bool) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model, options)
    rows = token_ids(tokenizer, texts)
    order = sorted(range(len(rows)), key=lambda i: -len(rows[i]) if by_length else i)
    vectors = np.empty((len(rows), session.get_outputs()[0].shape[-1]), np.float32)
    for start in range(0, len(rows), BATCH):
        batch = order[start : start + BATCH]
        ids = np.zeros((len(batch), max(len(rows[i]) for i in batch)), np.int64)
        mask = np.zeros_like(ids)
        for place, i in enumerate(batch):
            ids[place, : len(rows[i])], mask[place, : len(rows[i])] = rows[i], 1
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (states,) = session.run(None, feed)
        weights = mask.astype(np.float32)
        vectors[batch] = np.einsum("btw,bt->bw", states, weights) / weights.sum(1, keepdims=True)
    return vectors


def main(model: str, tokenizer: str, data: str, output: str, order: str) -> None:
    with open(data, newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    start = time.perf_counter()
    vectors = embed(model, tokenizer, texts, order == "sorted")
    print(time.perf_counter() - start)
    np.save(output, vectors)


if __name__ == "__main__":
    main(*sys.argv[1:])
