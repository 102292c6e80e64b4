"""One member's graph while it is written: nodes and exchanges, and what is known of its values."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from shoal.base.sizes import Size, terms_of
from shoal.model import types
from shoal.model.graph.view import OnnxNode
from shoal.model.graph.writer import NodeWriter
from shoal.model.inference.facts import Fact
from shoal.model.reading import tensors
from shoal.model.shards.cuts import Cut
from shoal.sharding.split.graph import UnsplitGraph
from shoal.sharding.split.program import Exchange


class MemberNode(OnnxNode):
    """A node that `repeats` follows from weights and sizes, and runs wherever it is needed."""

    repeats = False

    @property
    def makes(self) -> list[str]:
        """Its outputs, but for those that are left out."""
        return [name for name in self.outputs if name]


class MemberGraph(NodeWriter):
    """`weights` are the model's weights and their cuts, by their names here. `constants` are new.

    No segment should have more than `segment_bytes` of weights. A node that is added gives sizes,
    unless it writes `into` a name that is declared otherwise.
    """

    def __init__(self, unsplit: UnsplitGraph, rank: int, segment_bytes: int) -> None:
        super().__init__(lambda _: self.declare(Fact(None, "tensor(int64)")), unsplit.opset)
        self.unsplit, self.rank, self.segment_bytes = unsplit, rank, segment_bytes
        self.steps: list[MemberNode | Exchange] = []
        self.makers: dict[str, MemberNode] = {}
        self.weights: dict[str, tuple[str, Cut | None]] = {x: (x, None) for x in unsplit.weights}
        self.constants: dict[str, onnx.TensorProto] = {}
        self._facts: dict[str, Fact] = {}
        self._sizes: dict[Size, str] = {}
        self._numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def fact(self, name: str) -> Fact:
        return self._facts.get(name) or self.unsplit.fact(name)

    def bytes(self, weight: str) -> int:
        fact = self.fact(weight)
        return tensors.byte_size(types.element_of(fact.type), fact.shape or ())

    def is_repeated(self, name: str) -> bool:
        """Whether any segment can have the value without being fed it."""
        maker = self.makers.get(name)
        return maker.repeats if maker else name in self.weights or name in self.constants

    def declare(self, fact: Fact, stem: str = "") -> str:
        """A new name. They are numbered by stem, so a value's parts are named alike everywhere."""
        names = (f"{stem}#{number}" for number in self._numbers[stem])
        taken = (self.unsplit.producer, self.unsplit.weights, self.unsplit.fed)
        name = next(name for name in names if not any(name in each for each in taken))
        self._facts[name] = fact
        return name

    def append(self, node: onnx.NodeProto, may_repeat: bool = True) -> None:
        self.steps.append(step := MemberNode(node))
        measures_input = step.op == "Shape" and step.reads[0] in self.unsplit.fed
        step.repeats = measures_input or (may_repeat and all(map(self.is_repeated, step.reads)))
        self.makers |= dict.fromkeys(step.makes, step)

    def constant(self, array: NDArray[Any]) -> str:
        name = self.declare(Fact())
        self.constants[name] = numpy_helper.from_array(array, name)
        return name

    def vector(self, dims: Sequence[Size | str]) -> str:
        """A tensor of sizes. Each is a polynomial, or the name of a tensor of one element."""
        if all(isinstance(dim, int) for dim in dims):
            return self.name_of(dims)
        parts = [dim if isinstance(dim, str) else self._size(dim) for dim in dims]
        return self.add("Concat", *parts, axis=0)

    def element(self, vector: str, place: int) -> str:
        return self.add("Gather", vector, [place])

    def _size(self, size: Size) -> str:
        if size not in self._sizes:
            terms = []
            for monomial, factor in terms_of(size):
                places = (self.unsplit.symbols[atom.args[0]] for atom in monomial)
                factors = [self.element(self.add("Shape", name), axis) for name, axis in places]
                factors += [self.vector([factor])] if factor != 1 or not factors else []
                terms.append(reduce(lambda a, b: self.add("Mul", a, b), factors))
            self._sizes[size] = reduce(lambda a, b: self.add("Add", a, b), terms)
        return self._sizes[size]
