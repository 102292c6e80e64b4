"""What tuning found to give wrong answers for one very model, kept in the cache."""

from collections.abc import Sequence

from shoal.backends.cpu.execution.program import Machine
from shoal.backends.cpu.loading.objects import cache_key
from shoal.base.cache import key_of


class KnownMismatches:
    """`of_plan` says why the model must not run on its plan.

    `of_optimiser` says that ONNX Runtime must run it as it is written.
    """

    def __init__(self, machine: Machine, digests: Sequence[str]) -> None:
        self._cache, self._plan_key = machine.cache, cache_key(machine.cpu, digests, "mismatch")
        self._optimiser_key = key_of(self._plan_key, "optimiser")
        self.of_plan: str | None = self._cache.get_json("tuning", self._plan_key)
        self.of_optimiser = bool(self._cache.get_json("tuning", self._optimiser_key))

    def remember_plan(self, reason: str) -> None:
        self.of_plan = reason
        self._cache.put_json("tuning", self._plan_key, reason)

    def remember_optimiser(self) -> None:
        self.of_optimiser = True
        self._cache.put_json("tuning", self._optimiser_key, True)
