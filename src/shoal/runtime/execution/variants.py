"""Which choices serve which size of feed, and their place in the cache.

Feeds are classed by the logarithm of their size. Each tuned class is a cache entry of its own, so
processes that tune at once lose nothing. Entries ignore the weights, which timings do too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from shoal.backends.cpu import kernels
from shoal.backends.cpu.execution.program import Choices, Machine
from shoal.backends.cpu.loading.objects import cache_key
from shoal.base.cache import key_of
from shoal.ir.regions import CompiledRegion, Plan
from shoal.runtime.boundary.feeds import Feed

_CLASSES = range(40)
# Choices serve feeds up to four times larger or smaller than their sample.
_REACH = 2


@dataclass(frozen=True)
class Variant:
    """Choices for each compiled region. If `on_ort`, the whole model runs there instead.

    `seconds` is each region's time for the sample, and `step_seconds` that of each kernel of each
    compiled region.
    """

    choices: tuple[Choices, ...]
    on_ort: bool = False
    sample: str = ""
    seconds: list[float] = field(default_factory=list)
    step_seconds: list[list[float]] = field(default_factory=list)


class Variants:
    def __init__(self, plan: Plan, machine: Machine) -> None:
        self._inputs, self._machine = plan.bound, machine
        self._regions = [region for region in plan.regions if isinstance(region, CompiledRegion)]
        self.default = Variant(tuple(Choices.default(r, machine.cpu) for r in self._regions))
        work = [
            (r.operations, [step.operation for step in r.steps])
            if isinstance(r, CompiledRegion)
            else r
            for r in plan.regions
        ]
        self._key = cache_key(machine.cpu, machine.pool.threads, work)
        self.tuned = {size: found for size in _CLASSES if (found := self._read(size))}

    def class_of(self, feed: Feed) -> int:
        largest = max((feed[name].size for name in self._inputs if name in feed), default=1)
        return round(math.log2(max(1, largest)))

    def nearest(self, size: int) -> int | None:
        """The tuned class that serves this one, if any does."""
        near = [tuned for tuned in list(self.tuned) if abs(tuned - size) <= _REACH]
        return min(near, key=lambda x: (abs(x - size), -x), default=None)

    def remember(self, size: int, variant: Variant) -> None:
        self.tuned[size] = variant
        picks = [
            [
                [
                    options.index(c)
                    for options, c in zip(self._options(r), chosen.configs, strict=True)
                ],
                chosen.chunk,
            ]
            for r, chosen in zip(self._regions, variant.choices, strict=True)
        ]
        entry = vars(variant) | {"choices": picks}
        self._machine.cache.put_json("tuning", key_of(self._key, size), entry)

    def _read(self, size: int) -> Variant | None:
        entry = self._machine.cache.get_json("tuning", key_of(self._key, size))
        if entry is None:
            return None
        choices = (
            Choices(
                tuple(options[i] for options, i in zip(self._options(r), picks, strict=True)), chunk
            )
            for r, (picks, chunk) in zip(self._regions, entry["choices"], strict=True)
        )
        return Variant(**entry | {"choices": tuple(choices)})

    def _options(self, region: CompiledRegion) -> list[Sequence[kernels.Config]]:
        return [kernels.candidates(operation, self._machine.cpu) for operation in region.operations]
