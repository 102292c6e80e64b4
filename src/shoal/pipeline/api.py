"""`shoal.load`, and the pipeline that it gives."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Hashable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from shoal.base.options import Options, as_names
from shoal.errors import InputError
from shoal.job.keywords import (
    Columns,
    File,
    Logged,
    as_path,
    check_counts,
    lists_options,
    task_options,
)
from shoal.job.options import Job, is_path
from shoal.job.setup import loader_of, open_data, set_up, wanted_by
from shoal.model.reading.hub import locate
from shoal.model.reading.source import hashing_once
from shoal.pipeline.binding import Binding
from shoal.pipeline.turns import Turns
from shoal.tables.arrays import is_text
from shoal.tables.readers.objects import NoRows, is_one_row, open_objects
from shoal.tables.source import Source
from shoal.tables.table_options import TableOptions
from shoal.tasks.generate.task import generating_graphs
from shoal.tasks.model_files import beside
from shoal.tasks.text.options import TextOptions
from shoal.tasks.transcribe.task import transcribing_graphs

if TYPE_CHECKING:
    from shoal.pipeline.text_stream import TextStream
    from shoal.runtime.model import Model

# Rows such as dicts of features may come with ever new sets of columns.
_MOST_BINDINGS = 16


@lists_options(TableOptions)
def load(
    model: Any,
    *,
    keep: Columns = (),
    threads: int | None = None,
    cache_dir: File | None = None,
    tolerance: float | None = None,
    device: str = "cpu",
    shards: int | None = None,
    ray: str | None = None,
    **options: Any,
) -> Pipeline:
    """Load a model with its task, to call it on rows: `load(model)(["a text"])["embedding"]`.

    The keywords are those of `shoal.run`, but for `workers` and `rejects`, which belong to a job.
    """
    for name in ("workers", "rejects"):
        if options.pop(name, None) is not None:
            raise InputError(f"a loaded model takes no {name}", hint=f"give {name} to shoal.run")
    if ray is not None and not shards:
        raise InputError("ray is where a loaded model's shards run", hint="give shards too")
    check_counts(threads=threads, shards=shards)
    job = Job(
        model,
        None,
        None,
        as_names(keep),
        task_options("load", options, TableOptions),
        threads=threads,
        cache_dir=as_path(cache_dir),
        tolerance=tolerance,
        device=device,
        ray=ray,
        shards=shards,
        table=TableOptions.from_keywords(options),
    )
    return Pipeline(job).loaded()


class Pipeline:
    """Gives the columns that a job would write, for rows from any number of threads.

    Inputs are bound to columns when rows first come with those names.
    """

    def __init__(self, job: Job, owner: Pipeline | None = None) -> None:
        """With an `owner`, it runs on that one's model."""
        self._job = job = _anchored(job)
        self._owner = owner
        self._wanted = wanted_by(job)
        self._engine: Model | None = None
        self._bindings: dict[Hashable, Binding] = {}
        self._of_texts: Binding | None = None
        self._binding = threading.Lock()
        self._variants: dict[Options, Pipeline] = {}
        # A decoder sees to its own turns, as its caller may pause in the middle of an answer.
        takes_turns = bool(job.shards or job.tolerance) and not self.generates
        self._turn: Turns = owner._turn if owner else Turns(is_needed=takes_turns)

    def __call__(self, rows: Any, **options: Any) -> dict[str, Any]:
        """Numbers and vectors are NumPy arrays with a row for each input, and the rest are lists.

        `rows` is what `shoal.run` takes, except that a string is one text. A row that cannot be
        scored raises a `ShoalError`, in this call alone. The task's `options` serve for this call,
        in place of those that were given to `load`.
        """
        if options:
            return self._with(task_options("Pipeline", options, over=self._job.options))(rows)
        lone = rows[0] if type(rows) is list and len(rows) == 1 else rows
        if type(lone) is str and self._of_texts and (values := self._of_texts.query(lone)):
            return values
        source = self._open([rows] if is_one_row(rows) or self._is_conversation(rows) else rows)
        binding = self._bound(source)
        if type(lone) is str:
            self._of_texts = binding
        return binding.values(source)

    @property
    def generates(self) -> bool:
        return bool(self._graphs)

    @cached_property
    def transcribes(self) -> bool:
        job = self._job
        return bool(transcribing_graphs(job.model, job.options, job.cache_dir))

    @cached_property
    def _graphs(self) -> object:
        job = self._job
        return generating_graphs(job.model, job.options, job.cache_dir)

    def stream(self, prompt: Any, *, row: int = 1, **options: Any) -> TextStream:
        """The answer to a text, a list of messages or a list of token ids, as it comes.

        The `options` are those of the task `generate`, and serve for this call alone. A sample is
        the one that this `row` of a job would get. Mistakes are raised here, before any piece.
        """
        if not self.generates:
            raise InputError("this model does not generate text", hint="call it on rows instead")
        from shoal.pipeline.text_stream import TextStream

        return TextStream(self._bound(NoRows()), prompt, row, options)

    @hashing_once()
    def loaded(self) -> Self:
        """Load now all that can be known without rows."""
        job, wanted = self._job, self._wanted
        if self.transcribes:
            self._bound(NoRows())
        # Without a tokenizer, a model of text can still be given its tokens.
        elif self.generates or (
            wanted.text() and (TextOptions in job.options or beside(job.model, "tokenizer.json"))
        ):
            binding = self.bind(NoRows())
            names = [field.name for field in (*binding.setup.kept, *binding.setup.feeder.reads)]
            self._bindings[self._text_key(names)] = binding
        else:
            self._load(locate(job.model) if is_path(job.model) else job.model)
        return self

    def bind(self, source: Source) -> Binding:
        with self._turn:
            return Binding(set_up(self._job, source, Logged().note, self._load), self._turn)

    def close(self) -> None:
        """Stop any processes that it started."""
        if self._engine:
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Self], tuple[Job]]:
        """A copy loads the model for itself, at its first call."""
        return type(self), (self._job,)

    def _with(self, options: Options) -> Pipeline:
        with self._binding:
            if not (variant := self._variants.pop(options, None)):
                variant = Pipeline(replace(self._job, options=options), self)
            self._variants[options] = variant
            if len(self._variants) > _MOST_BINDINGS:
                del self._variants[next(iter(self._variants))]
            return variant

    def _is_conversation(self, rows: Any) -> bool:
        """A list of messages, unless their keys were named as the prompt's columns."""
        first = rows[0] if self.generates and isinstance(rows, list) and rows else None
        keys = set(first) if isinstance(first, dict) else set()
        return keys >= {"role", "content"} and keys.isdisjoint(self._wanted.names)

    def _open(self, rows: Any) -> Source:
        if isinstance(rows, os.PathLike):
            return open_data(replace(self._job, data=rows), Logged().note)
        return open_objects(rows, self._wanted, "the input")

    def _bound(self, source: Source) -> Binding:
        if source.is_blank and (known := list(self._bindings.values())):
            return known[0]
        key = self._key(source)
        if binding := self._bindings.get(key):
            return binding
        with self._binding:
            if not (binding := self._bindings.get(key)):
                binding = self._bindings[key] = self.bind(source)
                if len(self._bindings) > _MOST_BINDINGS:
                    del self._bindings[next(iter(self._bindings))]
            return binding

    def _key(self, source: Source) -> Hashable:
        """All that a binding depends on. Columns keep their places, in whatever order they come."""
        names = frozenset(source.names)
        if self._wanted.audio:  # Paths start from the working directory, or from their table's.
            kinds = frozenset(source.field(name, "typed") for name in names)
            return kinds, os.getcwd(), source.path
        if self.generates:  # A prompt may be made of messages or of numbers too.
            used = names.intersection(self._wanted.names) or names
            fields = frozenset((name, source.field(name, "typed").type) for name in used)
            if not all(is_text(kind) for _, kind in fields):
                return names, fields
        if self._wanted.text() and not source.always_kept:
            return self._text_key(names)
        nested = [name for name in names if pa.types.is_nested(source.field(name, "typed").type)]
        # The paths of images start from the working directory, or from their table's.
        return names, frozenset(nested), self._wanted.images() and (os.getcwd(), source.path)

    def _text_key(self, names: Collection[str]) -> Hashable:
        """Other columns do not matter once those of the text are named."""
        named = self._wanted.names
        return named if named and all(name in names for name in named) else frozenset(names)

    def _load(self, model: Any) -> Model:
        if self._owner:
            return self._owner._load(model)
        self._engine = self._engine or loader_of(self._job)(model)
        return self._engine


def _anchored(job: Job) -> Job:
    """Files are read at later calls too, by when the working directory may have changed."""
    files = {
        name: p.absolute() if p.exists() else str(p) for name, p in job.options.files().items()
    }
    options: Options = job.options.with_files(files)
    is_local = is_path(job.model) and os.path.exists(job.model)
    return replace(
        job, model=Path(job.model).absolute() if is_local else job.model, options=options
    )
