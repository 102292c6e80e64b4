"""The columns that a task writes, and how its rows' values become them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.tables.arrays import Piece, fixed_from_pieces, from_cells, from_pieces
from shoal.tasks.outputs.results import ResultColumn


@dataclass(frozen=True)
class Layout:
    """There is one of the `fields` for each result, unless the task `combines` a row's results.

    Where it `splits_rows`, each cell is a list until it is written, with a row for each element.
    """

    results: Sequence[ResultColumn]
    fields: Sequence[pa.Field]
    combines: bool = False
    splits_rows: bool = False

    def beside(self, kept: Collection[str]) -> Self:
        """The same, with other names for the columns whose own are taken."""
        taken, fields = {*kept, *(field.name for field in self.fields)}, []
        for field in self.fields:
            name = field.name
            while name in kept or (name != field.name and name in taken):
                name = f"predicted_{name}"
            taken.add(name)
            fields.append(field.with_name(name))
        return replace(self, fields=fields)

    def columns(
        self, rows: Sequence[tuple[NDArray[np.intp], list[NDArray[Any]]]], count: int
    ) -> list[pa.Array]:
        """From the places of some rows and their values in each column. Other rows are null."""
        return [
            self._column(at, [(places, values[at]) for places, values in rows], count)
            for at in range(len(self.fields))
        ]

    def _column(self, at: int, pieces: list[Piece], count: int) -> pa.Array:
        kind = self.fields[at].type
        if self.combines:
            cells = np.full(count, None)
            for places, values in pieces:
                cells[places] = values
            if self.splits_rows:
                return pa.array([x if x is None else list(x) for x in cells], pa.list_(kind))
            return from_cells(cells.tolist(), kind)
        result = self.results[at]
        if pa.types.is_fixed_size_list(kind):
            return fixed_from_pieces(pieces, count, result.dtype, kind.list_size)
        return from_pieces(pieces, count, result.dtype, len(result.sizes))
