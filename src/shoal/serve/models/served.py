"""A model that is being served, with a binding for each set of columns that requests bring."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from shoal.base.notes import Omission
from shoal.base.options import NO_OPTIONS, Options
from shoal.job.options import Job
from shoal.job.setup import set_up
from shoal.pipeline.api import Pipeline
from shoal.pipeline.binding import Binding
from shoal.runtime.boundary.feeds import Feed
from shoal.serve.exchange import Refused
from shoal.serve.models.column_traits import column_traits
from shoal.serve.models.lanes import RequestLanes
from shoal.serve.models.records import Record
from shoal.serve.settings import Limits
from shoal.tables.readers.objects import NoRows
from shoal.tables.source import Source
from shoal.tasks.tables.feeder import ColumnFeeder

# One for a table is small, but one for text has a tokenizer.
_MOST_TABLE_BINDINGS, _MOST_BINDINGS = 256, 16


class Bound(NamedTuple):
    """`warnings` are for the client, as they quote its columns. It holds on to `size` bytes.

    If `cells_chose` its columns, it suits only rows whose cells look the same.
    """

    binding: Binding
    warnings: list[str]
    size: int
    cells_chose: bool = False

    def has_only_codes(self, records: list[Record]) -> bool:
        """Any others get a binding of their own, to be judged as a job on them would be."""
        feeder = self.binding.setup.feeder
        return not isinstance(feeder, ColumnFeeder) or feeder.has_only_codes(records)


class ServedModel(Pipeline):
    """`usual` is the binding of a task that needs no rows to be set up, such as any on text."""

    def __init__(self, name: str, job: Job, limits: Limits, note: Callable[[str], None]) -> None:
        super().__init__(job)
        self.name, self.limits = name, limits
        self.options, self.table_options = job.options, job.table
        self.usual: Binding | None = None
        self._note, self._has_warned = note, False
        self._watch: Callable[[int], None] | None = None
        self._by_form: dict[Hashable, Bound] = {}
        self.loaded()
        assert self._engine
        self.engine = self._engine
        batching = self.engine.batching
        has_lanes = batching.rows_independent and job.device == "cpu" and not self._turn.is_needed
        width = batching.feeds_at_once if has_lanes else 1
        self.lanes = RequestLanes(width, is_steady=batching.rows_independent)
        self.task = self.usual.setup.task.name if self.usual else "table"
        if not self.usual and self._wanted.images():
            self.task = "images"
        self.is_one_pass = self.usual is None or self.usual.setup.task.is_one_pass
        # Whether a request of few bytes is little work.
        self.can_gather = self.is_one_pass and self.task != "images"
        # Else the first requests to meet would wait for the proofs.
        self.proofs = self.engine.info.proofs if self.is_one_pass else {}

    @property
    def media_column(self) -> str:
        """For a file that comes by itself."""
        return next(iter(self._wanted.names), "audio" if self.task == "transcribe" else "image")

    def bind(self, source: Source) -> Binding:
        def note(text: str) -> None:
            self._note(type(text)(f"{self.name}: {text}"))

        source.is_untrusted = True
        self.usual = self._set_up(source, NO_OPTIONS, note)
        return self.usual

    def begin(self, watch: Callable[[int], None]) -> None:
        """Forget the rows that warmed it, and count batches from now on."""
        self._watch = watch
        self._by_form.clear()
        if self.usual:
            self.usual.report_batches(watch)

    def require(self, task: str) -> Binding:
        if not self.usual or self.task != task:
            message = f"the model {self.name!r} cannot {task}, as its task is {self.task}"
            pooled = "serve it with --pool, or " if (task, self.task) == ("embed", "raw") else ""
            raise Refused(400, f"{message}; {pooled}use /models/{self.name}/predict", "model")
        return self.usual

    def check_rows(self, rows: int) -> None:
        if rows > self.limits.rows:
            raise Refused(
                413, f"the request has {rows:,} rows, and the limit is {self.limits.rows:,}"
            )

    async def varied(self, options: Options) -> Binding:
        """The usual binding, with these options in place of the server's."""
        bound = self.known(options) or await self.lanes.alone(
            lambda _: self._bound_once(options, NoRows(), 0, options)
        )
        return bound.binding

    def known(self, form: Hashable) -> Bound | None:
        return self._by_form.get(form)

    def bound_to(self, source: Source, size: int, options: Options = NO_OPTIONS) -> Bound:
        """A binding serves only tables of the same form, so no client's decides for another's."""
        source.is_untrusted = True
        fields = tuple(source.field(name, "typed") for name in source.names)
        is_plain = not (source.has_weak_header or source.guessed_header or options.groups)
        if self.usual and is_plain and _are_texts_of(self.usual, fields):
            return Bound(self.usual, [], 0)
        marks = tuple(bool(field.metadata) for field in fields)
        header = source.has_weak_header, bool(source.guessed_header), tuple(source.index_columns)
        form = type(source), fields, marks, header, options
        bound = self._bound_once(form, source, size, options)
        if bound.cells_chose:
            traits = column_traits(source, self.task, bound.binding.setup.task.request)
            return self._bound_once((form, traits), source, size, options)
        return bound

    def remember(self, form: Hashable, bound: Bound) -> None:
        forms = self._by_form | {form: bound}
        most = _MOST_TABLE_BINDINGS if self.task == "table" else _MOST_BINDINGS
        while len(forms) > most or sum(x.size for x in forms.values()) > self.limits.body:
            del forms[next(iter(forms))]
        self._by_form = forms

    def run(self, feed: Feed, outputs: list[str], rows: int) -> list[object]:
        """The graph alone, with no task."""
        self.count_batch(rows)
        with self._turn:
            [tensors] = self.engine.run_batches([feed], outputs)
        return tensors

    def count_batch(self, rows: int) -> None:
        if self._watch:
            self._watch(rows)

    def warn_of_omissions(self, binding: Binding) -> None:
        """Once, and without a job's own words, which quote the cells of many clients."""
        if self._has_warned or not self._watch or self.task != "table":
            return
        with suppress(RuntimeError):  # Another thread is adding to them.
            if any(remark.is_omission for remark in binding.setup.feeder.remarks()):
                self._has_warned = True
                words = "some rows have categories or keys that the model does not know or use"
                self._note(Omission(f"{self.name}: {words}; `shoal run` on them says which"))

    def close(self) -> None:
        self.lanes.close()
        super().close()

    def _bound_once(self, form: Hashable, source: Source, size: int, options: Options) -> Bound:
        if bound := self.known(form):
            return bound
        with self._binding:
            if not (bound := self.known(form)):
                notes: list[str] = []
                binding = self._set_up(source, options, notes.append)
                warnings = [str(x) for x in notes if isinstance(x, Omission)]
                bound, feeder = (
                    Bound(binding, warnings, size, source.cells_chose),
                    binding.setup.feeder,
                )
                # That verdict is on one client's values, and its warning quotes them.
                if not (isinstance(feeder, ColumnFeeder) and feeder.judges_codes):
                    self.remember(form, bound)
            return bound

    def _set_up(self, source: Source, options: Options, note: Callable[[str], None]) -> Binding:
        job = replace(self._job, options=self._job.options.updated(options))
        with self._turn:
            binding = Binding(set_up(job, source, note, self._load), self._turn)
        binding.report_batches(self._watch)
        return binding


def _are_texts_of(binding: Binding, fields: tuple[pa.Field, ...]) -> bool:
    reads = binding.setup.feeder.reads
    is_alike = len(fields) == len(reads) and not binding.setup.kept
    return is_alike and all(
        a.equals(b, check_metadata=True) for a, b in zip(fields, reads, strict=True)
    )
