"""Where images come from: folders, globs, and columns of paths or bytes."""

import csv
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tasks.images.pictures import (
    claiming,
    encoded,
    logits,
    picture,
    save,
    write_classifier,
    write_model,
)

import shoal as library
from shoal.base.options import Options
from shoal.cli import invoke
from shoal.job import Job, run_job
from shoal.job.setup import open_data, portable, set_up
from shoal.tasks.outputs.label_options import LabelOptions

BYTES = [encoded(picture(seed)) for seed in range(3)]
PATHS = [f"photos/{seed}.png" for seed in range(3)]


def assert_scored(rows, seeds):
    expected = list(map(logits, seeds))
    np.testing.assert_allclose([row["logits"] for row in rows], expected, atol=1e-4)


def reasons():
    with open("bad.csv", newline="") as file:
        return {row["value"]: row["reason"] for row in csv.DictReader(file)}


def test_a_folder_is_read_in_natural_order_with_its_subfolders(run):
    names = ["photos/10.PNG", "photos/_DSC1.png", 'photos/a, "é"\n.png', "photos/sub/no-extension"]
    for seed, name in enumerate(names, 3):
        save(name, seed)
    for hidden in ("photos/._0.png", "photos/.thumbnails/0.png"):
        save(hidden)
    Path("photos/Thumbs.db").write_bytes(b"\0")
    os.symlink("..", "photos/sub/back")
    rows = run()
    assert [row["path"] for row in rows] == PATHS + names
    assert list(rows[0]) == ["path", "logits"]
    assert_scored(rows, range(7))
    assert "photos has 7 images" in run.told
    assert "left out photos/Thumbs.db, as not an image" in run.told


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_is_escaped(run):
    save(os.fsdecode(b"odd/caf\xe9.png"), 1)
    save("odd/caf\\xe9.png", 2)
    rows = run("odd")
    assert [row["path"] for row in rows] == ["odd/caf\\xe9.png", "odd/caf\\xe9.png~"]
    assert_scored(rows, [2, 1])


@pytest.mark.parametrize(("data", "seeds"), [("photos/[02].*", [0, 2]), ("photos/1.png", [1])])
def test_a_glob_or_one_file(run, data, seeds):
    assert_scored(run(data), seeds)


def test_the_model_decides_a_folder_of_both_images_and_tables(run):
    Path("photos/labels.csv").write_text("x\n7\n")
    assert_scored(run(), range(3))
    write_model("(float[n] x) => (float[n] y) { y = Neg(x) }")
    assert run() == [{"y": -7}]
    os.remove("photos/labels.csv")
    run(status=1)
    assert "needs a model with one input, a batch of images" in run.told


@pytest.mark.parametrize(
    "column",
    [
        pa.array(PATHS),
        pa.array(PATHS).dictionary_encode(),
        pa.array(PATHS, pa.binary()),
        pa.array(BYTES),
        pa.array(BYTES, pa.large_binary()),
        pa.array([{"bytes": content, "path": "gone.png"} for content in BYTES]),
        pa.array([{"bytes": BYTES[0], "path": None}, *({"path": path} for path in PATHS[1:])]),
    ],
    ids=["paths", "dictionary", "binary-paths", "bytes", "large", "struct", "mixed-struct"],
)
def test_a_column_of_images_needs_no_flag(run, column):
    table = pa.table({"id": [7, 8, 9], "name": ["a.jpg", "b.jpg", "c.jpg"], "photo": column})
    pq.write_table(table, "in.parquet")
    rows = run("in.parquet --keep id")
    assert [row["id"] for row in rows] == [7, 8, 9]
    assert_scored(rows, range(3))
    assert "read from the column 'photo'" in run.told


def test_paths_start_at_the_table_or_else_here(run, folder):
    Path("photos/in.csv").write_text("file\n2.png\n")
    save("2.png", 9)
    assert_scored(run("photos/in.csv"), [2])
    assert f"relative to {folder / 'photos'}\n" in run.told
    Path("photos/in.csv").write_text(f"file\nphotos/1.png\n{folder / '2.png'}\n")
    assert_scored(run("photos/in.csv"), [1, 9])
    assert f"relative to {folder}\n" in run.told


def test_two_columns_of_images_need_a_choice(run):
    Path("in.csv").write_text("left,right\nphotos/0.png,photos/1.png\n")
    run("in.csv", status=1)
    assert "--image left" in run.told
    for choice in ("--image right", "--bind x=right", "--keep left"):
        assert_scored(run(f"in.csv {choice}"), [1])


def test_a_column_of_tensors_still_comes_first(run):
    pq.write_table(pa.table({"file": PATHS[:1], "pixels": [[0.0] * 192]}), "in.parquet")
    assert run("in.parquet") == [{"logits": [0] * 6}]


def test_a_bound_column_of_numbers_is_still_numbers(run):
    write_model("(float[n,1,1] x) => (float[n,1,1] y) { y = Neg(x) }")
    Path("in.csv").write_text("file,size\nphotos/0.png,7\n")
    assert run("in.csv --bind x=size") == [{"y": [[-7]]}]


def test_a_table_without_rows(run):
    Path("in.csv").write_text("file\n")
    assert run("in.csv --image file") == run("in.csv") == []


def test_an_accent_may_be_spelled_either_way(run):
    save("photos/\u00e9", 4)
    Path("in.csv").write_text("id,file\n1,photos/e\u0301\n", "utf-8")
    run("in.csv", status=1)
    assert "add --image COLUMN" in run.told
    assert_scored(run("in.csv --image file"), [4])


