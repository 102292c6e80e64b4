"""Puts together what the workers' feeders have to say about the rows, as one feeder would say it.

A remark that counts rows is summed over the parts, each part once. Any other lists values. Those
cannot be added up, so the driver's own feeder is shown the few parts that brought new ones.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import pyarrow as pa

from shoal.tasks.feeder import Feeder, Remark, own_columns


class Watch:
    """Tells what has changed in a feeder's remarks."""

    def __init__(self, feeder: Feeder) -> None:
        self._feeder = feeder
        self._seen = {remark.kind: remark for remark in feeder.remarks()}

    def changes(self) -> tuple[list[Remark], bool]:
        """The rows counted since the last call, and whether there are new values."""
        counts, has_new_values = [], False
        for remark in self._feeder.remarks():
            before, self._seen[remark.kind] = self._seen.get(remark.kind), remark
            if remark.rows is None:
                has_new_values |= remark != before
            elif more := remark.rows - (before.rows or 0 if before else 0):
                counts.append(replace(remark, rows=more))
        return counts, has_new_values


class Remarks:
    def __init__(self, feeder: Feeder) -> None:
        self._feeder = feeder
        counting = (remark for remark in feeder.remarks() if remark.rows is not None)
        self._counts = {remark.kind: replace(remark, rows=0) for remark in counting}

    def add(self, counts: Iterable[Remark]) -> None:
        """The words are those of the first part that has such rows."""
        for remark in counts:
            total = self._counts.get(remark.kind)
            if total and total.rows:
                remark = replace(total, rows=total.rows + (remark.rows or 0))
            self._counts[remark.kind] = remark

    def show(self, cells: Sequence[pa.Array]) -> None:
        self._feeder.prepare(own_columns(self._feeder, list(cells)), 1, trim=False)

    def all(self) -> list[str]:
        others = (remark for remark in self._feeder.remarks() if remark.rows is None)
        return [remark.note for remark in (*self._counts.values(), *others)]
