import numpy as np
import pyarrow as pa
import pytest
from cli.tiny import write_model
from onnx import TensorProto, helper

import shoal
from shoal.runtime.engine import Engine


@pytest.mark.parametrize(("width", "rows"), [(64, 4096), (300, 2048), (1100, 512)])
def test_only_a_small_network_gets_large_feeds(tmp_path, monkeypatch, width, rows):
    sizes, original = set(), Engine.run_batches

    def run_batches(engine, feeds, outputs=None):
        return original(engine, (sizes.add(len(feed["x"])) or feed for feed in feeds), outputs)

    monkeypatch.setattr(Engine, "run_batches", run_batches)
    x, y = ("x", TensorProto.FLOAT, ["n", 64]), ("y", TensorProto.FLOAT, ["n", width])
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    model = write_model(tmp_path / "m.onnx", nodes, [x], [y], w=np.ones((64, width), np.float32))
    monkeypatch.setattr("shoal.batching.windows.WINDOW_BYTES", 1 << 30)
    monkeypatch.setattr("shoal.tables.source.BATCH_ROWS", 1 << 20)
    monkeypatch.setattr("shoal.batching.feed_timer.FEED_SECONDS", 1e9)
    shoal.run(model, pa.table({"x": [[float(row)] * 64 for row in range(4096)]}))
    assert sizes == {rows}
