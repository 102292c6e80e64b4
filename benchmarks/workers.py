"""Jobs with workers: how they scale, beside Ray Data on a cluster, and what the driver costs.

`python -m benchmarks.workers [scaling] [cluster] [driver]` runs some of it. The first takes about
six minutes on two cores, and the others two in all.
"""

import logging
import os
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks import paragraphs
from benchmarks.common import MINILM, SHOAL, Gain, heading, measure, require_close

ROWS, FEATURES, FILES = 2_000_000, 16, 8
ROUNDS = 3
TEXT = {"text": "text", "pool": "mean", "max_length": 128}


def scaling(folder: Path, copies: int = 3) -> None:
    heading(f"Embedding job on {copies} times the paragraphs, whole command, 1-thread workers")
    rows, cache = paragraphs.write(data := folder / "many.csv", copies), folder / "cache"
    options = ("--text", "text", "--pool", "mean", "--max-length", 128, "--threads", 1)
    # Untuned, only the slower job would be long enough to pause for tuning.
    measure(*SHOAL, "tune", MINILM, data, *options, "--budget", 15, cache=str(cache))
    tuned = set(cache.glob("tuning/*"))

    def seconds(workers: int) -> float:
        rest = ("-o", folder / f"{workers}.parquet", "--keep", "id", "--workers", workers)
        return measure(*SHOAL, "run", MINILM, data, *options, *rest, cache=str(cache)).seconds

    two, one = zip(*[(seconds(2), seconds(1)) for _ in range(ROUNDS)], strict=True)
    print(f"  two workers {statistics.median(two):6.1f} s")
    print(
        f"  one worker  {statistics.median(one):6.1f} s   the gain of two is {Gain.over(two, one)}"
    )
    if set(cache.glob("tuning/*")) != tuned:
        print("  a job paused for more tuning, so these do not compare")
    vectors = [_column(folder / f"{workers}.parquet", "embedding") for workers in (1, 2)]
    print(f"  {rows:,} vectors, within {require_close(*vectors):.1e} of each other")


