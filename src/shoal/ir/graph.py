"""The planner's own graph: a few primitives that every supported ONNX operator lowers to.

Nothing broadcasts implicitly, equal computations are one node, and constants fold as the graph
is built. That leaves patterns few spellings to know.

    input, const, iota, random           sources; a const of dtype object holds symbolic sizes
    reshape, transpose, expand, slice    views
    concat, take, scatter, copy          copies
    append                               an input's first entries, and more that are written there
    add, exp, where, cast, ...           elementwise, listed in `folding.ELEMENTWISE`
    reduce, cumsum, norm, softmax        along one axis; all but reduce along the last
    top                                  the positions of the best few along the last axis
    extremes                             the least and the greatest of a tensor and 0
    forest                               the votes of decision trees
    recurrent                            the states of an LSTM, GRU or RNN over time
    matmul                               equal batch axes, or a constant matrix on the right
    packed                               a matmul by weights of a few bits
    conv, sliding                        over windows of batch × height × width × channels

A matmul or conv of bytes and integer weights gives int32; such a conv's third input is its padding.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.base.sizes import Dim, Polynomial, Shape, at_most, name_of, product
from shoal.ir import folding
from shoal.ir.guards import Guard, factors_of, is_modest

VIEWS = frozenset({"reshape", "transpose", "expand", "slice"})
WINDOWS = frozenset({"conv", "sliding"})
DTYPES = frozenset({"float32", "float64", "int64", "int32", "bool"})
# These are only moved, converted, or multiplied by weights.
NARROW = frozenset({"uint8", "int8", "int16", "float16"})
_ON_NARROW = VIEWS | {"input", "concat", "take", "scatter", "matmul", "conv"} | folding.CONVERSIONS
_ON_NARROW |= {"copy", "append"}
_ON_EMPTY = VIEWS | {"concat", "take", *folding.ELEMENTWISE}
# The others are approximated only to float32's digits, or have kernels only for that.
_ON_DOUBLES = VIEWS | {"input", "concat", "take", "reduce", "forest", *folding.PREDICATES}
_ON_DOUBLES |= {"add", "sub", "mul", "div", "pow", "min", "max", "neg", "abs", "floor", "ceil"}
_ON_DOUBLES |= {"sqrt", "exp", "log", "sigmoid", "where", "cast"}
_MOST_POSITIONS = 1 << 16
_MOST_FOLDED = 1 << 24


class NoKernel(Exception):
    """shoal has no kernel for this, so ONNX Runtime will run it."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoKernel(otherwise)


@dataclass(eq=False, repr=False)
class Node:
    op: str
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: str
    attributes: Mapping[str, Any]
    array: NDArray[Any] | None = None
    # The ONNX nodes, by position, whose result this is.
    origins: set[int] = field(default_factory=set)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def parts_by_start(self) -> dict[Dim, Node]:
        """Of a concat."""
        lengths = (part.shape[self.attributes["axis"]] for part in self.inputs)
        return dict(zip(accumulate(lengths, initial=0), self.inputs, strict=False))

    def known(self) -> NDArray[Any] | None:
        """The value, if it is a constant or a constant repeated to a fixed shape."""
        if self.op == "expand" and self.inputs[0].array is not None and is_static(self.shape):
            return np.broadcast_to(self.inputs[0].array, static(self.shape))
        return self.array

    def scalar(self) -> Any:
        """The one number that fills this node, or None."""
        array = (self.inputs[0] if self.op == "expand" else self).array
        return array.item() if array is not None and array.size == 1 else None


def is_static(shape: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Polynomial) for dim in shape)


def static(shape: Sequence[Dim]) -> tuple[int, ...]:
    require(is_static(shape), "a size that must be fixed is symbolic")
    return tuple(dim for dim in shape if not isinstance(dim, Polynomial))


