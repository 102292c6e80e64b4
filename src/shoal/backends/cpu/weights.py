"""A region's constants in memory, with weights in the order in which their kernels read them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.kernels import Config
from shoal.backends.cpu.kernels.linear import Blocking
from shoal.memory import allocate
from shoal.plan.graph import static
from shoal.plan.steps import CompiledRegion, Linear

Reader = Callable[[str], NDArray[np.uint8]]


class Constants:
    """`arrays` by buffer. `source` reads bytes by name, or is another layout of the same ones.

    A product's weights are panels × depth × width, the last panel padded with zeros.
    """

    def __init__(
        self,
        region: CompiledRegion,
        configs: Sequence[Config],
        lanes: int,
        source: Reader | Constants,
    ) -> None:
        self._buffers = region.buffers
        self.arrays: dict[int, NDArray[Any]] = {}
        for number, (op, config) in enumerate(zip(region.operations, configs, strict=True)):
            if (
                isinstance(op, Linear)
                and isinstance(config, Blocking)
                and op.weights.buffer is not None
            ):
                steps = (step for step in region.steps if step.operation == number)
                indices = [step.operands[op.weights.buffer] for step in steps]
                self._pack(indices, config.vectors * lanes, source)
        for i, buffer in enumerate(region.buffers):
            if buffer.kind == "constant" and i not in self.arrays:
                shared = isinstance(source, Constants) and source.arrays
                self.arrays[i] = shared[i] if shared else self._read(i, source)

    def _pack(self, indices: Sequence[int], width: int, source: Reader | Constants) -> None:
        """Pack matrices of one shape into one block, so that they can share huge pages."""
        if isinstance(source, Constants) and source.arrays[indices[0]].shape[-1] == width:
            self.arrays |= {i: source.arrays[i] for i in indices}
            return
        distinct = {self._buffers[i].name: i for i in indices}  # Layers may share their weights.
        depth, columns = static(self._buffers[indices[0]].shape)
        whole, rest = divmod(columns, width)
        layout = (len(distinct), whole + bool(rest), depth, width)
        block = allocate(4 * math.prod(layout)).view(np.float32).reshape(layout)
        for i, panels in zip(distinct.values(), block, strict=True):
            matrix = self._read(i, source)
            panels[:whole] = matrix[:, : whole * width].reshape(depth, whole, width).swapaxes(0, 1)
            if rest:
                panels[whole] = np.pad(matrix[:, whole * width :], ((0, 0), (0, width - rest)))
        by_name = dict(zip(distinct, block, strict=True))
        self.arrays |= {i: by_name[self._buffers[i].name] for i in indices}

    def _read(self, i: int, source: Reader | Constants) -> NDArray[Any]:
        buffer = self._buffers[i]
        shape = static(buffer.shape)
        if isinstance(source, Constants):
            return source.arrays[i].swapaxes(0, 1).reshape(shape[0], -1)[:, : shape[1]]
        return source(buffer.name).view(buffer.dtype).reshape(shape)