def write_network_and_rows(folder: Path) -> tuple[Path, Path]:
    import numpy as np
    import onnx
    import pyarrow as pa
    import pyarrow.parquet as pq

    dice, model, data = np.random.default_rng(0), folder / "mlp.onnx", folder / "rows"
    network = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 17]> mlp (float[n,{FEATURES}] x) => (float[n,1] y) {{'
        "a = Gemm(x, w0, b0)  b = Relu(a)  c = Gemm(b, w1, b1)  d = Relu(c)  y = Gemm(d, w2, b2) }"
    )
    for layer, shape in enumerate([(FEATURES, 64), (64, 64), (64, 1)]):
        for name, size in ((f"w{layer}", shape), (f"b{layer}", shape[1])):
            values = dice.standard_normal(size, np.float32) / 4
            network.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(network, model)
    data.mkdir()
    for number, ids in enumerate(np.split(np.arange(ROWS), FILES)):
        columns = {f"f{at}": dice.standard_normal(len(ids), np.float32) for at in range(FEATURES)}
        pq.write_table(pa.table({"id": ids, **columns}), data / f"{number}.parquet")
    return model, data


def cluster(folder: Path, model: Path, data: Path, address: str) -> None:
    import numpy as np

    import shoal
    from benchmarks import ray_data_loop

    heading(
        f"{ROWS:,} Parquet rows, a small MLP, a running cluster of two nodes, median of {ROUNDS}"
    )
    ours, theirs = folder / "ours.parquet", folder / "theirs"
    peer = partial(ray_data_loop.run, model, data, theirs)
    runs = {
        "shoal": partial(shoal.run, model, data, ours, keep="id", ray=address),
        "Ray Data, actors": partial(peer, on_actors=True),
        "Ray Data, tasks": partial(peer, on_actors=False),
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + ROUNDS):
        for name, run in runs.items():
            shutil.rmtree(theirs, ignore_errors=True)
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
            if not np.array_equal(_column(ours if name == "shoal" else theirs, "id"), range(ROWS)):
                sys.exit(f"{name} did not keep the rows in order")
    for name, (first, *seconds) in times.items():
        gain = (
            ""
            if name == "shoal"
            else f"   shoal's gain is {Gain.over(times['shoal'][1:], seconds)}"
        )
        print(f"  {name:18}{statistics.median(seconds):6.2f} s (first {first:5.2f} s){gain}")
    error = require_close(_column(ours, "y"), _column(theirs, "y"))
    print(f"  all in order, and within {error:.1e} of ONNX Runtime's")


def driver(folder: Path, model: Path, data: Path, address: str) -> None:
    import pyarrow.csv as arrow_csv
    import pyarrow.parquet as pq

    heading("The driver's CPU time from the first part to the last, on the cluster")
    paragraphs.write(folder / "few.csv")
    arrow_csv.write_csv(pq.read_table(data), folder / "rows.csv")
    jobs = {
        "embeddings from CSV": (MINILM, folder / "few.csv", TEXT),
        "MLP from Parquet": (model, data, {}),
        "MLP from CSV": (model, folder / "rows.csv", {}),
    }
    for name, (*given, options) in jobs.items():
        parts, own, theirs = _costs(*given, folder / "out.parquet", ray=address, **options)
        print(
            f"  {name:22}{parts:4} parts, {1e3 * own / parts:5.1f} ms each against the workers' "
            f"{1e3 * theirs / parts:5.0f}: one CPU could feed about {theirs / own:.1f} workers"
        )


def _costs(*arguments: object, **options: object) -> tuple[int, float, float]:
    """A job's parts, and the CPU seconds of its driver and its workers once those are ready."""
    import psutil  # Ray brings it.

    import shoal
    from shoal.job.workers.liveness import Liveness
    from shoal.job.workers.transfer.parts import PartSupply

    before: dict[int, float] = {}
    used: list[dict[int, float]] = []
    admit, forget = Liveness.admit, PartSupply.forget

    def seconds(pid: int) -> float:
        return sum(psutil.Process(pid).cpu_times()[:2])

    def admitted(roster: Liveness, worker: int) -> None:
        admit(roster, worker)
        for pid in (os.getpid(), int(roster.name(worker).split()[1])):
            before.setdefault(pid, seconds(pid))

    def written(*given) -> None:
        forget(*given)
        used.append({pid: seconds(pid) - start for pid, start in before.items()})

    with (
        mock.patch.object(Liveness, "admit", admitted),
        mock.patch.object(PartSupply, "forget", written),
    ):
        shoal.run(*arguments, keep="id", **options)
    return len(used), used[-1].pop(os.getpid()), sum(used[-1].values())


def _column(path: Path, name: str):
    import numpy as np
    import pyarrow.parquet as pq

    files = sorted(path.iterdir()) if path.is_dir() else [path]
    columns = [pq.read_table(file, columns=[name])[name] for file in files]
    return np.concatenate([np.stack(c.to_numpy()) if c.type.num_fields else c for c in columns])


def main() -> None:
    wanted = sys.argv[1:] or ["scaling", "cluster", "driver"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "scaling" in wanted:
            scaling(folder)
        if on_ray := [part for part in (cluster, driver) if part.__name__ in wanted]:
            # Ray Data's newer reader loses the rows' order, whatever it is told.
            os.environ["RAY_DATA_USE_DATASOURCE_V2"] = "0"
            from shoal.cluster.ray_connection import connected
            from tests.ray_cluster import loopback_cluster

            files = write_network_and_rows(folder)
            logging.disable(logging.WARNING)
            with loopback_cluster(object_store_memory=1 << 30) as nodes, connected(nodes.address):
                for part in on_ray:
                    part(folder, *files, nodes.address)


if __name__ == "__main__":
    main()
