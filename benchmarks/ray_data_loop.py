"""The peer on a cluster: Ray Data around ONNX Runtime, from Parquet to Parquet, in order."""

import functools
from pathlib import Path

import numpy as np
import pyarrow as pa

BATCH_ROWS = 65536


@functools.cache
def _session(model: str):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def score(batch: pa.Table, model: str) -> pa.Table:
    x = np.stack([column.to_numpy() for column in batch.drop_columns("id").columns], axis=1)
    # In slices that stay in the cache, which is quicker than one call.
    y = [_session(model).run(None, {"x": x[at : at + 2048]})[0] for at in range(0, len(x), 2048)]
    return pa.table({"id": batch["id"], "y": np.concatenate(y)[:, 0]})


class Scorer:
    def __call__(self, batch: pa.Table, model: str) -> pa.Table:
        return score(batch, model)


def run(model: Path, data: Path, output: Path, *, on_actors: bool) -> None:
    """Actors are Ray's advice for models. Tasks reuse warm processes from the run before."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    # Actors that claimed any of the two CPUs would leave no whole one for reading, and stall.
    pool = {"compute": ray.data.ActorPoolStrategy(size=2), "num_cpus": 0} if on_actors else {}
    scored = ray.data.read_parquet(str(data)).map_batches(
        Scorer if on_actors else score,
        fn_kwargs={"model": str(model)},
        batch_size=BATCH_ROWS,
        batch_format="pyarrow",
        **pool,
    )
    scored.write_parquet(str(output))
