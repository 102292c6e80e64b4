"""What a model tells whoever groups rows into feeds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from shoal.base.sizes import evaluate, symbols_of
from shoal.ir.regions import CompiledRegion, Plan
from shoal.runtime.info import ModelInfo


@dataclass(frozen=True)
class Batching:
    """What is proven about rows and padding, and what bears on a good size of feed.

    If it `is_compiled`, the first feed of a stream decides which kernels serve them all.
    A model that is split has no one `plan`.
    """

    info: ModelInfo
    feeds_at_once: int = 1
    plan: Plan | None = None

    @property
    def is_compiled(self) -> bool:
        return self.plan is None or bool(self.plan.regions)

    @property
    def rows_independent(self) -> bool:
        """Whether it is one compiled region, which proves that the rows of axis 0 never mix."""
        return self.plan is not None and self.plan.rows_independent

    def mixes_rows(self, outputs: Iterable[str]) -> str | None:
        """Why rows that share a feed might change each other's outputs, if they might."""
        if self.rows_independent:  # The plan's own proof costs nothing.
            return None
        return next(filter(None, (self.info.proofs[name].mixes_rows for name in outputs)), None)

    def reads_padding(self, outputs: Iterable[str]) -> str | None:
        """Why padding might change these outputs, if it might."""
        return next(filter(None, (self.info.proofs[name].reads_padding for name in outputs)), None)

    def footprint(self) -> tuple[float, float]:
        """Where `rows_independent`: the bytes of the weights, and those that one row takes."""
        assert self.plan
        [region] = self.plan.regions
        assert isinstance(region, CompiledRegion) and region.batch
        weights = row = 0.0
        for buffer in region.buffers:
            is_known = symbols_of(buffer.bytes) <= {region.batch}
            size = evaluate(buffer.bytes, {region.batch: 1}) if is_known else math.inf
            if buffer.kind == "constant":
                weights += size
            else:
                row += size
        return weights, row
