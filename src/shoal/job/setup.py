"""What a job works out from its data and model before any row is run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from shoal.base.threads import available_threads
from shoal.batching.partial_results import PartialResults
from shoal.batching.windows import Window, read_windows
from shoal.errors import DataError, MissingColumnError
from shoal.job.destinations import Destinations, check_against_findings, check_against_options
from shoal.job.options import Job
from shoal.job.rejects import describe
from shoal.job.sheets import first_fitting
from shoal.loader import open_model
from shoal.tables.formats import format_of, open_source
from shoal.tables.json_text import as_kept
from shoal.tables.names import column_named
from shoal.tables.source import Source, Wanted, is_number
from shoal.tasks import bind_task
from shoal.tasks.feeder import Feeder
from shoal.tasks.generate.task import generating_graphs, template_columns
from shoal.tasks.images.options import ImageOptions
from shoal.tasks.images.task import takes_images
from shoal.tasks.limits import FeedLimits
from shoal.tasks.outputs.layout import Layout
from shoal.tasks.tables.options import ColumnOptions
from shoal.tasks.task import Request, Task
from shoal.tasks.text.options import TextOptions
from shoal.tasks.text.task import takes_text
from shoal.tasks.transcribe.options import AudioOptions
from shoal.tasks.transcribe.task import takes_audio

if TYPE_CHECKING:
    from shoal.runtime.boundary.feeds import Feed
    from shoal.runtime.model import Model

Load = Callable[[Any], "Model"]


@dataclass(frozen=True)
class Setup:
    """What follows from a job's data and model, before any row is run."""

    source: Source
    kept: list[pa.Field]
    engine: Model
    task: Task
    layout: Layout
    feed_limits: FeedLimits

    @property
    def feeder(self) -> Feeder:
        return self.task.feeder

    @property
    def schema(self) -> pa.Schema:
        """The output's."""
        return pa.schema([*self.kept, *self.layout.fields])

    def windows(self, skip: int = 0, saved: Sequence[PartialResults] = ()) -> Iterator[Window]:
        results, limits = self.layout.results, self.feed_limits
        return read_windows(self.source, self.kept, self.feeder, results, limits, skip, saved)


def sample_feeds(
    job: Job, note: Callable[[str], None], destinations: Destinations
) -> tuple[Model, list[Feed]]:
    """The model, and a few feeds like those that a job on this data would run."""
    check_against_options(destinations, job)
    source = open_data(job, note)
    task = _bind(job, source, [], note)
    check_against_findings(destinations, job, task.engine, task)
    # Samples are of use for outputs that a job cannot write, too.
    limits = task.feed_limits(task.outputs(lambda _: None))
    for window in read_windows(source, [], task.feeder, [], limits):
        if window.parts:
            samples = window.samples(task.tolerance_samples) if job.tolerance else window.samples()
            return task.single_pass(samples)
        if window.rejects:
            hint = "check that the model is meant for these columns"
            raise DataError(describe(window.rejects[0], source), hint)
    raise DataError(
        f"{source.path} has no rows to take samples from", hint="give a file with some rows"
    )


def open_data(job: Job, note: Callable[[str], None]) -> Source:
    def opened(sheet: str | None) -> Source:
        options = replace(job.table, sheet=sheet)
        return open_source(job.data, job.threads, wanted_by(job), options)

    source = first_fitting(opened(job.table.sheet), opened, partial(_try_binding, job))
    for detected in source.notes:
        note(detected)
    return source


def wanted_by(job: Job) -> Wanted:
    if takes_audio(job.model, job.options):
        column = job.options[AudioOptions].audio
        return Wanted(names=(column,) if column else (), audio=True)
    asked = job.model, job.options, job.cache_dir
    texts, image = job.options[TextOptions].text, job.options[ImageOptions].image
    texts = texts or template_columns(job.options)
    text = cache(lambda: bool(texts or generating_graphs(*asked)) or takes_text(*asked))
    return Wanted(cache(partial(takes_images, *asked)), text, texts or ((image,) if image else ()))


def _try_binding(job: Job, source: Source) -> None:
    from shoal.tasks.tables.columns import Columns  # A job on text starts sooner without it.

    plain = replace(job, device="cpu", tolerance=None, shards=None, ray=None)
    keep = [name for name in _kept_names(job.keep, source) if name in source.names]
    task = _bind(plain, source, keep, lambda _: None)
    # A cover may have as many columns as a matrix by chance.
    named = (column_named(arg.name, source) in source.names for arg in task.engine.signature.inputs)
    is_named = job.options[ColumnOptions].bind or any(named)
    numeric = (field.name for field in task.feeder.reads if is_number(field.type))
    if not is_named and not all(map(Columns(source, keep).holds_numbers, numeric)):
        raise MissingColumnError(f"{source.path} has words where the model takes numbers")


def set_up(
    job: Job, source: Source, note: Callable[[str], None], load: Load | None = None
) -> Setup:
    """`load` gives the model, for a caller who may have it already."""
    own = source.always_kept
    if own and job.output and job.output.suffix.lower() == ".npy":
        note("a .npy file holds no paths: its rows are in the natural order of the files' names")
        own = []
    keep = _kept_names([*own, *job.keep], source)
    form = format_of(job.output).keeps if job.output else "exact"
    kept = [source.field(name, form) for name in keep]
    kept = list(map(as_kept, kept)) if form == "verbatim" else kept
    task = _bind(job, source, keep, note, load)
    layout = task.layout().beside(keep)
    return Setup(source, kept, task.engine, task, layout, task.feed_limits(layout.results))


def portable(job: Job, setup: Setup) -> Job:
    """The same job, for a process that has neither the data's folder nor the model's neighbours."""
    keep = tuple(field.name for field in setup.kept)
    return replace(job, keep=keep, options=setup.task.portable_options())


def loader_of(job: Job) -> Load:
    return partial(
        open_model,
        threads=job.threads,
        cache_dir=job.cache_dir,
        tolerance=job.tolerance,
        device=job.device,
        shards=job.shards,
        ray=job.ray,
    )


def _bind(
    job: Job,
    source: Source,
    keep: Sequence[str],
    note: Callable[[str], None],
    load: Load | None = None,
) -> Task:
    threads, load = job.threads or available_threads(), load or loader_of(job)
    request = Request(job.model, source, job.options, keep, threads, note, load, job.cache_dir)
    return bind_task(request)


def _kept_names(keep: Sequence[str], source: Source) -> list[str]:
    """Split lists such as "id,name", unless the comma is part of a column's name."""
    names: list[str] = []
    for entry in keep:
        whole = column_named(entry, source) if "," in entry else entry
        if whole in source.names and whole.count(",") == entry.count(","):
            names.append(whole)
        else:
            parts = (part if part in source.names else part.strip() for part in entry.split(","))
            names += [column_named(part, source) for part in parts]
    return list(dict.fromkeys(names))
