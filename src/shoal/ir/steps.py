"""What a compiled region is made of: operations, the steps that call them, and their buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from shoal.base.sizes import Dim, Shape, evaluate, product
from shoal.ir.attributes import Activation, ForestLayout, Packing, RecurrentLayout, Span
from shoal.ir.parts import parts_of, with_parts
from shoal.model.reading import limits

T = TypeVar("T")
Op = TypeVar("Op", bound="Operation")

DRIFTING_SUM = limits.DRIFTING_SUM


class OutsidePlan(Exception):
    """A feed breaks one of the plan's assumptions. The model itself may still define a result."""


class GaveUp(OutsidePlan):
    """A kernel has met a value that it leaves to ONNX Runtime."""


@dataclass(frozen=True)
class Access:
    """Element (i, j, ...) lies at `offset + i·strides[0] + j·strides[1] + ...` in a buffer.

    A float32 constant with a `storage` lies there in that 16-bit format (see `storage`).
    """

    buffer: int | None
    offset: Dim
    strides: Shape
    storage: str = ""


@dataclass(frozen=True)
class Term:
    """One line of a formula. `args` are positions of earlier lines.

    literal   `value`, kept as text because NaN equals nothing
    given     a literal that each step has its own of: the offset of `access` holds its bits
    index     the position that `access` gives, as a number, moved along `gathers` as a load is
    load      the element at `access`, moved along `gathers` by one checked index in each arg
    result    what the operation around the formula has computed
    others    see `folding.ELEMENTWISE`
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    value: str = ""
    access: Access | None = None
    gathers: tuple[tuple[Dim, Dim], ...] = ()  # (stride, number of positions)


# An elementwise computation whose value is its last term's.
Formula = tuple[Term, ...]


@dataclass(frozen=True)
class Operation:
    """What one kernel computes. All but the last `core` axes of `shape` are independent rows.

    `extremes` are two floats, a least and a greatest, which widen to hold all that is written.
    """

    core: ClassVar[int] = 1
    shape: Shape
    out: Access
    extremes: Access | None = field(default=None, kw_only=True)

    @property
    def written(self) -> Dim:
        """How many elements it writes."""
        return product(self.shape)


@dataclass(frozen=True)
class Map(Operation):
    """out = formula."""

    core: ClassVar[int] = 0
    formula: Formula


@dataclass(frozen=True)
class Random(Operation):
    """out = numbers that are uniform between 0 and 1, and new in every run."""


@dataclass(frozen=True)
class Scatter(Operation):
    """out, moved on by `shift` elements, = formula, in order. The rest of its buffer stays.

    Unless `combine` is "none", it is the elementwise function that joins the old and new values.
    """

    core: ClassVar[int] = 0
    formula: Formula
    shift: Formula
    combine: str


@dataclass(frozen=True)
class Reduce(Operation):
    """out = the sum, max or min of formula along the last axis."""

    formula: Formula
    kind: str

    @property
    def written(self) -> Dim:
        return product((*self.shape[: -self.core], *self.shape[len(self.shape) + 1 - self.core :]))


@dataclass(frozen=True)
class ReduceColumns(Reduce):
    """The same along the last axis but one, so that vectors still run along the last."""

    core: ClassVar[int] = 2


@dataclass(frozen=True)
class CumSum(Operation):
    """out = the running sum of formula along the last axis."""

    formula: Formula


@dataclass(frozen=True)
class Top(Operation):
    """out = where along the last axis formula has its `count` largest or smallest, best first."""

    formula: Formula
    count: Dim
    largest: bool

    @property
    def written(self) -> Dim:
        return product(self.shape[:-1]) * self.count


@dataclass(frozen=True)
class Norm(Operation):
    """out = epilogue(x / sqrt(mean(x²) + epsilon)), for x = formula, less its mean if `center`."""

    formula: Formula
    epilogue: Formula
    center: bool
    epsilon: float


@dataclass(frozen=True)
class Softmax(Operation):
    """out = epilogue(softmax(formula)).

    `zeros` says which rows get zeros: "never" any, those all at −∞ ("masked"), or all that
    would be "nan".
    """

    formula: Formula
    epilogue: Formula
    zeros: str


class Levels(NamedTuple):
    """Integer weights within `reach` of 0 if they are int8, or else of their column's middle."""

    dtype: str
    reach: int


# The arithmetics of quantised models: exact int32 sums of unsigned bytes times such weights.
INTEGER_WEIGHTS = {
    "u8s7": Levels("int8", 64),
    "u8s8": Levels("int8", 128),
    "u8u7": Levels("int16", 64),
    "u8u8": Levels("int16", 128),
}


@dataclass(frozen=True)
class Product(Operation):
    """out = epilogue(rows of `depth` numbers from a @ weights), computed in `arithmetic`.

    Each of the `groups` has an equal share of the channels of `a`, and of the weights' columns.
    An integer product has a `source` of bytes: a linear one's rows, in place of `a`, or the value
    of a convolution's padding. Its weights need room for `spills` (see `saturation`), if not 0.
    A product `skips_zeros` if its rows are one-hot or come from a ReLU, and its weights are finite.
    """

    depth: int
    a: Access
    weights: Access
    epilogue: Formula
    groups: int = field(default=1, kw_only=True)
    arithmetic: str = field(default="float32", kw_only=True)
    source: Formula = field(default=(), kw_only=True)
    spills: int = field(default=0, kw_only=True)
    skips_zeros: bool = field(default=False, kw_only=True)

    @property
    def is_integer(self) -> bool:
        return bool(self.source)

    @property
    def columns(self) -> int:
        """Of one group."""
        features = self.shape[-1]
        assert isinstance(features, int)
        return features // self.groups


