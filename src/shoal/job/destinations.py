"""Keeps a command from writing over any file that it reads."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.base.cache import Cache
from shoal.errors import DataError
from shoal.job.options import Job, is_path
from shoal.model.reading.declared import declared
from shoal.model.reading.hub import find_beside, locate
from shoal.model.reading.source import ModelSource
from shoal.tables.writers.sink import (
    Readable,
    also_an_input,
    check_replaceable,
    hidden_beside,
    is_remote,
    is_standard_output,
    local_place,
    prepare_destination,
    spelled,
)
from shoal.tasks import model_files
from shoal.tasks.task import Task

if TYPE_CHECKING:
    from shoal.runtime.model import Model

_STANDARD_INPUT = 0
_STANDARD_OUTPUT = Path("/dev/stdout")

# The files that a command writes, by the flag that names each.
Destinations = Mapping[str, Path | None]


def destinations_of(job: Job) -> Destinations:
    """Refuses a list of rejects that would take the place of the job's other files."""
    if job.output and job.rejects:
        own = (local_place(job.output), hidden_beside(job.output, "checkpoint"))
        if local_place(job.rejects) in own:
            raise DataError(
                f"{spelled(job.rejects)} is named for both the output and the rejects",
                hint="choose another name with --rejects",
            )
    named = {"-o": job.output, "--rejects": job.rejects}
    if all(path and is_standard_output(path) for path in named.values()):
        raise DataError("the output and the rejects both go to standard output", "name a file")
    # The shell may have pointed standard output at an input.
    piped = _STANDARD_OUTPUT if _STANDARD_OUTPUT.is_file() else None
    return {flag: piped if x and is_standard_output(x) else x for flag, x in named.items()}


def check_against_options(destinations: Destinations, job: Job) -> None:
    """What can be checked before anything is read."""
    named = (job.model, job.data, *job.options.files().values())
    inputs: list[Readable] = [each for each in named if is_path(each)]
    if is_path(job.data) and os.fspath(job.data) == "-":
        inputs.append(_STANDARD_INPUT)
    for flag, path in destinations.items():
        if path:
            check_replaceable(path, inputs, flag)
            prepare_destination(path, flag)


def check_against_findings(
    destinations: Destinations, job: Job, engine: Model, task: Task | None
) -> None:
    """The files that the model and the data lead to. They are listed only if need be."""
    for flag, path in destinations.items():
        if path:
            check_replaceable(path, _model_files(job, engine), flag)
        if path and task:
            if is_remote(path) and path in task.request.source.files:
                raise also_an_input(path, flag)
            check_replaceable(path, _data_files(task, path), flag)


def _model_files(job: Job, engine: Model) -> Iterator[Path]:
    from shoal.runtime.decoding.decoder import Decoder  # Slow to import, and seldom needed here.

    if not is_path(job.model):
        return
    graphs = list(engine.files.digests) if isinstance(engine, Decoder) else []
    yield (model := graphs[0] if graphs else locate(job.model))
    for place in (model, job.model) if os.path.isdir(job.model) else (model,):
        yield from filter(None, (find_beside(place, name) for name in model_files.NAMES))
    yield from graphs
    if not graphs and len(engine.info.digests) > 1:
        source = ModelSource(model)
        yield from map(source.neighbour, declared(source, Cache(job.cache_dir)).external_files)


def _data_files(task: Task, destination: Path) -> Iterator[Readable]:
    source, linked = task.request.source, task.linked_files
    yield from task.further_files
    yield from source.files
    if linked and linked.could_include(destination):
        for [cells] in source.batches(task.feeder.reads[-1:]):
            yield from linked.paths(cells)
