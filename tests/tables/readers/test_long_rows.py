"""Rows that a file holds once, however long, never fill memory."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from job.workers.models import table, write_network
from pyarrow import feather

import shoal
from shoal.job.resume.checkpoint import to_arrow
from shoal.job.workers.transfer.parts import PartSupply
from shoal.tables.formats import open_source
from shoal.tables.sizes import spelled_bytes
from shoal.tables.writers.parquet_file import ParquetSink

SHORT, ROWS, LONG = 16, 2000, 200_000
CODES = pa.array([0] * SHORT + [1] * (ROWS - SHORT), pa.int32())
TEXTS = pa.DictionaryArray.from_arrays(CODES, ["a", "b" * LONG])
# The first row is an empty list.
LISTS = pa.ListArray.from_arrays([0, 0, *range(2, ROWS + 1)], TEXTS)
VIEWS = pa.array(["a", "b" * LONG], pa.string_view()).buffers()
VIEWS[1] = pa.py_buffer(np.frombuffer(VIEWS[1], "V16", 2)[CODES.to_numpy()])


def check_first_batches(data, form="exact", most=48 << 20):
    """They are small when spelled out, and the reader holds little else."""
    source, before = open_source(data), pa.total_allocated_bytes()
    for _, batch in zip(range(3), source.batches([source.field("k", form)]), strict=False):
        assert len(batch[0]) < 50
        assert pa.total_allocated_bytes() - before < most


@pytest.mark.parametrize(
    "column",
    [
        TEXTS,
        TEXTS.cast(pa.dictionary(pa.int32(), pa.binary())),
        LISTS,
        pa.StructArray.from_arrays([CODES, TEXTS], ["code", "text"]),
    ],
    ids=lambda column: str(column.type)[:25],
)
def test_parquet_that_turns_long_comes_in_short_batches(tmp_path, column):
    pq.write_table(pa.table({"k": column}), tmp_path / "t.parquet", store_schema=False)
    check_first_batches(tmp_path / "t.parquet")


def test_long_vectors_of_one_value_come_in_short_batches(tmp_path):
    vectors = pa.FixedSizeListArray.from_arrays(np.zeros(150 * 25_000), 25_000)
    pq.write_table(pa.table({"k": vectors}), tmp_path / "t.parquet")
    check_first_batches(tmp_path / "t.parquet", most=30 << 20)


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY"])
def test_long_rows_may_hide_among_many_short_ones(tmp_path, encoding):
    texts = pa.array(["b" * LONG] * 400 + ["a"] * 100_000)
    options = {"use_dictionary": False, "column_encoding": encoding, "write_batch_size": 8}
    pq.write_table(pa.table({"k": texts}), tmp_path / "t.parquet", **options)
    check_first_batches(tmp_path / "t.parquet", most=64 << 20)


@pytest.mark.parametrize(
    ("column", "form"),
    [
        (TEXTS, "text"),
        (TEXTS, "verbatim"),
        (LISTS, "verbatim"),
        (pa.RunEndEncodedArray.from_arrays([SHORT, ROWS], TEXTS.dictionary), "exact"),
        (pa.Array.from_buffers(pa.string_view(), ROWS, VIEWS), "exact"),
        (pa.ListViewArray.from_arrays(CODES, [1] * ROWS, TEXTS.dictionary), "exact"),
    ],
    ids=lambda value: str(getattr(value, "type", value))[:15],
)
def test_arrow_that_turns_long_comes_in_short_batches(tmp_path, column, form):
    feather.write_feather(pa.table({"k": column}), tmp_path / "t.arrow")
    check_first_batches(tmp_path / "t.arrow", form)


@pytest.mark.parametrize("kind", ["dictionary", "views"])
def test_a_batch_carries_no_values_of_other_rows(kind):
    texts = pa.array([None, *(f"{n:0100}" for n in range(19_999))])
    lists = pa.ListArray.from_arrays(range(20_001), texts.cast(pa.string_view()))
    column = texts.dictionary_encode() if kind == "dictionary" else lists
    source = open_source(pa.table({"k": column}))
    batches = [
        pa.record_batch(each, ["k"]) for each in source.batches([source.field("k", "exact")])
    ]
    assert pa.Table.from_batches(batches)["k"].to_pylist() == column.to_pylist()
    assert sum(len(to_arrow(batch)) for batch in batches) < 2 * texts.nbytes


def test_a_worker_gets_no_row_group_that_would_fill_its_memory(tmp_path):
    pq.write_table(pa.table({"k": TEXTS, "n": CODES}), tmp_path / "0.parquet", store_schema=False)
    source = open_source(tmp_path)
    for name in ("k", "n"):
        parts = PartSupply(source, [source.field(name, "exact")], 0, [name])
        parts.readers.add(0)
        span = parts.cut(ROWS, ROWS, 0)
        assert sum(map(spelled_bytes, parts.cells(span))) < 16 << 20
        assert (span.size == ROWS) == (name == "n")


def test_more_threads_hold_no_more_kept_cells(tmp_path, monkeypatch):
    rows = table(ROWS).append_column("k", TEXTS)[:600]
    pq.write_table(rows, tmp_path / "t.parquet", store_schema=False)
    before, held = pa.total_allocated_bytes(), []
    monkeypatch.setattr(ParquetSink, "write", lambda *_: held.append(pa.total_allocated_bytes()))
    model = write_network(tmp_path / "net.onnx")
    output = tmp_path / "out.parquet"
    assert shoal.run(model, tmp_path / "t.parquet", output, keep=["id", "k"], threads=16) == 600
    assert max(held) - before < 80 << 20
