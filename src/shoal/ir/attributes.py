"""What primitives and steps both describe themselves with.

Operators' rules need these, and `steps` is too slow to import for a command that plans nothing.
"""

from dataclasses import dataclass
from typing import ClassVar

from shoal.base.sizes import Dim

# Added one by one in float32, this many equal terms stay within 1e-4. More are a long sum.
LONGEST_SUM = 4096
# A function's name, and a hard sigmoid's slope and offset.
Activation = tuple[str, float, float]
# A byte holds a rank among this many thresholds, and a rank above all for NaN.
RANKS = 254
SCALE_WORDS = 32 + 256
# For Winograd's inner product (see `pairing`): by phase, the sign of each pair in a period of the
# depth. A pair with 0 is multiplied as it is.
SIGNS = ((0, 1, 0, -1), (1, 0, -1, 0))
PERIOD = 8


@dataclass(frozen=True)
class Span:
    """Windows along an axis of `size`. Tap t of window i reads i·stride + t·dilation − pad."""

    size: Dim
    taps: int
    stride: int
    dilation: int
    pad: Dim

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Packing:
    """Weights of `bits` bits, with a scale for each `block` of the depth. See `packing`."""

    GROUP: ClassVar[int] = 16
    bits: int
    block: int
    has_zeros: bool  # If not, 0 is the middle level.

    @property
    def lines(self) -> int:
        return 1 + self.has_zeros + self.block * self.bits // 32


@dataclass(frozen=True)
class ForestLayout:
    """The sizes of a forest's tables, and the word at which each starts. See `forest_tables`."""

    trees: int
    columns: int
    width: int
    depth: int
    combine: str
    scales: int  # 0 if the forest cannot be swept
    moves: int
    starts: tuple[int, ...]
    dtype: str = "float32"  # Of the features and the votes. A word is as wide.


class RecurrentLayout:
    """The fixed sizes in the tensors of a `steps.Recurrent`."""

    STATES: ClassVar[int] = 3
    GROUP: ClassVar[int] = 16
    GATES: ClassVar[dict[str, int]] = {"rnn": 1, "gru": 3, "gru reset after": 3, "lstm": 4}
