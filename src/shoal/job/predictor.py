"""A job's handling of rows, for a framework that brings the batches itself, as Ray Data does."""

import threading
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shoal.batching.answers import Finished
from shoal.errors import DataError
from shoal.job.keywords import (
    Columns,
    File,
    Logged,
    as_names,
    as_path,
    check_counts,
    lists_options,
    task_options,
)
from shoal.job.options import Job
from shoal.job.rejects import describe
from shoal.job.setup import Setup, set_up
from shoal.job.stream import Stream
from shoal.tables.readers.arrow_source import open_frame
from shoal.tables.readers.npy_source import as_column
from shoal.tables.source import Source
from shoal.tasks.feeder import Feeder


class Predictor:
    """Gives an Arrow table of the kept columns and the results, for each batch of rows.

        dataset.map_batches(shoal.Predictor, fn_constructor_args=["model.onnx"], concurrency=4)

    The keywords are those of `shoal.run`. There is one thread unless told, as an actor has one
    CPU. The model is loaded, and its inputs are bound to columns, when the first batch comes.
    """

    @lists_options()
    def __init__(
        self,
        model: Any,
        *,
        keep: Columns = (),
        threads: int = 1,
        cache_dir: File | None = None,
        tolerance: float | None = None,
        device: str = "cpu",
        **options: Any,
    ) -> None:
        check_counts(threads=threads)
        self._job = Job(
            model,
            None,
            None,
            as_names(keep),
            task_options("Predictor", options),
            threads=threads,
            cache_dir=as_path(cache_dir),
            tolerance=tolerance,
            device=device,
        )
        self._loaded: tuple[Setup, Stream] | None = None
        self._turn = threading.Lock()
        self._warned: set[str] = set()

    def __getstate__(self) -> Job:
        """A copy loads the model for itself."""
        return self._job

    def __setstate__(self, job: Job) -> None:
        self._job, self._loaded, self._turn = job, None, threading.Lock()
        self._warned = set()

    def __call__(self, batch: Any) -> pa.Table:
        """`batch` is a dict of NumPy arrays, an Arrow table or a data frame."""
        source = open_frame(_as_table(batch) if isinstance(batch, Mapping) else batch)
        source.path = "the batch"
        with self._turn:  # A stream would mix up the rows of two threads.
            return self._scored(source)

    def _scored(self, source: Source) -> pa.Table:
        if self._loaded is None:
            reporter = Logged()
            setup = set_up(self._job, source, reporter.note)
            self._loaded = setup, Stream(setup, reporter)
        else:
            self._loaded[0].task.check_table(source)
        setup, stream = self._loaded
        # Types are often guessed batch by batch, so the first one's may not hold.
        kept = [source.field(field.name, "typed") for field in setup.kept]
        setup = replace(setup, source=source, kept=kept)
        schema, batches = setup.schema, []
        with closing(stream.run(setup.windows())) as items:
            for item in items:
                if isinstance(item, Finished):
                    if item.rejects:
                        raise DataError(describe(item.rejects[0], source), setup.task.remedy)
                    batches.append(pa.RecordBatch.from_arrays(item.columns, schema=schema))
        self._warn_of_omissions(setup.feeder)
        return pa.Table.from_batches(batches, schema)

    def _warn_of_omissions(self, feeder: Feeder) -> None:
        """Once for each kind, as its counts grow with every batch."""
        for remark in feeder.remarks():
            if remark.is_omission and remark.kind not in self._warned:
                self._warned.add(remark.kind)
                Logged().note(remark.note)


def _as_table(batch: Mapping[str, Any]) -> pa.Table:
    try:
        return pa.table({name: _as_arrow(np.asarray(each)) for name, each in batch.items()})
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise DataError(
            f"cannot read the batch: {error}",
            hint="give each column one type, and all the same number of rows",
        ) from error


def _as_arrow(values: np.ndarray[Any, Any]) -> pa.Array:
    """Tensors of several shapes come as an array of arrays, and Arrow takes only flat ones."""
    if values.dtype.hasobject and any(np.ndim(each) > 1 for each in values[:1]):
        return pa.array([None if each is None else each.tolist() for each in values])
    return as_column(values)
