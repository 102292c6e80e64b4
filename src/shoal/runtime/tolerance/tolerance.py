"""Which arithmetic an engine runs in: the exact plan, or one narrowed within a tolerance."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.backends.cpu.execution.program import Machine
from shoal.base.plurals import counted
from shoal.errors import InputError
from shoal.ir.regions import CompiledRegion, Plan
from shoal.ir.steps import OutsidePlan
from shoal.plan.explain import listing
from shoal.plan.narrowed import NarrowedPlan, float_products
from shoal.plan.scheduling.rows import leading_symbol
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.execution.execution import Execution, Loader
from shoal.runtime.execution.runner import Runner
from shoal.runtime.info import ModelInfo
from shoal.runtime.tolerance.precision import Precision, Precisions, rows_of
from shoal.runtime.tolerance.row_errors import Floats, doubts_of
from shoal.tuning.logs.records import Record

if TYPE_CHECKING:
    from shoal.runtime.tolerance.calibration import Calibration

_TIGHTENING_SECONDS = 10.0


class Results(list[Any]):
    """A feed's outputs, in which `redone` rows are exact. The others have these `doubts`."""

    redone = 0
    doubts: Floats = np.zeros(0)


class Tolerance:
    """`runner` serves the calls. `precision` is None until arithmetic has been chosen."""

    def __init__(
        self, bound: float, plan: Plan, machine: Machine, info: ModelInfo, load: Loader
    ) -> None:
        self.bound, self._plan, self._machine, self._info = bound, plan, machine, info
        self._outputs = info.boundary.names
        self.applies = bool(bound and float_products(plan))
        self._stored = Precisions(machine, info.digests, bound)
        self.precision = self._stored.read() if self.applies else None
        self.runner = Runner((self.precision or Precision()).applied_to(plan), machine, load)

    @property
    def is_narrowed(self) -> bool:
        return bool(self.precision and self.precision.changes)

    @cached_property
    def exact(self) -> Runner:
        """From its first use on, the weights are held both exact and narrowed."""
        return self.runner.of(self._plan)

    def run(self, execution: Execution, feed: Feed, names: Sequence[str], alone: bool) -> list[Any]:
        """The named outputs, with every doubtful row computed again in the model's own types."""
        plan = execution.plan
        if not isinstance(plan, NarrowedPlan):
            values = execution.run(feed, alone=alone)
            return [values[name] for name in names]
        with suppress(OutsidePlan, InputError):  # Noise may be to blame.
            values = execution.run(feed, alone=alone)
            results = Results(values[name] for name in names)
            results.doubts = doubts = doubts_of(plan, values, self._outputs)
            (doubted,) = (doubts > 1).nonzero()
            if not doubted.size:
                return results
            if plan.rows_apart and doubted.size < len(doubts):
                exact = self.exact.loaded.run(rows_of(plan, feed, doubted), alone=alone)
                for name in names:
                    values[name][doubted] = exact[name]
                results.redone, doubts[doubted] = doubted.size, 0
                return results
        results = Results(self.run(self.exact.loaded, feed, names, alone))
        results.redone = rows_in(plan, feed)
        return results

    def without_doubts(self, feeds: Sequence[Feed]) -> Iterator[Feed]:
        """Feeds that the narrowed kernels answer by themselves. Other rows stand in for any odd."""
        plan = self.runner.plan
        for feed in feeds:
            if isinstance(plan, NarrowedPlan):
                with suppress(OutsidePlan):
                    doubts = doubts_of(plan, self.runner.loaded.run(feed), self._outputs)
                    (sure,) = (doubts <= 1).nonzero()
                    if len(sure) < len(doubts):
                        if not (plan.rows_apart and sure.size):
                            continue
                        feed = rows_of(plan, feed, np.resize(sure, len(doubts)))
            yield feed

    def choose(self, feeds: Sequence[Feed], deadline: float) -> list[Record]:
        calibration = self._calibration()
        if precision := calibration.choose(feeds, self.precision or Precision(), deadline):
            self.adopt(precision)
        return calibration.records

    def tighten(self, feeds: Sequence[Feed], *, has_erred: bool) -> None:
        """Give up as many changes as these feeds need, and at least one if a result `has_erred`."""
        before = (self.precision or Precision()).changes
        calibration, deadline = self._calibration(), time.monotonic() + _TIGHTENING_SECONDS
        try:
            after = calibration.tighten(before, feeds, deadline)
            if has_erred and len(after.changes) == len(before):
                after = calibration.tighten(before[: len(before) // 2], feeds, deadline)
        except OutsidePlan:  # Not even the exact kernels take it, so it cannot tell what to keep.
            after = Precision()
        self.adopt(after)

    def adopt(self, precision: Precision) -> None:
        self.runner, self.precision = self.runner.of(precision.applied_to(self._plan)), precision
        self._stored.write(precision)

    def summary(self) -> str:
        """Such as "20 layers in int16, 4 in float32"."""
        (first, most), *others = Counter(self._arithmetics().values()).most_common()
        rest = "".join(f", {count} in {name}" for name, count in others)
        return f"{counted(most, 'layer')} in {first}{rest}"

    def explain(self) -> Iterator[str]:
        head, precision = f"tolerance {self.bound:g}", self.precision
        if not self.applies:
            yield from [f"{head}: no layer has a narrower arithmetic"] if self.bound else []
            return
        if precision is None:
            yield f"{head}: all is float32 until it is tuned"
            return
        held_out = "none" if precision.confirmed is None else f"{precision.confirmed:.1e}"
        yield f"{head}: {self.summary()}"
        yield f"  worst row's error: {precision.error:.1e}; among the rows held out: {held_out}"
        if precision.weights:
            what = "a doubtful row" if precision.rows_apart else "a feed with a doubtful row"
            yield f"  {what} is redone in float32"
        steps: dict[tuple[str, int], list[str]] = {}
        for (region, step), name in self._arithmetics().items():
            steps.setdefault((name, region), []).append(str(step))
        for (name, region), numbers in steps.items():
            yield from listing(f"  {name}, region {region}, steps", numbers)

    def _arithmetics(self) -> dict[tuple[int, int], str]:
        changes = self.precision.changes if self.precision else ()
        exact = dict.fromkeys(float_products(self._plan), "float32")
        return exact | {(change.region, change.step): change.arithmetic for change in changes}

    def _calibration(self) -> "Calibration":
        from shoal.runtime.tolerance.calibration import Calibration

        plan, exact = self._plan, self.runner.of(self._plan).execution(None)
        batches = {r.batch for r in plan.regions if isinstance(r, CompiledRegion)}
        # Notes are by row only in regions that prove as much themselves.
        rows_apart = plan.rows_independent or (
            batches - {None} == batches == {leading_symbol(plan.inputs)}
            and self._proves_rows_apart()
        )
        return Calibration(exact, self._outputs, self.bound, self._machine, rows_apart)

    def _proves_rows_apart(self) -> bool:
        info = self._info
        binds_all = len(self._plan.inputs) == len(info.signature.inputs) and not info.edges.inputs
        return binds_all and not any(proof.mixes_rows for proof in info.proofs.values())


def rows_in(plan: Plan, feed: Feed) -> int:
    """The length of the first input's first axis."""
    shapes = (np.shape(feed[tensor.name]) for tensor in plan.inputs)
    return next((shape[0] for shape in shapes if shape), 1)
