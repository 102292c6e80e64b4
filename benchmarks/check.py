"""How many shapes shoal resolves, how long `shoal check` takes, and how that grows."""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import BUILD, MINILM, SHOAL, heading, measure
from shoal.model.reading.hub import locate

ROUNDS = 5
NODES = 10_000
# A tiny model goes first, so that fixed costs do not flatter the ratio.
SCALING = """
import resource, sys, time
from shoal.analysis.check import faults
from shoal.model.reading.source import ModelSource

def usage():
    unit = 1 if sys.platform == "darwin" else 1024
    return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6

faults(ModelSource(sys.argv[1]))
before = usage()
assert not faults(ModelSource(sys.argv[2]))
print(*(after - start for start, after in zip(before, usage())))
"""


def write_chain(path: Path, nodes: int) -> None:
    """Layers that split their width into heads and join them again, by shape arithmetic."""
    import onnx.parser

    layer = """
        s{i} = Shape<end = 2>(x{i})   t{i} = Concat<axis = 0>(s{i}, heads)
        p{i} = MatMul(x{i}, w)        h{i} = Reshape(p{i}, t{i})
        u{i} = Transpose<perm = [0, 2, 1, 3]>(h{i})   e{i} = Softmax(u{i})
        v{i} = Transpose<perm = [0, 2, 1, 3]>(e{i})   j{i} = Reshape(v{i}, joined)
        r{i} = Relu(j{i})             x{next} = Add(r{i}, x{i})"""
    layers = nodes // 10
    text = f"""<ir_version: 10, opset_import: ["" : 18]>
        chain (float[batch, length, 8] x0, float[8, 8] w) => (float[batch, length, 8] x{layers})
        <int64[2] heads = {{2, -1}}, int64[3] joined = {{0, 0, -1}}>
        {{ {"".join(layer.format(i=i, next=i + 1) for i in range(layers))} }}"""
    onnx.save(onnx.parser.parse_model(text), path)


def write_pipeline(path: Path) -> None:
    import numpy as np
    from skl2onnx import to_onnx
    from sklearn import ensemble, impute, pipeline, preprocessing

    rows = np.random.default_rng(0).random((100, 8), np.float32)
    forest = ensemble.RandomForestClassifier(10, random_state=0)
    steps = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler(), forest)
    model = to_onnx(steps.fit(rows, np.arange(100) % 3), rows)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    path.write_bytes(model.SerializeToString())


def resolved(path: object) -> tuple[int, int]:
    """How many of the nodes' tensors have every size in terms of the inputs, and of how many."""
    from shoal.analysis import inference
    from shoal.model.reading import proto
    from shoal.model.reading.source import ModelSource

    model = proto.load(ModelSource(path))
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.ClearField("type")
    values = inference.analyse(model).values
    names = [
        name for node in model.graph.node if node.op_type != "Constant" for name in node.output
    ]
    shapes = [values[name].shape for name in names if not values[name].type.startswith("seq(")]
    return sum(shape is not None and None not in shape for shape in shapes), len(shapes)


def scaling(folder: Path) -> None:
    heading("Checking a graph with ten times the nodes, in CPU time, without the fixed costs")
    paths = {nodes: folder / f"{nodes}.onnx" for nodes in (10, NODES, 10 * NODES)}
    for nodes, path in paths.items():
        writer = f"from benchmarks.check import *; write_chain(Path({str(path)!r}), {nodes})"
        measure(sys.executable, "-c", writer)
    tiny, costs = paths.pop(10), []
    for nodes, path in paths.items():
        runs = [measure(sys.executable, "-c", SCALING, tiny, path).stdout.split() for _ in range(3)]
        costs.append([statistics.median(map(float, column)) for column in zip(*runs, strict=True)])
        print(f"  {f'{nodes:,} nodes':32}{costs[-1][0]:6.2f} s{costs[-1][1]:8.0f} MB")
    time, memory = (large / small for small, large in zip(*costs, strict=True))
    print(f"  {'ratio':32}{time:6.1f} ×{memory:8.1f} ×")


def main() -> None:
    heading(f"`shoal check` on MiniLM, whole process, median of {ROUNDS}")
    runs = [measure(*SHOAL, "check", locate(MINILM)) for _ in range(ROUNDS)]
    seconds, peak = statistics.median(run.seconds for run in runs), runs[-1].peak_megabytes
    print(f"  {'MiniLM':32}{seconds:6.2f} s{peak:8.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        scaling(Path(folder))
        heading("Shapes resolved, with the stored ones removed")
        write_pipeline(pipeline := Path(folder, "pipeline.onnx"))
        models = {
            "MiniLM": MINILM,
            "MiniLM, int8": MINILM.replace("model.onnx", "model_quantized.onnx"),
            "DistilBERT": BUILD / "models/distilbert.onnx",
            "ResNet-50": BUILD / "models/resnet.onnx",
            "scikit-learn pipeline": pipeline,
        }
        for name, path in models.items():
            count, total = resolved(path)
            print(f"  {name:32}{count / total:6.0%}   of {total:,}")


if __name__ == "__main__":
    main()
