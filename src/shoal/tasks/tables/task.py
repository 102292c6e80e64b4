"""Runs a model whose inputs are a table's columns.

The feeder and the matching are imported late, since a job on tokens has no use for them.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from shoal.base.cache import digest
from shoal.errors import InputError
from shoal.model.signature import NodeArg
from shoal.tables.source import Source
from shoal.tasks import Suggestion, limits
from shoal.tasks.feeder import Feeder
from shoal.tasks.limits import FeedLimits
from shoal.tasks.outputs.results import ResultColumn, as_columns, describe_tensors
from shoal.tasks.tables.options import ColumnOptions
from shoal.tasks.tables.usage import InputUsage
from shoal.tasks.task import Identity, Note, Request, Task
from shoal.tasks.token_inputs import fixed_length, mask_input

if TYPE_CHECKING:
    from shoal.runtime.model import Model
    from shoal.tasks.tables.categories import Coded, Ranked
    from shoal.tasks.tables.feeder import ColumnFeeder

# A row of a classical model costs about a microsecond, and a feed's handling some hundreds.
CLASSICAL_FEED_TOKENS = 8192
# With fewer bytes of weights, a usual feed of numbers is computed sooner than it is handled.
_LIGHT_BYTES = 256 << 10
_LIGHT_GROWTH = 4
# If a row also takes no more memory than this on its way through, feeds grow as much again.
_NARROW_BYTES = 1 << 10


def suggest(model: str, inputs: Sequence[NodeArg], outputs: Sequence[NodeArg]) -> Suggestion | None:
    """None if an input, such as a state or a setting, lacks the first axis that others share."""
    firsts = [arg.shape[0] if arg.shape else 1 for arg in inputs if arg.type.startswith("tensor")]
    fixed = {size if isinstance(size, int) and size > 0 else None for size in firsts}
    return None if len(fixed) > 1 else Suggestion("table.csv -o scores.parquet")


def bind(request: Request) -> Task:
    return TableTask(request)


class TableTask(Task):
    feeder: ColumnFeeder

    def __init__(self, request: Request) -> None:
        from shoal.tasks.tables.columns import Columns
        from shoal.tasks.tables.feeder import ColumnFeeder
        from shoal.tasks.tables.matching import ColumnMatcher

        self._options = options = request.options[ColumnOptions]
        engine, note = request.engine, request.note
        columns, usage = Columns(request.source, request.keep), InputUsage(engine)
        inputs = ColumnMatcher(engine, columns, usage, note).inputs(options.bind)
        self._levels, self._classical = options.levels or (), usage.classical
        coded: Sequence[Coded | Ranked] = ()
        if options.categories or options.levels or usage.codes or usage.ranks:
            from shoal.tasks.tables.category_binding import Categories

            categories = Categories(inputs, columns, usage)
            if options.levels is None:
                self._levels = categories.find(options.categories, note)
            coded = categories.attach(self._levels)
        super().__init__(request, ColumnFeeder(inputs, coded))
        if options.levels is None:  # Otherwise, whoever found the levels has checked the table.
            self.check_table(request.source)

    def outputs(self, note: Note) -> list[ResultColumn]:
        tensors = describe_tensors(self.engine, self.feeder, classical=self._classical)
        return as_columns(self.engine, tensors)

    def check_table(self, source: Source) -> None:
        self.feeder.check_codes(source, self.request.note)

    def _feed_limits(self, results: Sequence[ResultColumn]) -> FeedLimits:
        return table_limits(self.engine, results, classical=self._classical)

    def _identity(self) -> Identity:
        # Saying that a column has codes already changes no row.
        given = sorted((x.input, x.place, x.levels) for x in self._levels if x.levels is not None)
        return {
            "--bind": list(self._options.bind),
            "--categories": digest(json.dumps(given).encode()) if given else None,
        }

    def _portable_options(self) -> ColumnOptions:
        return ColumnOptions(self._options.bind, levels=self._levels)


def string_feeder(request: Request, column: pa.Field) -> Feeder:
    """For a model whose one input is a string a row."""
    from shoal.tasks.tables.feeder import ColumnFeeder
    from shoal.tasks.tables.tensor_inputs import MatrixInput

    [arg] = request.engine.signature.inputs
    if any(isinstance(size, int) and size > 1 for size in arg.shape[1:]):
        raise InputError(
            f"the model's input {arg.name!r} takes several texts a row: {arg.shape}",
            hint=f"name their columns with --bind {arg.name}=COLUMN,COLUMN in place of --text",
        )
    use = partial(InputUsage(request.engine).column, arg.name)
    return ColumnFeeder([MatrixInput(arg, np.dtype(object), [column], use)])


def refuse_levels(request: Request) -> None:
    """For another task, which would pass over them."""
    if request.options[ColumnOptions].categories not in (None, "codes"):
        raise InputError(
            "--categories does not go with a job on text or images", hint="leave it out"
        )


def table_limits(engine: Model, results: Sequence[ResultColumn], *, classical: bool) -> FeedLimits:
    may_trim = (
        not fixed_length(engine.signature.inputs)
        and mask_input(engine.signature.inputs) is not None
    )
    trims = may_trim and limits.ignores_padding(engine, results)
    tokens = limits.usual_tokens(engine)
    if classical:
        tokens = CLASSICAL_FEED_TOKENS
    elif engine.batching.rows_independent and not trims:
        tokens *= _growth(engine)
    return FeedLimits(tokens, trims=trims)


def _growth(engine: Model) -> int:
    """How many usual feeds make one, for a model that is a single compiled region."""
    weights, row = engine.batching.footprint()
    if weights >= _LIGHT_BYTES:
        return 1
    return _LIGHT_GROWTH * (_LIGHT_GROWTH if row <= _NARROW_BYTES else 1)
