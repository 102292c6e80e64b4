"""A plan, as data. It holds no ONNX, so running a cached plan imports none.

A plan has one table of regions, so that tuning, a tolerance and a GPU can name any region by its
position. An If or a Loop holds blocks, which list the positions of the regions that they run.
"""

from dataclasses import dataclass

from shoal.base.sizes import Dim, Shape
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
class UncompiledRegion:
    """`expected` are the outputs whose types and shapes later regions count on.

    They are checked when the model runs, and that binds the symbols which are new in them.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    expected: tuple[Tensor, ...]
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class OrtRegion(UncompiledRegion):
    """Nodes left to ONNX Runtime, stored as a model under the digest `model`."""

    model: str


@dataclass(frozen=True)
class Known:
    """A tensor that planning worked out: the constant of that `digest`, or else these `sizes`."""

    dtype: str
    shape: tuple[int, ...]
    sizes: Shape = ()
    digest: str = ""


@dataclass(frozen=True)
class Knowns(UncompiledRegion):
    """Puts out `values`, for a region that cannot have them compiled in."""

    values: tuple[Known, ...]


@dataclass(frozen=True)
class Reading(UncompiledRegion):
    """Binds `symbols` to the integers in its input. Unless `signed`, they must be sizes."""

    symbols: tuple[str, ...]
    signed: bool


@dataclass(frozen=True)
class Selection(UncompiledRegion):
    """A NonZero, or a Compress along `axis`, which is None for the flattened input."""

    operator: str
    axis: int | None


@dataclass(frozen=True)
class Renaming(UncompiledRegion):
    """An Identity that needs no copy, since nothing else hands its input out."""


@dataclass(frozen=True)
class Block:
    """Regions in running order, which also see the values and sizes around the block.

    `inputs` are checked and bind their symbols first. `guards`, which no region checks, come last.
    """

    inputs: tuple[Tensor, ...]
    regions: tuple[int, ...]
    outputs: tuple[str, ...]
    guards: tuple[Guard, ...]


@dataclass(frozen=True)
class Branch(UncompiledRegion):
    """Runs one of two blocks. `test` is a condition on sizes, or names a tensor of one bool."""

    test: Guard | str
    then: Block
    otherwise: Block


@dataclass(frozen=True)
class SlicedTensor:
    """A tensor that a loop reads or writes a slice at a time."""

    name: str
    axis: int = 0
    backwards: bool = False


@dataclass(frozen=True)
class Loop(UncompiledRegion):
    """Repeats `body` while a condition holds, at most `count` times, or once for each slice.

    The body knows the turn's number as `counter`, and the current values of what starts as
    `initial` and the slices of `sliced` by the names in `parameters`. It puts out the next values,
    a slice of each of `stacked`, and last, if it `may_stop`, the next `condition`.
    If it `is_steady`, it is one compiled region whose sizes never change, and repeats natively.
    """

    count: str | None
    condition: str | None
    counter: Tensor
    initial: tuple[str, ...]
    sliced: tuple[SlicedTensor, ...]
    parameters: tuple[str, ...]
    stacked: tuple[SlicedTensor, ...]
    body: Block
    may_stop: bool
    is_steady: bool


Region = CompiledRegion | UncompiledRegion


def blocks_of(region: Region) -> tuple[Block, ...]:
    if isinstance(region, Branch):
        return region.then, region.otherwise
    return (region.body,) if isinstance(region, Loop) else ()


@dataclass(frozen=True)
class Plan:
    """With no regions, ONNX Runtime runs the whole model. `inputs` and `guards` are as a block's.

    A model that `is_quantised` rounds to bytes or float16 on the way. One such rounding that falls
    the other way spreads, so two right answers can differ by far more than float32's error.
    """

    inputs: tuple[Tensor, ...]
    regions: tuple[Region, ...]
    notes: tuple[str, ...]  # why nodes were left to ONNX Runtime
    is_quantised: bool = False
    guards: tuple[Guard, ...] = ()

    @property
    def blocks(self) -> list[Block]:
        """All but the `main` one."""
        return [block for region in self.regions for block in blocks_of(region)]

    @property
    def main(self) -> Block:
        """The regions that no other holds."""
        held = {i for block in self.blocks for i in block.regions}
        own = tuple(i for i in range(len(self.regions)) if i not in held)
        return Block(self.inputs, own, (), self.guards)

    @property
    def bound(self) -> list[str]:
        """The tensors that any block checks on entry. Those of a feed are all that it uses."""
        inner = (tensor for block in self.blocks for tensor in block.inputs)
        return list(dict.fromkeys(tensor.name for tensor in (*self.inputs, *inner)))

    @property
    def rows_independent(self) -> bool:
        first = self.regions[0] if len(self.regions) == 1 else None
        return isinstance(first, CompiledRegion) and first.batch is not None
