"""A job with workers writes, and says, what a single process does. The workers are threads."""

import gzip
import io
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq
import pytest
from job import categories
from job.workers.models import check, features, table
from tasks.images import pictures
from tasks.tables.graphs import FLOAT, STRING, from_map

import shoal as library
from shoal.base.cache import MODELS, Cache
from shoal.cluster import files
from shoal.job.workers import worker
from shoal.job.workers.shared_tuning import SharedTuning
from shoal.job.workers.transfer.parts import PartSupply, open_shared
from shoal.runtime.engine import Engine
from shoal.tables.formats import open_source

TEXT = "model.onnx in.csv --keep id --text text --pool mean --max-length 6"
pytestmark = pytest.mark.usefixtures("said")


def read(path):
    return pq.read_table(path).to_pylist() if path.endswith(".parquet") else Path(path).read_bytes()


@pytest.fixture
def same(shoal):
    """Runs a job alone and with workers, and gives what both said."""

    def run(arguments, output="out.parquet", status=0):
        found = []
        for workers in ("", "--workers 3"):
            lines = shoal(f"run {arguments} -o {output} {workers}", status).splitlines()
            told = [line for line in lines if "rows/s" not in line and "redone" not in line]
            files = [read(name) for name in (output, "bad.csv") if os.path.exists(name)]
            found.append(([line for line in told if "finished rows are kept" not in line], files))
            for left in [*Path().glob(".*.checkpoint"), Path(output), Path("bad.csv")]:
                left.unlink(missing_ok=True)
        assert repr(found[1]) == repr(found[0])
        assert not list(Path().glob(".*"))
        return "\n".join(found[0][0])

    return run


@pytest.fixture
def texts(folder):
    rows = (f"={n},{' '.join('abcdefgh'[: n % 8])}\n{chr(10) * (n == 5)}" for n in range(300))
    Path("in.csv").write_text("id,text\n" + "".join(rows))


@pytest.fixture
def elsewhere(monkeypatch):
    """As if the workers were on machines where none of the driver's paths lead anywhere."""
    fetch, done_message = files.fetch, worker.results.done_message
    monkeypatch.setattr(worker, "open_shared", lambda **_: None)
    monkeypatch.setattr(
        files,
        "fetch",
        lambda items, *rest: fetch([i._replace(origin="/none") for i in items], *rest),
    )
    monkeypatch.setattr(
        worker.results, "done_message", lambda *given: done_message(*given[:-1], Path("/none"))
    )


@pytest.mark.parametrize("output", ["out.parquet", "out.csv", "out.jsonl"])
@pytest.mark.parametrize("least_bytes", [0, 1 << 20])
def test_text(same, texts, parts_of, monkeypatch, said, output, least_bytes):
    parts_of(40)
    monkeypatch.setattr("shoal.job.workers.transfer.results.LEAST_BYTES", least_bytes)
    told = same(TEXT, output)
    assert "111 rows cut at 6 tokens" in told
    assert "1 blank line" in told
    assert {"file" in done.head for done in said("done")} == {not least_bytes}


def write_table(name, rows=500):
    data = table(rows)
    match name:
        case "in.parquet":
            pq.write_table(data, name, row_group_size=60)
        case "parts":
            for at in range(0, rows, 200):
                os.makedirs(f"parts/year={at}")
                pq.write_table(data.slice(at, 200), f"parts/year={at}/0.parquet", row_group_size=70)
        case "in.jsonl":
            Path(name).write_text("".join(json.dumps(row) + "\n" for row in data.to_pylist()))
        case "in.csv.gz":
            arrow_csv.write_csv(data, text := io.BytesIO())
            Path(name).write_bytes(gzip.compress(text.getvalue()))
        case "in.npy":
            np.save(name, data.to_pandas().to_records(index=False))


