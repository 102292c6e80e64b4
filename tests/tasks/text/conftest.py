import logging

import pyarrow as pa
import pytest
from cli.tiny import write_encoder, write_tokenizer

import shoal


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working directory, which holds an encoder and its tokenizer."""
    monkeypatch.chdir(tmp_path)
    write_encoder("model.onnx")
    write_tokenizer(tmp_path / "tokenizer.json")
    return tmp_path


@pytest.fixture
def run(folder, caplog):
    """Runs the folder's model over texts or a dict of columns. `caplog` has its notes."""
    caplog.set_level(logging.INFO, "shoal")

    def run(rows, **options):
        caplog.clear()
        table = pa.table(rows if isinstance(rows, dict) else {"text": rows})
        return shoal.run(folder, table, threads=1, **options).to_pydict()

    return run
