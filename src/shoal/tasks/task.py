"""What a job, its workers and a loaded pipeline ask of any kind of work."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import pyarrow as pa

from shoal.base.options import OptionGroup, Options
from shoal.errors import InputError, UnsupportedError
from shoal.model.reading.hub import locate
from shoal.tables.source import Source, listed
from shoal.tasks.feeder import Feeder, Tensors, fixed_batch
from shoal.tasks.limits import FeedLimits, may_share_feeds, usual_tokens
from shoal.tasks.options import TaskOptions
from shoal.tasks.outputs import labels
from shoal.tasks.outputs.label_options import LabelOptions
from shoal.tasks.outputs.layout import Layout
from shoal.tasks.outputs.output_options import OutputOptions
from shoal.tasks.outputs.results import ResultColumn, as_columns, check_writable, describe_tensors

if TYPE_CHECKING:
    from shoal.runtime.boundary.feeds import Feed
    from shoal.runtime.model import Model

Note = Callable[[str], None]
Identity = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """A model as the user gave it, a table, and the names of the columns to `keep` from it.

    The model is loaded only when `engine` is first read. A task can thus tell of a mistake without
    that wait, and load files of its own meanwhile.
    """

    model: Any
    source: Source
    options: Options
    keep: Sequence[str]
    threads: int
    note: Note
    load: Callable[[Any], Model]
    cache_dir: Path | None = None

    def locate(self) -> Any:
        """The model's file on this machine, which may take a download, or the model itself."""
        return self._located

    @cached_property
    def _located(self) -> Any:
        return locate(self.model) if isinstance(self.model, str | os.PathLike) else self.model

    @cached_property
    def engine(self) -> Model:
        engine = self.load(self.locate())
        if not engine.signature.inputs:
            raise UnsupportedError(
                "the model has no inputs, so it cannot be run over a table",
                hint="call it from Python, with shoal.InferenceSession",
            )
        return engine


@dataclass(eq=False)
class Minibatch:
    """Rows that run together. Once it `is_withdrawn`, nobody waits for its answer."""

    feed: Tensors
    is_withdrawn: bool = False


@dataclass(frozen=True)
class Answer:
    """A tensor for each of the outputs that were asked for, with the batch's rows first."""

    batch: Minibatch
    outputs: list[Any]


@dataclass(frozen=True)
class Refusal:
    """Rejects the rows of one batch, while the others go on. The `reason` reads as a `Reject`'s."""

    batch: Minibatch
    reason: str


@dataclass(frozen=True)
class Draft:
    """All that there is so far of a slow answer, for a caller who follows it as it grows."""

    batch: Minibatch
    value: Any


Step = Answer | Refusal | list[Draft]


class LinkedFiles(Protocol):
    """The files that a task's last column names, which a worker may be unable to open.

    What is put in `supplied` takes a file's place: its content, or the reason why there is none.
    """

    supplied: dict[str, bytes | str]

    def paths(self, cells: pa.Array) -> Iterator[str]: ...

    def read(self, path: str) -> bytes | str:
        """What `supplied` should have for this file."""

    def could_include(self, path: Path) -> bool:
        """A quick test, since listing the files takes a pass over the table."""


