"""Scores a CSV file with pandas and ONNX Runtime at their best: MODEL DATA OUT."""

import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa

from benchmarks.common import THREADS

# Many enough to hide the cost of a call, few enough for the rows to stay in the cache.
BATCH_ROWS = 10_000


def main(model: str, data: str, output: str) -> None:
    pa.set_cpu_count(THREADS)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options)
    frame = pd.read_csv(data, engine="pyarrow")
    x = np.ascontiguousarray(frame.drop(columns="id").to_numpy(np.float32))
    labels, columns = [], {0: [], 1: []}
    for start in range(0, len(x), BATCH_ROWS):
        label, maps = session.run(None, {"x": x[start : start + BATCH_ROWS]})
        labels.append(label)
        for key, column in columns.items():
            column.append(np.array([each[key] for each in maps], np.float32))
    scores = {f"probabilities.{key}": np.concatenate(parts) for key, parts in columns.items()}
    pd.DataFrame({"id": frame["id"], "label": np.concatenate(labels), **scores}).to_parquet(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
