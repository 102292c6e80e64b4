"""The table job, CSV to Parquet: shoal's whole process against pandas with ONNX Runtime."""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import BUILD, SHOAL, THREADS, Finished, Gain, heading, measure, require_close

ROUNDS = 3
ROWS = 1_000_000
COPIES = 10
WIDE_ROWS, WIDE_COLUMNS = 200, 20_000
MODEL = BUILD / "models" / "lightgbm-zipmap.onnx"
DATA = BUILD / "table.csv"

# No option turns checkpoints off, so this times them inside an otherwise ordinary job.
_TIMING_CHECKPOINTS = """
import os, pathlib, sys, time
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As main does, before NumPy loads.
import shoal.job.run
from shoal.cli import main
from shoal.job.output import FileOutput

spent = 0.0

def time_calls(owner, name):
    function = getattr(owner, name)
    def timed(*args, **keywords):
        global spent
        start = time.perf_counter()
        result = function(*args, **keywords)
        spent += time.perf_counter() - start
        return result
    setattr(owner, name, timed)

time_calls(FileOutput, "resume")
time_calls(FileOutput, "_save")
time_calls(shoal.job.run, "identify")
time_calls(pathlib.Path, "unlink")
status = main()
print(spent)
sys.exit(status)
"""

_TIMING_LOADTXT = """
import sys, time, numpy
start = time.perf_counter()
numpy.loadtxt(sys.argv[1], delimiter=",", skiprows=1)
print(time.perf_counter() - start)
"""


