"""Jobs in which a row gives several, as --chunk does."""

import json
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import shoal as library

TEXTS = [None if n == 4 else " ".join(("abcdefgh" * 4)[n % 8 :][: 1 + n]) for n in range(24)]
OPTIONS = {"text": "text", "pool": "mean", "chunk": True, "max_length": 8}
RUN = "run model.onnx in.jsonl --text text --pool mean --chunk --max-length 8 --keep id -o"


@pytest.fixture(autouse=True)
def texts(folder):
    rows = ({"id": n, "text": text} for n, text in enumerate(TEXTS))
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("output", ["out.parquet", "out.jsonl"])
def test_it_resumes_with_the_same_rows(shoal, feeds, short_windows, slow, output):
    summary = shoal(f"{RUN} {output}").splitlines()[-1].partition(" in ")[0]
    unbroken = Path(output).read_bytes()
    for _ in range(2):
        feeds.stopped(17, shoal, f"{RUN} {output}")
    told = shoal(f"{RUN} {output}")
    assert "resuming" in told and summary in told
    assert Path(output).read_bytes() == unbroken


def test_a_worker_a_frame_and_a_pipeline_give_the_same_rows(shoal):
    shoal(f"{RUN} out.parquet --workers 1")
    expected = pq.read_table("out.parquet").to_pydict()
    assert len(expected["id"]) > 2 * len(TEXTS)
    rows = pd.DataFrame({"id": range(len(TEXTS)), "text": TEXTS}, index=range(100, 124))
    frame = library.run("model.onnx", rows, keep="id", **OPTIONS)
    assert frame["id"].tolist() == (frame.index - 100).tolist() == expected["id"]
    found = library.load("model.onnx", keep="id", **OPTIONS)(rows)
    assert (found["id"].tolist(), found["chunk"]) == (expected["id"], expected["chunk"])
    assert found["embedding"][-1] == pytest.approx(expected["embedding"][-1], rel=1e-4)
