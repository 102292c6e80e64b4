"""The main job on the real MiniLM, from a copy of shoal installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import shoal
from benchmarks import ort_loop, paragraphs
from benchmarks.common import MINILM
from shoal.model.reading.hub import find_beside, locate

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def minilm():
    try:
        return locate(MINILM)
    except shoal.ShoalError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(error.message)


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, **options)


def test_the_whole_encoder_is_compiled(minilm):
    text = shoal.InferenceSession(minilm).explain()
    assert "ONNX Runtime" not in text
    assert text.count("  step ") < 50


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.long
def test_an_installed_copy_embeds_text_as_ort_does(minilm, tmp_path, origin):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "src", project / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if origin == "wheel":
        run(
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "--no-deps",
            "--no-build-isolation",
            ".",
            cwd=project,
        )
        (package,) = project.glob("*.whl")
    else:
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            run(*git, *step, cwd=project)
        package = f"git+{project.as_uri()}"
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        package,
    )
    shutil.rmtree(project)

    paragraphs.write(tmp_path / "all.csv")
    rows = (tmp_path / "all.csv").read_text().splitlines(keepends=True)[:41]
    (tmp_path / "in.csv").write_text("".join(rows))
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    found = run(sys.executable, "-c", "import shoal; print(shoal.__file__)", **elsewhere)
    assert found.stdout.decode().startswith(str(site))
    options = "in.csv -o out.parquet --text text --pool mean --max-length 128 --keep text"
    run(sys.executable, site / "bin/shoal", "run", MINILM, *options.split(), **elsewhere)

    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    tokenizer = str(find_beside(MINILM, "tokenizer.json"))
    expected = ort_loop.embed(str(minilm), tokenizer, table["text"], by_length=False)
    assert len(expected) == 40
    np.testing.assert_allclose(table["embedding"], expected, atol=1e-5)