def test_bad_images_are_rejected_by_name(run):
    bad = {
        "photos/cut.jpg": (encoded(picture(size=(99, 99)), "JPEG")[:2000], "a broken image"),
        "photos/empty.png": (b"", "an empty file"),
        "photos/huge.png": (claiming(60_000, 60_000), "too large"),
        "photos/large.png": (claiming(10_000, 10_000), "too large: 10,000 × 10,000"),
        "photos/script.jpg": (b"%!PS-Adobe-3.0 EPSF-3.0\n", "not an image"),
    }
    for name, (content, _) in bad.items():
        Path(name).write_bytes(content)
    os.mkfifo("photos/pipe.png")
    os.symlink("nowhere", "photos/link.png")
    run(status=1)
    assert "error: photos/cut.jpg: a broken image" in run.told

    rows = run("photos --rejects bad.csv")
    assert_scored(rows[:3], range(3))
    assert [row["logits"] for row in rows[3:]] == [None] * 7
    found = reasons()
    assert all(reason in found[name] for name, (_, reason) in bad.items()), found
    assert "not a file" in found["photos/pipe.png"]
    assert "No such file" in found["photos/link.png"]


def test_a_strip_that_would_be_enlarged_past_the_limit_is_rejected(run):
    Path("photos/strip.png").write_bytes(claiming(1, 2_000_000))
    run("photos --resize 8 --crop 8", status=1)
    assert "photos/strip.png: too large: 1 × 2,000,000 pixels, which once resized" in run.told


def test_a_path_is_only_ever_a_local_file(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        cells = [PATHS[1], url, "/dev/zero", "photos", "a\0.png", None]
        pq.write_table(pa.table({"file": cells}), "in.parquet")
        rows = run("in.parquet --rejects bad.csv")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert_scored(rows[:1], [1])
    found = reasons()
    assert "only local images" in found[url]
    assert "device" in found["/dev/zero"]
    assert (len(found), found[""]) == (5, "no image")


def test_a_long_path_is_named_in_full(run):
    Path("in.csv").write_text(f"file\n{'long/' * 20}missing.png\n")
    run("in.csv", status=1)
    assert "line 2 of in.csv" in run.told
    assert "long/missing.png': cannot be read" in run.told


@pytest.mark.parametrize("batch", ["n", 1, 3])
def test_many_images_keep_their_order_in_any_batch(run, batch):
    write_classifier(batch)
    seeds = list(range(150))
    images = pa.table({"image": [encoded(picture(seed)) for seed in seeds]})
    pq.write_table(images, "in.parquet", row_group_size=50)
    assert_scored(run("in.parquet"), seeds)


@pytest.mark.parametrize("data", ["photos", "in.csv"])
def test_a_job_resumes_unless_an_image_or_its_preprocessing_changed(run, feeds, monkeypatch, data):
    monkeypatch.setattr("shoal.tasks.images.feeder._MOST_RUN_ROWS", 1)
    Path("in.csv").write_text("\n".join(["file", *PATHS]))
    feeds.stopped(2, run, data)
    assert_scored(run(data), range(3))
    assert (feeds.rows, "resuming with 2 rows" in run.told) == (1, True)

    feeds.stopped(2, run, f"{data} --resample box")
    assert_scored(run(data), range(3))
    assert "the preprocessing changed" in run.told

    feeds.stopped(2, run, data)
    save(PATHS[0], 5, size=(21, 13))
    os.utime(PATHS[0], (0, 0))
    assert_scored(run(data), [5, 1, 2])


@pytest.mark.parametrize("data", ["photos", "photos/in.csv"])
def test_a_portable_job_needs_nothing_but_the_model_and_the_cells(folder, monkeypatch, data):
    Path("photos/in.csv").write_text("path\n0.png\n1.png\n2.png\n")
    Path("names.txt").write_text("\n".join("uvwxyz"))
    options = Options.of(LabelOptions(top=2, labels=Path("names.txt")))
    job = Job("model.onnx", data, None, () if data == "photos" else ("path",), options)
    quiet = SimpleNamespace(note=lambda _: None, advance=lambda *_: None)
    expected = run_job(job, quiet).table
    job = portable(job, set_up(job, open_data(job, quiet.note), quiet.note))
    job = replace(job, model=Path("model.onnx").read_bytes(), data=expected.select(["path"]))
    monkeypatch.chdir(folder.parent)
    assert run_job(job, quiet).table == expected


def test_from_python(folder):
    assert_scored(library.run("model.onnx", Path("photos")).to_pylist(), range(3))
    table = pa.table({"a": BYTES, "b": BYTES[::-1]})
    model = Path("model.onnx").read_bytes()
    assert_scored(library.run(model, table, image="b", pixel_range=(-1, 1)).to_pylist(), [2, 1, 0])
    with pytest.raises(library.ShoalError, match="--crop is 0"):
        library.run("model.onnx", "photos", crop=0)


def test_tune_and_bench_take_images(folder, capsys, monkeypatch):
    monkeypatch.setattr("shoal.tuning.turns._TURN_SECONDS", 0.001)
    monkeypatch.setattr("shoal.tuning.turns._REST_SECONDS", 0)
    assert invoke(["tune", "model.onnx", "photos", "--budget", "0"]) == 0
    assert invoke(["bench", "model.onnx", "photos", "--channels", "bgr"]) == 0
    out, err = capsys.readouterr()
    assert "x (3, 3, 8, 8)" in out
    assert "and --channels: BGR" in err


def test_a_warm_job_imports_no_onnx(run):
    run("photos --top 1")
    script = (
        "import sys, shoal; shoal.run('model.onnx', 'photos', top=1); "
        "assert not {'onnx', 'onnxruntime', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