@pytest.mark.parametrize(
    ("name", "workers_read"),
    [
        ("in.parquet", True),
        ("parts", True),
        ("in.npy", True),
        ("in.jsonl", False),
        ("in.csv.gz", False),
    ],
)
def test_each_kind_of_table(shoal, net, parts_of, said, name, workers_read):
    parts_of(100)
    write_table(name)
    shoal(f"run net.onnx {name} -o out.parquet --keep id --bind x=a,b,c,d --workers 2")
    found = pq.read_table("out.parquet")
    check(found.set_column(0, "id", found["id"].cast(pa.int64())), 500)
    assert any(not part["batches"] for part in said("part")) == workers_read


def test_kept_columns_of_odd_types(same, net, parts_of, monkeypatch):
    parts_of(20)
    monkeypatch.setattr("shoal.job.workers.transfer.results.LEAST_BYTES", 0)
    odd = {
        "map": pa.array([[("k", n)] for n in range(50)], pa.map_(pa.string(), pa.int8())),
        "kind": pa.array([str(n % 7) for n in range(50)]).dictionary_encode(),
        "time": pa.array(range(50), pa.timestamp("ms", "Europe/Oslo")),
        "nothing": pa.nulls(50),
    }
    rows = pa.table({"x": features(50).tolist(), **odd})
    pq.write_table(rows, "in.parquet", row_group_size=15)
    same(f"net.onnx in.parquet --keep {','.join(odd)}")


def test_standard_input(shoal, net, monkeypatch):
    pq.write_table(table(100), content := io.BytesIO())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.getvalue())))
    shoal("run net.onnx - -o out.parquet --keep id --workers 2")
    check("out.parquet", 100)


def test_a_data_frame_and_a_model_in_memory(net, parts_of, said):
    parts_of(30)
    frame = table(100).to_pandas().astype({"id": "category"})
    found = library.run(onnx.load(net), frame, keep="id", workers=3, cache_dir="cache")
    assert found["id"].dtype == "category"
    check(pa.Table.from_pandas(found.astype({"id": int})), 100)
    assert len(said("want")) == 1


def test_paths_that_exist_only_on_the_driver(shoal, texts, elsewhere, said, monkeypatch):
    monkeypatch.setattr("shoal.job.workers.transfer.results.LEAST_BYTES", 0)
    monkeypatch.setattr(files, "_PIECE_BYTES", 500)
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 200}
    onnx.save(onnx.load("model.onnx"), "model.onnx", **external)
    pq.write_table(arrow_csv.read_csv("in.csv"), "in.parquet", row_group_size=10)
    line = f"run {TEXT.replace('in.csv', 'in.parquet')} --cache-dir cache -o"
    shoal(f"{line} alone.parquet")
    for _ in range(2):
        shoal(f"{line} out.parquet --workers 3")
        assert read("out.parquet") == read("alone.parquet")
    assert len(said("want")) == 1
    assert all(part["batches"] for part in said("part"))
    assert not any("file" in done.head for done in said("done"))
    Cache("cache").prune(None)
    assert not list(Path("cache", MODELS).iterdir())


def test_a_table_that_is_another_one_on_the_workers_machine_is_not_read(net):
    write_table("in.parquet")
    address = PartSupply(open_source("in.parquet"), [], 0).address("in.parquet")
    assert open_shared(**address, threads=1)
    shutil.copy("in.parquet", "copy")
    os.replace("copy", "in.parquet")
    assert open_shared(**address, threads=1) is None


@pytest.mark.parametrize("rejects", ["", "--rejects bad.csv"])
def test_bad_cells_and_records(same, net, parts_of, rejects):
    parts_of(25)
    lines = [f"{n},0,0,0,0" for n in range(200)]
    lines[70], lines[140], lines[150] = "70,1,ten,1,1", "140,1", "150,nan,0,0,0"
    Path("in.csv").write_text("\n".join(["id,a,b,c,d", *lines]))
    told = same(f"net.onnx in.csv --keep id {rejects}", status=0 if rejects else 1)
    assert ("2 rows rejected" if rejects else "line 142") in told


