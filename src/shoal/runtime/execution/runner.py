"""A plan, and for each size of feed the choices that it runs under."""

from __future__ import annotations

from functools import cached_property

from shoal.backends.cpu.execution.program import Machine
from shoal.base.sizes import Dim, evaluate
from shoal.ir.regions import Plan
from shoal.ir.steps import DRIFTING_SUM, OutsidePlan, sum_lengths
from shoal.runtime.boundary.feeds import Feed, bind
from shoal.runtime.execution.execution import Execution, Loader
from shoal.runtime.execution.replays import Replays
from shoal.runtime.execution.variants import Variant, Variants


class Runner:
    """The largest tuned size is loaded at once. `replays` last until the choices change."""

    def __init__(self, plan: Plan, machine: Machine, load: Loader) -> None:
        self.plan, self.variants, self._machine = plan, Variants(plan, machine), machine
        self.replays = Replays(plan)
        # By tuned class; None stands for the defaults.
        self._executions: dict[int | None, Execution] = {}
        if plan.regions:
            size = max(self.variants.tuned, default=None)
            self._executions[size] = load(plan, self._variant(size).choices)

    @property
    def loaded(self) -> Execution:
        """Any of its executions."""
        return next(iter(self._executions.values()))

    def of(self, plan: Plan) -> Runner:
        """A runner of the same plan in another arithmetic, sharing the weights that it can."""
        if plan == self.plan:
            return self
        return Runner(plan, self._machine, self.loaded.under)

    def execution_for(self, feed: Feed) -> Execution | None:
        """None where the whole model runs on ONNX Runtime."""
        if not self.plan.regions:
            return None
        size = self.variants.nearest(self.variants.class_of(feed)) if self.variants.tuned else None
        is_on_ort = self._variant(size).on_ort and not self._may_have_long_sum(feed)
        return None if is_on_ort else self.execution(size)

    def _may_have_long_sum(self, feed: Feed) -> bool:
        """ONNX Runtime won on a sample with short ones, and feeds of its size have any shape."""
        lengths, sizes = self._varying_sums, dict[str, int]()
        if not lengths:
            return False
        try:
            bind(self.plan.inputs, feed, sizes)
            return any(evaluate(length, sizes) > DRIFTING_SUM for length in lengths)
        except (OutsidePlan, KeyError):  # Some sizes are known only on the way.
            return True

    @cached_property
    def _varying_sums(self) -> list[Dim]:
        return [length for length in sum_lengths(self.plan) if not isinstance(length, int)]

    def execution(self, size: int | None) -> Execution:
        if size not in self._executions:
            self._executions[size] = self.loaded.under(self.plan, self._variant(size).choices)
        return self._executions[size]

    def remember(self, size: int, variant: Variant, execution: Execution) -> None:
        self._executions[size] = execution
        self.variants.remember(size, variant)
        self.replays = Replays(self.plan)

    def _variant(self, size: int | None) -> Variant:
        return self.variants.default if size is None else self.variants.tuned[size]
