"""A job's handling of rows, for a framework that brings the batches itself, as Ray Data does."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shoal.data.formats import open_source
from shoal.data.readers.npy_source import as_column
from shoal.errors import DataError
from shoal.job import api
from shoal.job.options import ImageOptions, Job, Pool
from shoal.job.rejects import describe
from shoal.job.setup import Setup, remedy, set_up
from shoal.job.stream import Finished, Stream, openings, output_schema


class Predictor:
    """Gives an Arrow table of the kept columns and the results, for each batch of rows.

        dataset.map_batches(shoal.Predictor, fn_constructor_args=["model.onnx"], concurrency=4)

    The keywords are those of `shoal.run`. There is one thread unless told, as an actor has one
    CPU. The model is loaded, and its inputs are bound to columns, when the first batch comes.
    """

    def __init__(
        self,
        model: Any,
        *,
        keep: api.Columns = (),
        bind: Mapping[str, api.Columns] | None = None,
        text: str | None = None,
        pool: Pool | None = None,
        normalize: bool = False,
        max_length: int | None = None,
        tokenizer: api.File | None = None,
        image: str | None = None,
        top: int | None = None,
        labels: api.File | None = None,
        threads: int = 1,
        cache_dir: api.File | None = None,
        tolerance: float | None = None,
        device: str = "cpu",
    ) -> None:
        self._job = Job(
            model,
            None,
            None,
            keep=api._names(keep),
            text=api._text_options(text, pool, normalize, max_length, api._path(tokenizer)),
            threads=threads,
            cache_dir=api._path(cache_dir),
            bind=tuple(api._binding(name, columns) for name, columns in (bind or {}).items()),
            tolerance=tolerance,
            device=device,
            images=None if image is None else ImageOptions(image),
            top=top or (1 if labels else None),
            labels=api._path(labels),
        )
        self._loaded: tuple[Setup, Stream] | None = None

    def __call__(self, batch: Any) -> pa.Table:
        """`batch` is a dict of NumPy arrays, an Arrow table or a data frame."""
        if isinstance(batch, Mapping):
            batch = pa.table({name: _as_arrow(np.asarray(each)) for name, each in batch.items()})
        source, reporter = open_source(batch), api._Logged()
        source.path = "the batch"
        if self._loaded is None:
            setup = set_up(self._job, source, reporter.note)
            self._loaded = setup, Stream(setup, reporter)
        setup, stream = self._loaded
        schema, batches = output_schema(setup), []
        for item in stream.run(openings(replace(setup, source=source), 0, [])):
            if isinstance(item, Finished):
                if item.rejects:
                    raise DataError(describe(item.rejects[0], source), remedy(setup.feeder))
                batches.append(pa.RecordBatch.from_arrays(item.columns, schema=schema))
        return pa.Table.from_batches(batches, schema)


def _as_arrow(values: np.ndarray[Any, Any]) -> pa.Array:
    """Tensors of several shapes come as an array of arrays, and Arrow takes only flat ones."""
    if values.dtype.hasobject and any(np.ndim(each) > 1 for each in values[:1]):
        return pa.array([None if each is None else each.tolist() for each in values])
    return as_column(values)