def test_rows_that_the_model_refuses(same, parts_of):
    parts_of(10)
    categories.write_model("categories.onnx")
    categories.write_rows("people.csv", 40, {8: {"city": "paris"}, 33: {"colour": "teal"}})
    assert "2 rows rejected" in same("categories.onnx people.csv --keep id --rejects bad.csv")


def test_unused_keys_of_json_objects_are_listed_once(same, parts_of):
    parts_of(10)
    model = from_map("DictVectorizer", STRING, FLOAT, FLOAT, string_vocabulary=["age", "city=oslo"])
    onnx.save(model, "map.onnx")
    rows = ({"age": n, "city": "oslo" if n % 13 else f"town {n % 39}"} for n in range(80))
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "3 keys that the model never uses" in same("map.onnx in.jsonl")


def test_nan_is_counted_once(same, net, parts_of, slow):
    parts_of(25)
    np.save("in.npy", np.where(np.arange(100)[:, None] % 10, features(100) * 0, np.nan))
    assert "NaN for 10 rows" in same("net.onnx in.npy", "out.csv")


def test_a_file_that_is_damaged_further_on(shoal, net, parts_of):
    parts_of(10_000)
    pq.write_table(table(70_000), "in.parquet", row_group_size=10_000)
    content = bytearray(Path("in.parquet").read_bytes())
    at = pq.read_metadata("in.parquet").row_group(6).column(1).dictionary_page_offset
    content[at : at + 40] = bytes(40)
    Path("in.parquet").write_bytes(content)
    told = shoal("run net.onnx in.parquet -o out.parquet --keep id --workers 2", status=1)
    assert "as Parquet" in told
    assert "finished rows are kept" in told


def test_no_rows(same, net):
    pq.write_table(table(0), "in.parquet")
    same("net.onnx in.parquet --keep id")
    Path("in.jsonl").touch()
    same("model.onnx in.jsonl --text text")


@pytest.mark.parametrize("are_shared", [True, False])
def test_images(same, parts_of, said, monkeypatch, are_shared):
    parts_of(3)
    pictures.write_classifier()
    pictures.write_json("preprocessor_config.json", pictures.VIT)
    pictures.write_json("config.json", {"id2label": dict(enumerate("uvwxyz"))})
    for seed in range(8):
        pictures.save(f"set/photos/{seed}.png", seed)
    Path("set/photos/4.png").write_text("no image")
    Path("set/in.csv").write_text("file\n" + "".join(f"photos/{n}.png\n" for n in range(10)))
    if not are_shared:
        monkeypatch.setattr(
            "shoal.job.workers.transfer.linked_files.stamp_files", lambda paths: os.urandom(8).hex()
        )
    assert "1 row rejected" in same("model.onnx set/photos --top 2 --rejects bad.csv", "out.csv")
    assert "3 rows rejected" in same("model.onnx set/in.csv --keep file --rejects bad.csv")
    assert any("files" in part.head for part in said("part")) != are_shared


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--workers 100000", "past the limit"), ("--workers 2 --shards 2 --ray local", "either")],
)
def test_refusals(shoal, flags, words):
    assert words in shoal(f"run {TEXT} -o out.csv {flags}", status=1)
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    ("device", "expected"), [("cuda", ["cuda:0", "cuda:0", "cuda:1"]), ("cuda:1", ["cuda:1"] * 3)]
)
def test_workers_take_the_gpus_in_turn(net, said, monkeypatch, device, expected):
    monkeypatch.setattr("shoal.job.workers.launchers.device_count", lambda: 2)
    monkeypatch.setattr("shoal.job.workers.pool.check_device", lambda device: None)
    monkeypatch.setattr("shoal.job.setup.open_model", lambda model, **_: Engine(model))
    monkeypatch.setattr(SharedTuning, "may_work", lambda self: [1] * (len(self._machines) == 3))
    check(library.run(net, table(10), keep="id", workers=3, device=device), 10)
    assert sorted(start["job"]["fields"]["device"] for start in said("start")) == expected
