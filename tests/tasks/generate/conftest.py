import logging

import pyarrow as pa
import pytest
from tasks.generate import models

import shoal


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working directory, which holds a decoder that has no chat template."""
    monkeypatch.chdir(tmp_path)
    models.write_decoder()
    models.write_tokenizer()
    models.write_settings()
    models.write_json("config.json", architectures=["TinyForCausalLM"], n_positions=models.CONTEXT)
    return tmp_path


@pytest.fixture
def run(folder, caplog):
    """Runs the folder's model over prompts or a dict of columns. `caplog` has its notes."""
    caplog.set_level(logging.INFO, "shoal")

    def run(rows, **options):
        caplog.clear()
        table = pa.table(rows if isinstance(rows, dict) else {"text": rows})
        return shoal.run(folder, table, threads=1, **options).to_pydict()

    return run
