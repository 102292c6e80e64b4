"""Tensors that are still formulas, and how one comes to lie in memory."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from shoal.base.sizes import Shape, product
from shoal.ir import steps
from shoal.ir.graph import Node
from shoal.ir.parts import parts_of
from shoal.ir.steps import Access, Buffer, Formula, Operation
from shoal.plan.scheduling import formulas
from shoal.plan.scheduling.formulas import contiguous, load, plain

# The operations that have an epilogue.
Pending = (
    steps.Product | steps.PackedLinear | steps.Sliding | steps.MatMul | steps.Norm | steps.Softmax
)


@dataclass(frozen=True)
class Lazy:
    """A tensor not yet computed: a formula, over the result of `pending` if there is one."""

    shape: Shape
    formula: Formula
    pending: Pending | None = None
    # For a pending softmax: the product that its formula reads.
    scores: steps.MatMul | None = None
    origins: frozenset[int] = frozenset()

    @property
    def dtype(self) -> str:
        return self.formula[-1].dtype


class LazyValues:
    """Holds `calls`, each an operation and the ONNX nodes that end in it, and their `buffers`."""

    def __init__(self) -> None:
        self.calls: list[tuple[Operation, frozenset[int]]] = []
        self.buffers: list[Buffer] = []
        self._values: dict[Node, Lazy] = {}
        self._times_stored = Counter[int]()  # By the id of a pending operation.

    def _output(self, name: str, value: Lazy) -> None:
        access = plain(value.formula)
        if access is None or not self._fills_temporary(access, value.shape):
            access = self._access(self._store(value))
        assert access.buffer is not None
        self.buffers[access.buffer] = Buffer("output", name, value.dtype, value.shape)

    def _fills_temporary(self, access: Access, shape: Shape) -> bool:
        assert access.buffer is not None
        buffer = self.buffers[access.buffer]
        same_size = product(buffer.shape) == product(shape)
        return (
            buffer.kind == "temporary" and same_size and access == contiguous(access.buffer, shape)
        )

    def _whole(self, buffer: Buffer) -> Lazy:
        self.buffers.append(buffer)
        return Lazy(
            buffer.shape, load(contiguous(len(self.buffers) - 1, buffer.shape), buffer.dtype)
        )

    def _store(self, value: Lazy) -> Lazy:
        """Compute the value into a new buffer."""
        pending = value.pending
        result = self._whole(Buffer("temporary", "", value.dtype, value.shape))
        if pending is None:
            operation: Operation = steps.Map(value.shape, self._access(result), value.formula)
        else:
            self._times_stored[id(pending)] += 1
            if value.scores and isinstance(pending, steps.Softmax):  # No attention after all.
                scores = self._store(Lazy(pending.shape, pending.formula, value.scores))
                pending = replace(pending, formula=scores.formula)
            out = contiguous(self._access(result).buffer, pending.shape)
            operation = replace(
                pending, out=out, epilogue=self._reshaped(value, pending.shape).formula
            )
        self.calls.append((operation, value.origins))
        return result

    def _stored(self, node: Node) -> Lazy:
        """The node as a plain view of memory."""
        if plain(self._values[node].formula) is None:
            self._values[node] = self._store(self._values[node])
        return self._values[node]

    def _settled(self, node: Node) -> Lazy:
        """The node as a formula that waits for no other operation."""
        return self._stored(node) if self._values[node].pending else self._values[node]

    def _cheap(self, value: Lazy) -> Lazy:
        """The value in a form that costs nothing to use again."""
        return value if len(value.formula) == 1 and not value.pending else self._store(value)

    def _try_reshape(self, value: Lazy, shape: Shape) -> Lazy | None:
        accesses = parts_of(value.formula, Access)
        fits = all(formulas.reshaped(access, value.shape, shape) for access in accesses)
        return self._reshaped(value, shape) if fits or value.pending else None

    def _reshaped(self, value: Lazy, shape: Shape) -> Lazy:
        """The value under another shape, copying any operand that strides cannot follow."""
        lines: list[Formula] = []
        for term in value.formula:
            line = formulas.apply(term, [lines[arg] for arg in term.args])
            if term.access:
                access = formulas.reshaped(term.access, value.shape, shape)
                if access:
                    line = (*line[:-1], replace(line[-1], access=access))
                else:
                    copy = self._access(
                        self._store(Lazy(value.shape, formulas.up_to(value.formula, term)))
                    )
                    line = load(contiguous(copy.buffer, shape), term.dtype)
            lines.append(line)
        return replace(value, shape=shape, formula=lines[-1])

    @staticmethod
    def _access(value: Lazy) -> Access:
        access = plain(value.formula)
        assert access is not None
        return access
