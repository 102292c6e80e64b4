"""Weights in the order in which a linear kernel reads them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shoal.memory import allocate


@dataclass(frozen=True)
class Packed:
    """A matrix as panels × depth × width, the last panel padded with zeros."""

    panels: NDArray[np.float32]
    columns: int

    def unpacked(self) -> NDArray[np.float32]:
        return self.panels.transpose(1, 0, 2).reshape(self.panels.shape[1], -1)[:, : self.columns]


def pack_all(
    names: Sequence[str],
    shape: tuple[int, int],
    width: int,
    read: Callable[[str], NDArray[np.float32]],
) -> dict[str, Packed]:
    """Pack matrices of one shape into one block, so that they can share huge pages."""
    depth, columns = shape
    whole, rest = divmod(columns, width)
    layout = (len(names), whole + bool(rest), depth, width)
    block = allocate(4 * int(np.prod(layout))).view(np.float32).reshape(layout)
    for name, panels in zip(names, block, strict=True):
        matrix = read(name)
        panels[:whole] = matrix[:, : whole * width].reshape(depth, whole, width).transpose(1, 0, 2)
        if rest:
            panels[whole] = np.pad(matrix[:, whole * width :], ((0, 0), (0, width - rest)))
    return {name: Packed(panels, columns) for name, panels in zip(names, block, strict=True)}
