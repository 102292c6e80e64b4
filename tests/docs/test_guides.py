import os

import pytest
from docs.pages import EXPORTED, GUIDES, ROOT, follow, shows
from huggingface_hub import snapshot_download
from mock_hub import published, serving

import shoal
from benchmarks.common import MINILM
from shoal.model.reading.hub import find_beside, locate

PAGES = [
    ROOT / "README.md",
    ROOT / "docs" / "tutorial.md",
    ROOT / "docs" / "architecture.md",
    *sorted(
        page for page in GUIDES.rglob("*.md") if page.stem not in (*EXPORTED, "transcribe", "serve")
    ),
]
ORIGINAL = "sentence-transformers/all-MiniLM-L6-v2"


def minilm():
    """Not every mirror has the original's ONNX file, so Xenova's export of it stands in."""
    try:
        graph = locate(MINILM)
    except shoal.ShoalError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(error.message)
    own = {
        x: find_beside(MINILM, x)
        for x in ("tokenizer.json", "tokenizer_config.json", "config.json")
    }
    return {
        "Xenova/all-MiniLM-L6-v2": own | {"onnx/model.onnx": graph},
        ORIGINAL: published(snapshot_download(ORIGINAL, allow_patterns="*.json"), graph),
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_shows_what_its_examples_print(page, tmp_path, monkeypatch, capsys):
    repositories = minilm() if "hf://" in page.read_text() else {}
    monkeypatch.chdir(tmp_path)
    with serving(repositories, monkeypatch, tmp_path / ".hub"):
        capsys.readouterr()
        follow(page, capsys)


def test_only_gaps_and_rounding_may_differ():
    shown = "...\nwrote 3 rows in ...\nscore 0.5000\n"
    assert shows(shown, "note: a\nnote: b\nwrote 3 rows in 1 s\nscore 0.5001\n")
    assert not shows(shown, "wrote 4 rows in 1 s\nscore 0.5\n")
    assert not shows(shown, "wrote 3 rows in 1 s\nscore 0.6\n")
    assert not shows(shown, "wrote 3 rows in 1 s\nscore 0.5\nwarning: more\n")
