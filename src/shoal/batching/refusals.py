"""Finds the rows, and the cells, for which a model refuses a whole feed.

Halves of a refused feed are run until single rows remain. Each cell of such a row is then tried
in a row that the model took, and the one that makes that row fail too is at fault.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shoal.batching.windows import Part, Window
from shoal.errors import InputError
from shoal.tasks.feeder import Feeder, Reject, Tensors
from shoal.tasks.limits import FeedLimits

Cells = Sequence[pa.Array]
_MOST_CULPRITS = 1000
_LONGEST_CULPRIT = 200


class Refusals:
    """`run` gives the model's outputs for one feed."""

    def __init__(
        self, run: Callable[[Tensors], list[Any]], feeder: Feeder, limits: FeedLimits
    ) -> None:
        self._run_feed, self._feeder, self._limits = run, feeder, limits
        self._accepted: Cells | None = None
        # The values that have been at fault, by their column's place.
        self._culprits: dict[int, set[str | None]] = {}

    def bisect(self, window: Window, part: Part) -> Iterator[tuple[Part, list[Any] | InputError]]:
        """Smaller parts with their outputs, and single rows with their errors."""
        result = self._run(window.feed(part))
        if len(part.segments) == 1 or not isinstance(result, InputError):
            yield part, result
            return
        # The same value tends to be refused again, so rows that have one are tried alone.
        rows = window.prepared.rows_of(part.segments)
        is_suspect = np.zeros(len(rows), bool)
        for at, values in self._culprits.items():
            own = (window.cells[at][row].as_py() for row in rows.tolist())
            is_suspect |= [_text(value) in values for value in own]
        shares = np.array_split(part.segments, 2)
        if is_suspect.any():
            shares = [*part.segments[is_suspect, None], part.segments[~is_suspect]]
        for segments in filter(len, shares):
            yield from self.bisect(window, window.part_of(segments, self._limits))

    @property
    def can_explain(self) -> bool:
        return self._accepted is not None or len(self._feeder.reads) == 1

    def take_example(self, cells: Cells, row: int) -> None:
        """Remember a row that the model took. It is copied, to let go of its neighbours."""
        self._accepted = [pa.concat_arrays([column.slice(row, 1)]) for column in cells]

    def explain(self, number: int, cells: Cells, row: int, message: str) -> Reject:
        """The reject for the data's row `number`, which is `row` of these cells."""
        own = [column.slice(row, 1) for column in cells]
        reason = message.removeprefix("the model failed on this feed: ")
        reason = f"the model refuses it ({reason.strip()})"
        places = sorted(range(len(own)), key=lambda at: at not in self._culprits)
        at = next((at for at in places if self._is_at_fault(own, at)), None)
        if at is None:
            return Reject(number, "", None, reason)
        text, known = _text(own[at][0].as_py()), self._culprits.setdefault(at, set())
        if len(known) < _MOST_CULPRITS and len(text or "") < _LONGEST_CULPRIT:
            known.add(text)
        return Reject(number, self._feeder.reads[at].name, text, reason)

    def _is_at_fault(self, own: Cells, at: int) -> bool:
        if len(own) == 1 or _text(own[at][0].as_py()) in self._culprits.get(at, ()):
            return True
        if self._accepted is None:
            return False
        cells = [*self._accepted[:at], own[at], *self._accepted[at + 1 :]]
        prepared = self._feeder.prepare(cells, 1, trim=False)
        if not prepared.kind[:1].any():
            return False
        feed = prepared.feed(np.zeros(self._limits.rows or 1, np.intp))
        return isinstance(self._run(feed), InputError)

    def _run(self, feed: Tensors) -> list[Any] | InputError:
        try:
            return self._run_feed(feed)
        except InputError as error:
            return error


def _text(value: object) -> str | None:
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # A stored image.
        value = value["path"] or value["bytes"]
    if isinstance(value, bytes) and len(value) > _LONGEST_CULPRIT:
        return f"{len(value):,} bytes"
    return None if value is None else str(value)