def replaced(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


class Graph:
    """Builds nodes, and collects the guards under which they equal the model."""

    def __init__(self) -> None:
        self.guards: dict[tuple[Dim, str, Dim], Guard] = {}
        self.reason = ""
        self._nodes: dict[object, Node] = {}

    def assume_equal(self, left: Dim, right: Dim) -> None:
        if left != right:
            require(not is_static([left - right]), f"sizes {left} and {right} differ")
            self.guards.setdefault((left, "==", right), Guard(left, "==", right, self.reason))

    def assume_at_most(self, left: Dim, right: Dim) -> None:
        if not at_most(left, right):
            require(not at_most(right + 1, left), f"{left} exceeds {right}")
            # That a product is not 0 is said of each factor, so that the batch stands alone.
            factors = factors_of(right + 1 - left)
            is_product = factors != [right + 1 - left] or name_of(factors[0])
            for low, high in [(1, x) for x in factors] if is_product else [(left, right)]:
                self.guards.setdefault((low, "<=", high), Guard(low, "<=", high, self.reason))

    def assume_broadcasts(self, shape: Shape, to: Shape) -> None:
        require(len(shape) <= len(to), "too many axes to broadcast")
        for have, want in zip(shape[::-1], to[::-1], strict=False):
            if have != 1:
                self.assume_equal(have, want)

    def node(
        self, op: str, inputs: Sequence[Node], shape: Shape, dtype: str, **attributes: Any
    ) -> Node:
        allowed = DTYPES | NARROW if op in _ON_NARROW else DTYPES
        dtypes = {dtype, *(x.dtype for x in inputs)}
        if "float64" in dtypes:
            allowed = DTYPES if op in _ON_DOUBLES else frozenset()
        require(allowed >= dtypes, "element type")
        is_empty = any(0 in x.shape for x in inputs)
        require(not is_empty or op in _ON_EMPTY, "a tensor that is always empty")
        require(all(map(is_modest, shape)), "a size that is too intricate")
        key = (op, tuple(inputs), shape, dtype, tuple(sorted(attributes.items())))
        return self._nodes.setdefault(key, Node(op, tuple(inputs), shape, dtype, attributes))

    def const(self, value: Any, dtype: str | None = None) -> Node:
        array = np.asarray(value)
        dtype = dtype or ("int64" if array.dtype == object else array.dtype.name)
        if array.dtype != object or is_static(array.flat):
            array = array.astype(dtype, copy=False)
        node = Node("const", (), array.shape, dtype, {}, array)
        if array.size > folding.MAX_SIZES:
            return node
        content = tuple(array.flat) if array.dtype == object else array.tobytes()
        return self._nodes.setdefault((array.shape, dtype, content), node)

    def full(self, shape: Shape, value: Any, dtype: str) -> Node:
        return self.expand(self.const(value, dtype), shape)

    def size(self, dim: Dim) -> Node:
        return self.const(np.array(dim, object))

    def float_size(self, dim: Dim) -> Node:
        return self.map("cast", self.size(dim), dtype="float32")

    def positions(self, count: Dim) -> Node:
        """0, 1, 2 and so on: a constant where it can be, so that what follows from it folds."""
        if isinstance(count, int) and count <= _MOST_POSITIONS:
            return self.const(np.arange(count))
        return self.iota((count,), 0)

    def iota(self, shape: Shape, axis: int) -> Node:
        """Each element's own position along `axis`."""
        line = self.node("iota", (), (shape[axis],), "int64")
        return self.expand(
            self.reshape(line, replaced((1,) * len(shape), axis, shape[axis])), shape
        )

    def reshape(self, x: Node, shape: Shape) -> Node:
        if shape == x.shape:
            return x
        self.assume_equal(product(x.shape), product(shape))
        if x.array is not None:
            return self.const(folding.reshaped(x.array, static(shape)), x.dtype)
        if x.scalar() is not None:
            return self.full(shape, x.scalar(), x.dtype)
        if x.op == "reshape":
            return self.reshape(x.inputs[0], shape)
        return self.node("reshape", [x], shape, x.dtype)

    def transpose(self, x: Node, perm: Sequence[int]) -> Node:
        require(sorted(perm) == list(range(x.rank)), "not a permutation")
        shape = tuple(x.shape[axis] for axis in perm)
        moved = next((i for i, axis in enumerate(perm) if i != axis), None)
        if moved is None:
            return x
        if x.array is not None:
            return self.const(x.array.transpose(perm), x.dtype)
        if x.op == "transpose":
            return self.transpose(x.inputs[0], [x.attributes["perm"][axis] for axis in perm])
        if x.op == "reshape" and x.inputs[0].shape[moved - x.rank :] == x.shape[moved:]:
            # Exporters merge batch axes around a transpose; moved outside, the reshapes cancel.
            extra = x.inputs[0].rank - x.rank
            inner = [*range(moved + extra), *(axis + extra for axis in perm[moved:])]
            return self.reshape(self.transpose(x.inputs[0], inner), shape)
        return self.node("transpose", [x], shape, x.dtype, perm=tuple(perm))

    def move_axis(self, x: Node, source: int, target: int) -> Node:
        perm = [axis for axis in range(x.rank) if axis != source % x.rank]
        perm.insert(target % x.rank, source % x.rank)
        return self.transpose(x, perm)

    def expand(self, x: Node, shape: Shape) -> Node:
        """Broadcast to exactly `shape`."""
        if x.shape == shape:
            return x
        self.assume_broadcasts(x.shape, shape)
        x = x.inputs[0] if x.op == "expand" else x
        x = self.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
        for axis, want in enumerate(shape):
            if x.shape[axis] != 1:  # The same size, perhaps under another name.
                x = self.slice(x, axis, 0, want)
        return x if x.shape == shape else self.node("expand", [x], shape, x.dtype)

    def slice(self, x: Node, axis: int, start: Dim, length: Dim, step: int = 1) -> Node:
        """The caller has made sure that the range lies inside the axis."""
        shape = replaced(x.shape, axis, length)
        if (start, shape, step) == (0, x.shape, 1):
            return x
        if x.array is not None and is_static([start, length]):
            first, count = static([start, length])
            return self.const(x.array.take(first + step * np.arange(count), axis), x.dtype)
        if x.op == "concat" and (step, axis) == (1, x.attributes["axis"]):
            part = x.parts_by_start.get(start)
            if part and part.shape == shape:
                return part
        return self.node("slice", [x], shape, x.dtype, axis=axis, start=start, step=step)

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        first = parts[0]
        require(all((x.rank, x.dtype) == (first.rank, first.dtype) for x in parts), "unlike parts")
        arrays = [x.known() for x in parts]
        if all(array is not None for array in arrays):
            return self.const(np.concatenate(arrays, axis), first.dtype)  # type: ignore[arg-type]
        for x in parts:
            for have, want in zip(
                replaced(x.shape, axis, 0), replaced(first.shape, axis, 0), strict=True
            ):
                self.assume_equal(have, want)
        parts = [x for x in parts if x.shape[axis] != 0] or [first]
        parts = [self.expand(x, replaced(first.shape, axis, x.shape[axis])) for x in parts]
        shape = replaced(first.shape, axis, sum(x.shape[axis] for x in parts))
        return (
            parts[0]
            if len(parts) == 1
            else self.node("concat", parts, shape, first.dtype, axis=axis)
        )

    def take(self, data: Node, shape: Shape, coordinates: Sequence[int | Node]) -> Node:
        """For each axis of `data`: the result's axis that runs along it, or a tensor of indices."""
        axes, indices = self._indexed(data, shape, coordinates)
        return self.node("take", [data, *indices], shape, data.dtype, axes=axes)

    def scatter(
        self, data: Node, updates: Node, coordinates: Sequence[int | Node], combine: str = "none"
    ) -> Node:
        """`data` with each update written, in order, where `take` would read it from."""
        require(data.dtype == updates.dtype, "operands of unlike types")
        axes, indices = self._indexed(data, updates.shape, coordinates)
        inputs = [data, updates, *indices]
        return self.node("scatter", inputs, data.shape, data.dtype, axes=axes, combine=combine)

    def _indexed(
        self, data: Node, shape: Shape, coordinates: Sequence[int | Node]
    ) -> tuple[tuple[int | None, ...], list[Node]]:
        axes = tuple(c if isinstance(c, int) else None for c in coordinates)
        indices = [self.expand(c, shape) for c in coordinates if isinstance(c, Node)]
        require(all(x.dtype in ("int32", "int64") for x in indices), "indices must be integers")
        for size, axis in zip(data.shape, axes, strict=True):
            # A wild index is reported, and stands for 0 meanwhile. Without indices none is wild.
            if axis is None and size not in shape:
                self.assume_at_most(1, size)
        return axes, indices

    def broadcast(self, *shapes: Shape) -> Shape:
        """The common shape. Unlike symbols are assumed equal, which `expand` then guards."""
        if len(set(shapes)) == 1:
            return shapes[0]
        rank = max(map(len, shapes))
        padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
        # A fixed size says more than a symbol, and anything says more than 1.
        return tuple(
            max(dims, key=lambda dim: (dim != 1, is_static([dim])))
            for dims in zip(*padded, strict=True)
        )

    def map(self, op: str, *operands: Node | float, dtype: str | None = None) -> Node:
        """An elementwise operation. A plain number takes the type of the last node given."""
        like = [x for x in operands if isinstance(x, Node)][-1]
        nodes = [x if isinstance(x, Node) else self.const(x, like.dtype) for x in operands]
        values = nodes[1:] if op == "where" else nodes
        require(all(x.dtype == like.dtype for x in values), "operands of unlike types")
        dtype = dtype or ("bool" if op in folding.PREDICATES else like.dtype)
        if op == "cast" and dtype == like.dtype:
            return like
        shape = self.broadcast(*(x.shape for x in nodes))
        # Compute each distinct element once, and repeat the result.
        cores = [self._core(x, shape) for x in nodes]
        core = self.broadcast(*(x.shape for x in cores))
        arrays = [x.array for x in cores if x.array is not None]
        folded = folding.fold(op, arrays, dtype) if len(arrays) == len(cores) else None
        if folded is not None:
            return self.expand(self.const(folded, dtype), shape)
        simpler = self._simplify(op, cores)
        if simpler is None:
            simpler = self.node(op, [self.expand(x, core) for x in cores], core, dtype)
        return self.expand(simpler, shape)

    def checked(self, condition: Node, x: Node) -> Node:
        """`x`. A feed for which the condition fails anywhere runs on ONNX Runtime instead."""
        return self.map("where", self.map("insist", condition), x, 0)

    def _core(self, x: Node, shape: Shape) -> Node:
        """`x` without the repetition that broadcasting it to `shape` adds."""
        if x.array is not None and is_static(shape):
            self.assume_broadcasts(x.shape, shape)
            return x
        full = self.expand(x, shape)
        return full.inputs[0] if full.op == "expand" else full

    def _simplify(self, op: str, operands: Sequence[Node]) -> Node | None:
        """Exporters write conditions that always hold and scales of 1, which would cost copies."""
        if op in ("and", "mul"):
            for x, other in (operands, operands[::-1]):
                if x.scalar() == 1:
                    return other
        if op == "le" and operands[0].scalar() == 0 and source_of(operands[1]).op == "iota":
            return self.const(True)
        return None

    def reduce(self, kind: str, x: Node, axis: int) -> Node:
        """The sum, max or min along `axis`, which stays, with size 1."""
        if x.array is not None and x.array.size and x.array.dtype.kind in "if":
            return self.const(folding.reduced(kind, x.array, axis), x.dtype)
        if kind != "sum" and x.scalar() is not None and at_most(1, x.shape[axis]):
            return self.expand(unrepeated(x), replaced(x.shape, axis, 1))
        if kind == "sum" and x.dtype == "int64" and x.scalar() == 1:  # A mask that hides nothing.
            return self.expand(self.size(x.shape[axis]), replaced(x.shape, axis, 1))
        return self.node("reduce", [x], replaced(x.shape, axis, 1), x.dtype, kind=kind, axis=axis)

    def extremes(self, x: Node) -> Node:
        while x.op in ("reshape", "transpose"):
            x = x.inputs[0]
        return self.node("extremes", [x], (2,), x.dtype)

    def along(self, op: str, x: Node, axis: int, **attributes: Any) -> Node:
        """A cumsum, norm or softmax along any axis."""
        if op == "norm" and x.array is not None and x.array.size:
            return self.const(folding.normalised(x.array, axis, **attributes), x.dtype)
        x = self.move_axis(x, axis, -1)
        return self.move_axis(self.node(op, [x], x.shape, x.dtype, **attributes), -1, axis)

    def matmul(self, a: Node, b: Node) -> Node:
        depth, columns = b.shape[-2:]
        self.assume_equal(a.shape[-1], depth)
        is_weights = b.array is not None and b.rank == 2
        is_integer = is_weights and a.dtype == "uint8" and b.dtype in ("int8", "int16")
        require(is_integer or a.dtype == b.dtype == "float32", "element type")
        is_small = at_most(product(a.shape[:-1]) * columns, _MOST_FOLDED) and not is_integer
        if is_weights and is_small and a.array is not None and b.array is not None:
            with np.errstate(all="ignore"):  # As for the keys of relative positions.
                return self.const(np.matmul(a.array, b.array, dtype=np.float64), "float32")
        batch = self.broadcast(a.shape[:-2], b.shape[:-2])
        a = self.expand(a, (*batch, a.shape[-2], depth))
        b = b if is_weights else self.expand(b, (*batch, depth, columns))
        dtype = "int32" if is_integer else "float32"
        return self.node("matmul", [a, b], (*a.shape[:-1], columns), dtype)

    def rebuild(self, node: Node, inputs: Sequence[Node], shape: Shape | None = None) -> Node:
        """The same operation on other inputs."""
        shape = node.shape if shape is None else shape
        if (tuple(inputs), shape) == (node.inputs, node.shape):
            return node
        if node.op == "reshape":
            return self.reshape(inputs[0], shape)
        if node.op == "expand":
            return self.expand(inputs[0], shape)
        if node.op == "extremes":
            return self.extremes(inputs[0])
        if node.op == "transpose":
            return self.transpose(inputs[0], node.attributes["perm"])
        return self.node(node.op, inputs, shape, node.dtype, **node.attributes)


def source_of(node: Node) -> Node:
    """What a chain of views looks at."""
    while node.op in VIEWS:
        node = node.inputs[0]
    return node


def unrepeated(node: Node) -> Node:
    return node.inputs[0] if node.op == "expand" else node


def has_weights(node: Node) -> bool:
    return node.op == "matmul" and node.inputs[1].array is not None and node.inputs[1].rank == 2