class Task(ABC):
    """A kind of work, bound to a model and a table. Its `feeder` turns rows into feeds."""

    # The hint for a row that cannot be scored.
    remedy = "correct the row"
    # How many feeds the arithmetic for a tolerance is chosen by.
    tolerance_samples = 3
    # How many rows are prepared together, if not a whole batch of the table.
    rows_at_once: int | None = None
    # The most tokens in a row, for outputs that have a value for each.
    most_tokens = 1
    linked_files: LinkedFiles | None = None
    # Files of the model's that were read besides the usual ones, and must not be written over.
    further_files: Sequence[Path] = ()
    # The columns that `Prepared.combine` makes, in place of one for each result.
    combined_fields: Sequence[pa.Field] | None = None
    # Whether that gives a list for each column, whose elements are rows of the output.
    splits_rows = False
    # Equal rows may then get different answers.
    draws_random_numbers = False

    def __init__(self, request: Request, feeder: Feeder) -> None:
        self.request, self.engine, self.feeder = request, request.engine, feeder
        self._labels = request.options[LabelOptions]
        # As `--task` has it. Any kind of rows can be classified.
        self.name = "classify" if request.options[TaskOptions].task == "classify" else "raw"

    def outputs(self, note: Note) -> list[ResultColumn]:
        """The columns that the model's outputs become, without any that no column can hold."""
        return as_columns(self.engine, describe_tensors(self.engine, self.feeder))

    def results(self) -> list[ResultColumn]:
        """The columns to write."""
        self._check_outputs()
        results = self.chosen(self.outputs(self.request.note))
        if not self._names_classes:
            return results
        return labels.with_labels(
            self._classes, self._labels.count, self.engine, results, self.request.note
        )

    def chosen(self, results: Sequence[ResultColumn]) -> list[ResultColumn]:
        """Those that come from the outputs which --outputs names, in its order."""
        if OutputOptions not in self.request.options:
            return list(results)
        names = self._output_names
        return [result for name in names for result in results if result.output == name]

    def layout(self) -> Layout:
        results = self.results()
        if not results:
            raise InputError(
                f"this task writes nothing from {listed(self._output_names)}",
                hint="leave out --outputs, or add --task raw",
            )
        if self.combined_fields is None:
            return Layout(results, [result.field for result in results])
        return Layout(results, self.combined_fields, combines=True, splits_rows=self.splits_rows)

    def run(self, take: Callable[[], Minibatch | None], outputs: Sequence[str]) -> Iterator[Step]:
        """Drive the model over what waits, until `take` has no more and all is answered.

        This is one pass for each minibatch. A decoding loop takes another whenever it has room,
        answers them in any order, drops those that are withdrawn, and ends each step with drafts.
        After an `InputError`, all that is unanswered is brought again, some of it alone.
        """
        running: deque[Minibatch] = deque()

        def feeds() -> Iterator[Tensors]:
            while batch := take():
                running.append(batch)
                yield batch.feed

        for tensors in self.engine.run_batches(feeds(), outputs):
            yield Answer(running.popleft(), tensors)

    def single_pass(self, feeds: Sequence[Tensors]) -> tuple[Model, list[Feed]]:
        """The model that is tuned or timed for these feeds of the feeder's, with its own."""
        return self.engine, list(feeds)

    @property
    def is_one_pass(self) -> bool:
        return type(self).run is Task.run

    def feed_limits(self, results: Sequence[ResultColumn]) -> FeedLimits:
        may_share = may_share_feeds(self.engine, results, self.request.note)
        limits = replace(self._feed_limits(results), rows=fixed_batch(self.engine.signature.inputs))
        # Rows of larger feeds are computed sooner than they are compared.
        is_costly = limits.tokens <= usual_tokens(self.engine) or not may_share
        # The proof that rows may share a feed rules out random numbers too.
        is_proven = may_share and limits.rows != 1
        is_random = self.draws_random_numbers or (not is_proven and self.engine.info.is_random)
        tokens = limits.tokens if may_share else 1
        return replace(limits, tokens=tokens, skips_copies=is_costly and not is_random)

    def identity(self) -> Identity:
        """The task's part of what makes an unfinished job the same job, in any release.

        A key is a flag, which is left out where its value is empty, or a noun for messages.
        """
        identity = self._identity()
        if self._names_classes:
            identity |= {"labels": self._classes.digest, "--top": self._labels.count}
        if OutputOptions in self.request.options:
            identity["--outputs"] = self._output_names
        return identity

    def portable_options(self) -> Options:
        """The same options, for a process that has neither the data nor the model's neighbours.

        They state all that was found out here. The files that they name are sent along.
        """
        classes = self._classes if self._names_classes else None
        general = TaskOptions(self.name), LabelOptions(self._labels.count, classes=classes)
        return Options.of(self._portable_options(), *general, self.request.options[OutputOptions])

    def start_at(self, time: str) -> None:  # noqa: B027
        """Take this local time, in ISO's form, for the present in all rows, as earlier runs did."""

    def check_table(self, source: Source) -> None:  # noqa: B027
        """Stop if another table, with the same columns, cannot be run as the first was."""

    def count_finished(self, columns: Sequence[pa.Array]) -> None:  # noqa: B027
        """See the output's columns for some rows of a job, for remarks that depend on answers."""

    def _check_outputs(self) -> None:
        check_writable(self.engine, self._output_names)

    @abstractmethod
    def _feed_limits(self, results: Sequence[ResultColumn]) -> FeedLimits:
        """The size and padding of feeds, supposing that rows may share one."""

    @abstractmethod
    def _identity(self) -> Identity: ...

    @abstractmethod
    def _portable_options(self) -> OptionGroup: ...

    @cached_property
    def _output_names(self) -> list[str]:
        known = [arg.name for arg in self.engine.signature.outputs]
        names: list[str] = []
        for entry in self.request.options[OutputOptions].outputs:
            names += [entry] if entry in known else map(str.strip, entry.split(","))
        if unknown := [name for name in names if name not in known]:
            raise InputError(
                f"the model has no output {unknown[0]!r}",
                hint=f"give --outputs some of {listed(known, 20)}",
            )
        return list(dict.fromkeys(names)) or known

    @property
    def _names_classes(self) -> bool:
        return bool(self._labels.count) or self.name == "classify"

    @cached_property
    def _classes(self) -> labels.Classes:
        return self._labels.classes or labels.read_classes(self.request.model, self._labels.labels)
