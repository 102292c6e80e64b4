"""Which arithmetic an engine runs in: the exact plan, or one narrowed within a tolerance."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from shoal.backends.cpu.program import Choices, Machine
from shoal.engine.execution import Execution
from shoal.engine.feeds import Feed
from shoal.engine.precision import Precision, Precisions
from shoal.engine.runner import Runner
from shoal.plan.arithmetics import float_products
from shoal.plan.explain import listing
from shoal.plan.steps import OutsidePlan, Plan
from shoal.tuning.log_records import Record

if TYPE_CHECKING:
    from shoal.engine.calibration import Calibration

_TIGHTENING_SECONDS = 10.0


class Tolerance:
    """`runner` serves the calls. `precision` is None until arithmetic has been chosen."""

    def __init__(
        self,
        bound: float,
        plan: Plan,
        machine: Machine,
        digests: Sequence[str],
        outputs: Sequence[str],
        load: Callable[[Plan, Sequence[Choices]], Execution],
    ) -> None:
        self.bound, self._plan, self._machine, self._outputs = bound, plan, machine, outputs
        self.applies = bool(bound and float_products(plan))
        self._stored = Precisions(machine, digests, bound)
        self.precision = self._stored.read() if self.applies else None
        self.runner = Runner((self.precision or Precision()).applied_to(plan), machine, load)

    @property
    def is_narrowed(self) -> bool:
        return bool(self.precision and self.precision.changes)

    def exact(self) -> Runner:
        """It holds the exact weights for as long as the caller keeps it."""
        return self.runner.of(self._plan)

    def choose(self, feeds: Sequence[Feed], deadline: float) -> list[Record]:
        calibration = self._calibration()
        if precision := calibration.choose(feeds, self.precision or Precision(), deadline):
            self.adopt(precision)
        return calibration.records

    def tighten(self, feed: Feed) -> None:
        """Give up at least one change, and as many more as this feed needs."""
        before = self.precision or Precision()
        try:
            after = self._calibration().tighten(
                before, feed, time.monotonic() + _TIGHTENING_SECONDS
            )
        except OutsidePlan:  # Not even the exact kernels take it, so it cannot tell what to keep.
            after = Precision()
        if len(after.changes) == len(before.changes):
            after = Precision(after.changes[: len(after.changes) // 2], after.error)
        self.adopt(after)

    def adopt(self, precision: Precision) -> None:
        self.runner, self.precision = self.runner.of(precision.applied_to(self._plan)), precision
        self._stored.write(precision)

    def summary(self) -> str:
        """Such as "20 layers in int16, 4 in float32"."""
        (first, most), *others = Counter(self._arithmetics().values()).most_common()
        rest = "".join(f", {count} in {name}" for name, count in others)
        return f"{most} layer{'s' * (most > 1)} in {first}{rest}"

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
        from shoal.engine.calibration import Calibration

        return Calibration(self.exact().execution(None), self._outputs, self.bound, self._machine)