@dataclass(frozen=True)
class Linear(Product):
    """The rows are those of `a`, which are evenly spaced and contiguous.

    Weights that suit Winograd's inner product come with its table (see `pairing`).
    """

    pairing: Access | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Conv(Product):
    """The rows are windows, padded with zeros, of batch × height × width × channels.

    The weights' depth runs over height, then width, then channels. If `rounding_shows` (see
    `rounding`), only the plain sum will do.
    """

    core: ClassVar[int] = 3
    spans: tuple[Span, Span]
    rounding_shows: bool = field(default=False, kw_only=True)

    @property
    def channels(self) -> int:
        """Of one group."""
        return self.depth // (self.spans[0].taps * self.spans[1].taps)

    @property
    def is_planar(self) -> bool:
        """Whether a window is read along the width, as in a model's input, not the channels."""
        return not self.is_integer and reads_planes(self.a, self.spans[1], self.channels)


def reads_planes(a: Access, across: Span, channels: int) -> bool:
    return a.strides[2] == 1 and across.dilation == 1 and channels < 8


@dataclass(frozen=True)
class Sliding(Operation):
    """out = epilogue(the "max" or "sum" of each channel's window), leaving padding out.

    With `weights`, which are taps × `group` × channels, the sum is a convolution in which each
    channel reads only those of its group. A group of 1 makes it depthwise.
    """

    core: ClassVar[int] = 3
    kind: str
    spans: tuple[Span, Span]
    a: Access
    weights: Access | None
    epilogue: Formula
    group: int = 1


@dataclass(frozen=True)
class PackedLinear(Operation):
    """out = epilogue(source @ table). If it `rounds_rows`, each of their blocks becomes bytes."""

    depth: int
    source: Formula
    table: Access
    packing: Packing
    rounds_rows: bool
    epilogue: Formula

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.packing.block)


@dataclass(frozen=True)
class MatMul(Operation):
    """out = epilogue(a @ b), for each index of the leading axes."""

    core: ClassVar[int] = 2
    depth: Dim
    a: Access
    b: Access
    epilogue: Formula


@dataclass(frozen=True)
class Attention(Operation):
    """out = softmax(scores(q @ k)) @ v, where `shape` is that of the scores."""

    core: ClassVar[int] = 2
    depth: Dim
    width: Dim
    q: Access
    k: Access
    v: Access
    scores: Formula
    zeros: str

    @property
    def written(self) -> Dim:
        return product(self.shape[:-1]) * self.width


@dataclass(frozen=True)
class Recurrent(Operation, RecurrentLayout):
    """An LSTM, GRU or RNN. `shape` is batch × (times + STATES) × directions × units.

    After the times come the last state, a spare one, and an LSTM's last cell. The units are
    `hidden` filled up to whole groups. `inputs` are batch × times × directions × (gates · units),
    and `table` is directions × groups × gates × (hidden weights and a bias) × GROUP. With
    `progress`, a counter that starts at 0, threads may share the work of one time.
    """

    core: ClassVar[int] = 3
    inputs: Access
    table: Access
    initial: tuple[Formula, ...]
    lengths: Formula
    progress: Access | None
    cell: str
    hidden: int
    backward: tuple[bool, ...]
    activations: tuple[Activation, ...]

    @property
    def gates(self) -> int:
        return self.GATES[self.cell]


@dataclass(frozen=True)
class Forest(Operation):
    """out = the trees' votes for each row of x and each target."""

    x: Access
    tables: Access
    layout: ForestLayout


@dataclass(frozen=True)
class Tensor:
    """A named tensor at a region's edge."""

    name: str
    dtype: str
    shape: Shape


@dataclass(frozen=True)
class Buffer:
    """Memory that steps use: an "input", "output" or "constant" by name, or "temporary"."""

    kind: str
    name: str
    dtype: str
    shape: Shape
    slot: int = -1  # Temporaries that are never alive together share one.

    @property
    def bytes(self) -> Dim:
        return product(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Step:
    """A call of `operations[operation]`, whose buffer i is `buffers[operands[i]]`.

    `sizes` are the values of the symbols that the operation leaves to its steps (see `templates`).
    """

    operation: int
    operands: tuple[int, ...]
    nodes: tuple[str, ...]
    sizes: tuple[tuple[str, Dim], ...] = ()


def longest_sum(piece: object, sizes: Mapping[str, int]) -> int:
    """The most terms that any one sum in a piece of a plan has, at these sizes."""
    return max((evaluate(length, sizes) for length in sum_lengths(piece)), default=0)


def sum_lengths(piece: object) -> set[Dim]:
    return {length for op in parts_of(piece, Operation) for length in _sum_lengths(op)}


def _sum_lengths(op: Operation) -> Shape:
    match op:
        case Attention():
            return op.depth, op.shape[-1]
        case Product(is_integer=False) | PackedLinear() | MatMul():
            return (op.depth,)
        case Reduce(kind="sum") | CumSum() | Norm() | Softmax():
            return (op.shape[-op.core],)
        case Sliding(kind="sum"):
            return (op.spans[0].taps * op.spans[1].taps * op.group,)
        case Forest():
            return (op.layout.trees,)
    return ()


def with_axes(op: Op, order: Sequence[int]) -> Op:
    """The operation with its axes in this order."""

    def ordered(sizes: Shape) -> Shape:
        return tuple(sizes[axis] for axis in order)

    op = replace(op, shape=ordered(op.shape))
    return with_accesses(op, lambda x: replace(x, strides=ordered(x.strides)))


def with_accesses(value: T, change: Callable[[Access], Access]) -> T:
    return with_parts(value, Access, change)