def prepare() -> None:
    """Train the model, and write an id and 28 features a row, 5% of them empty."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    from benchmarks import forests

    forests.boosted(zipmap=True)
    x = forests.rows(ROWS, seed=1, missing=0.05)
    features = {f"f{i}": pa.array(x[:, i], from_pandas=True) for i in range(forests.FEATURES)}
    partial = DATA.with_suffix(".partial")
    pyarrow.csv.write_csv(pa.table({"id": np.arange(ROWS), **features}), partial)
    partial.replace(DATA)


def prepare_wide(folder: str) -> None:
    """Write a model that sums a row, with a table: a wide pair, and a tiny one for start-up."""
    import numpy as np
    import onnx

    for name, shape in (("wide", (WIDE_ROWS, WIDE_COLUMNS)), ("tiny", (1, 2))):
        header = ",".join(f"f{i}" for i in range(shape[1]))
        values = np.random.default_rng(0).normal(size=shape)
        np.savetxt(f"{folder}/{name}.csv", values, "%.6f", ",", header=header, comments="")
        text = f"""<ir_version: 8, opset_import: ["": 12]>
            sum (float[n, {shape[1]}] x) => (float[n] y) {{
                y = ReduceSum <axes = [1], keepdims = 0> (x)
            }}"""
        onnx.save(onnx.parser.parse_model(text), f"{folder}/{name}.onnx")


def repeat_rows(path: Path) -> None:
    with path.open("wb") as many:
        for copy in range(COPIES):
            with DATA.open("rb") as few:
                header = few.readline()
                many.write(b"" if copy else header)
                many.writelines(iter(lambda: few.read(1 << 20), b""))


def run_shoal(data: Path, folder: Path, command: tuple[str, ...] = SHOAL) -> Finished:
    options = ("-o", folder / f"{data.stem}.parquet", "--keep", "id", "--threads", THREADS)
    return measure(*command, "run", MODEL, data, *options, cache=str(folder / "cache"))


def run_pandas(folder: Path) -> Finished:
    return measure(sys.executable, "-m", "benchmarks.pandas_loop", MODEL, DATA, folder / "ort.pq")


def show(label: str, seconds: float, peak: float, remark: str = "") -> None:
    print(f"  {label:32}{seconds:6.2f} s {peak:6.0f} MB   {remark}".rstrip(), flush=True)


def check_scores(folder: Path) -> None:
    import pyarrow.parquet as pq

    ours, theirs = pq.read_table(folder / "table.parquet"), pq.read_table(folder / "ort.pq")
    error = max(require_close(ours[name], theirs[name]) for name in theirs.column_names[2:])
    # ONNX Runtime sums in float32, so a label may differ where the classes all but tie.
    differs = ours["label"].to_numpy() != theirs["label"].to_numpy()
    if (abs(theirs["probabilities.1"].to_numpy()[differs] - 0.5) > 1e-5).any():
        sys.exit("the labels differ from ONNX Runtime's")
    if ours["id"].cast("int64") != theirs["id"]:
        sys.exit("the rows are out of order")
    if pq.read_metadata(folder / "many.parquet").num_rows != COPIES * ROWS:
        sys.exit("the long job lost rows")
    print(f"  {len(ours):,} rows, within {error:.1e} of ONNX Runtime's")


def compare_wide(folder: Path) -> None:
    import numpy as np
    import pyarrow.parquet as pq

    def run(name: str) -> Finished:
        model, data, output = (folder / f"{name}.{kind}" for kind in ("onnx", "csv", "parquet"))
        options = ("-o", output, "--threads", THREADS)
        return measure(*SHOAL, "run", model, data, *options, cache=str(folder / "cache"))

    def load() -> float:
        return float(measure(sys.executable, "-c", _TIMING_LOADTXT, folder / "wide.csv").stdout)

    heading(f"Wide table, {WIDE_ROWS} rows of {WIDE_COLUMNS:,} columns, median of {ROUNDS} runs")
    turns = [(run("wide"), run("tiny"), load()) for _ in range(ROUNDS + 1)][1:]
    wide, tiny, loads = zip(*turns, strict=True)
    ours, start = (statistics.median(each.seconds for each in runs) for runs in (wide, tiny))
    theirs = statistics.median(loads)
    remark = f"less start-up, {(ours - start) / theirs:.1f}× numpy.loadtxt's {theirs:.2f} s"
    show("shoal, whole process", ours, max(each.peak_megabytes for each in wide), remark)
    show("shoal, start-up", start, max(each.peak_megabytes for each in tiny))
    sums = np.loadtxt(folder / "wide.csv", delimiter=",", skiprows=1).sum(axis=1)
    require_close(pq.read_table(folder / "wide.parquet")["y"], sums)


def main() -> None:
    if not (DATA.exists() and MODEL.exists()):
        measure(sys.executable, "-c", "from benchmarks.table import prepare; prepare()")
    heading(f"Table job, {ROWS:,} rows, untuned, median of {ROUNDS} runs after the first")
    with tempfile.TemporaryDirectory(dir=BUILD) as name:
        folder = Path(name)
        first = run_shoal(DATA, folder)
        show("shoal, empty cache", first.seconds, first.peak_megabytes)
        turns = [(run_shoal(DATA, folder), run_pandas(folder)) for _ in range(ROUNDS)]
        (ours, our_peak), (theirs, their_peak) = (
            ([run.seconds for run in runs], max(run.peak_megabytes for run in runs))
            for runs in zip(*turns, strict=True)
        )
        show("shoal, whole process", statistics.median(ours), our_peak)
        gain = f"shoal's gain is {Gain.over(ours, theirs)}"
        show("pandas with ONNX Runtime", statistics.median(theirs), their_peak, gain)
        timed = run_shoal(DATA, folder, (sys.executable, "-c", _TIMING_CHECKPOINTS))
        spent = float(timed.stdout)
        print(f"  {'checkpoints':32}{spent:6.2f} s, {spent / timed.seconds:.1%} of the job")
        repeat_rows(folder / "many.csv")
        many = run_shoal(folder / "many.csv", folder)
        show("shoal, ten times the rows", many.seconds, many.peak_megabytes)
        preparing = "import sys, benchmarks.table as table; table.prepare_wide(sys.argv[1])"
        measure(sys.executable, "-c", preparing, folder)
        check_scores(folder)
        compare_wide(folder)


if __name__ == "__main__":
    main()
