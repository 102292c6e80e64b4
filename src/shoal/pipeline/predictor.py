"""A job's handling of rows, for a framework that brings the batches itself, as Ray Data does."""

import threading
from typing import Any

import pyarrow as pa

from shoal.base.options import as_names
from shoal.job.keywords import (
    Columns,
    File,
    as_path,
    check_counts,
    lists_options,
    task_options,
)
from shoal.job.options import Job
from shoal.job.setup import wanted_by
from shoal.pipeline.api import Pipeline
from shoal.pipeline.binding import Binding
from shoal.tables.readers.objects import open_objects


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
        job = Job(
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
        self.__setstate__(job)

    def __getstate__(self) -> Job:
        """A copy loads the model for itself."""
        return self._job

    def __setstate__(self, job: Job) -> None:
        self._job, self._wanted, self._first_batch = job, wanted_by(job), threading.Lock()
        self._binding: Binding | None = None

    def __call__(self, batch: Any) -> pa.Table:
        """`batch` is a dict of NumPy arrays, an Arrow table or a data frame."""
        source = open_objects(batch, self._wanted, "the batch")
        with self._first_batch:
            self._binding = self._binding or Pipeline(self._job).bind(source)
        return self._binding.table(source)
