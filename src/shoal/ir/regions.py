"""A plan, as data. It holds no ONNX, so running a cached plan imports none."""

from dataclasses import dataclass

from shoal.base.sizes import Dim
from shoal.ir.guards import Guard
from shoal.ir.steps import Buffer, Operation, Step, Tensor


@dataclass(frozen=True)
class CompiledRegion:
    """Steps on generated kernels. `batch` is the symbol along which they treat rows separately."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    guards: tuple[Guard, ...]
    operations: tuple[Operation, ...]
    steps: tuple[Step, ...]
    buffers: tuple[Buffer, ...]
    slots: tuple[Dim, ...]  # bytes
    batch: str | None


@dataclass(frozen=True)
class OrtRegion:
    """Nodes left to ONNX Runtime, stored as a model under the digest `model`.

    `expected` are the outputs whose types and shapes later regions count on.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    expected: tuple[Tensor, ...]
    model: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    """Regions in running order. With none, ONNX Runtime runs the whole model.

    A model that `is_quantised` rounds to bytes or float16 on the way. One such rounding that falls
    the other way spreads, so two right answers can differ by far more than float32's error.
    """

    inputs: tuple[Tensor, ...]
    regions: tuple[CompiledRegion | OrtRegion, ...]
    notes: tuple[str, ...]  # why nodes were left to ONNX Runtime
    is_quantised: bool = False

    @property
    def rows_independent(self) -> bool:
        first = self.regions[0] if len(self.regions) == 1 else None
        return isinstance(first, CompiledRegion) and first.batch is not None
