"""Lowers a whole graph once, to learn which nodes have kernels and what each value looks like.

Where a rule needs numbers that only the data can give, they become new symbols, and the graph gains
a node that reads them. Sizes after it are polynomials in those symbols, like any others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from shoal.base.sizes import Dim, name_of, product, symbols_of
from shoal.ir.call import Unread
from shoal.ir.folding import MAX_SIZES
from shoal.ir.graph import DTYPES, NARROW, Graph, Node, NoKernel, require, static
from shoal.ir.guards import Guard
from shoal.ir.parts import symbols_in
from shoal.ir.regions import Reading, UncompiledRegion
from shoal.ir.steps import Tensor
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.operators.movement.constants import constant
from shoal.plan.guesses import Guesses, detail, inferred
from shoal.plan.lowering import Lowering
from shoal.plan.scope import Scope, made_node, rewired

# A number is read as early as these allow, so that what is known beside it stays known.
_REARRANGING = ("Concat", "Unsqueeze", "Squeeze", "Reshape", "Transpose", "Slice", "Identity")
_WHOLE = ("int32", "int64", "bool")
_ARITHMETIC = ("Cast", "Add", "Sub", "Mul", "Div", "Equal", "Where")

# A node's outputs, which name it in any survey of its graph.
Key = tuple[str, ...]


@dataclass(frozen=True)
class Setting:
    """A graph, and what it sees: the `outer` values, and the inputs that its caller fixes.

    `assumed` are conditions on sizes that hold wherever this version of it runs.
    """

    graph: OnnxGraph
    lowering: Lowering
    outer: Survey | None = None
    parameters: Mapping[str, Tensor | Node] = field(default_factory=dict)
    assumed: tuple[Guard, ...] = ()


@dataclass(frozen=True)
class Hosted:
    """A node that is a region of its own, which still lacks `expected` and its blocks' plans.

    A loop's block gives its body's outputs in the order of `places`.
    """

    region: UncompiledRegion
    bodies: Sequence[Survey] = ()
    places: Sequence[int] = ()


class Survey(Scope):
    """Sorts nodes into `folded` at planning, `hosted`, `foreign` with a reason, and all others.

    `expected` are the guessed tensors that the plan counts on. `same` gives the symbol that stands
    for each of the inputs' sizes, where that is not its own.
    """

    def __init__(
        self,
        setting: Setting,
        declined: Collection[Key] = (),
        same: Mapping[str, Dim] | None = None,
    ) -> None:
        super().__init__(setting.graph)
        self.setting, self.g, self._declined = setting, Graph(), declined
        self.values: dict[str, Node] = {}
        self.folded: set[int] = set()
        self.hosted: dict[int, Hosted] = {}
        self.foreign: dict[int, str] = {}
        self.expected: dict[str, Tensor] = {}
        self.counts: dict[object, Dim] = {}  # of what a mask selects
        self.positions: dict[Node, str] = {}  # the first NonZero of each mask
        outer = setting.outer
        self.guesses: Guesses = Guesses(outer.guesses.dims if outer else {})
        for value in () if outer else self.graph.inputs:
            if value.name not in setting.parameters:
                self.guesses.note(value.name, value.type)
        self.guesses.dims |= same or {}
        for name, given in setting.parameters.items():
            if isinstance(given, Tensor):
                self.guesses.types[name] = self.guesses.spell(given.dtype, given.shape)
            else:
                self.values[name] = given
        if outer:
            self._capture(outer)
        self.inherited = set(self.g.guards)

    def run(self, host: Callable[[Survey, OnnxNode], bool]) -> Survey:
        """`host` says whether it has taken a node that has no rule, by `inline` or by `hold`."""
        while self.waiting:
            node = self.waiting.popleft()
            try:
                with self._undone_on_failure():
                    self._take(node, host)
            except NoKernel as reason:
                self.foreign[self.add(node)] = str(reason)
                self._guess(node)
        return self

    def hold(self, node: OnnxNode, hosted: Hosted, types: Iterable[onnx.TypeProto]) -> None:
        self.hosted[self.add(node)] = hosted
        for name, kind in zip(node.outputs, types, strict=False):
            self.guesses.note(name, kind)

    def with_nested(self) -> Iterator[Survey]:
        yield self
        for hosted in self.hosted.values():
            for body in hosted.bodies:
                yield from body.with_nested()

    def value(self, name: str) -> Node:
        if name in self.guesses.types:
            tensor = self.expected.get(name) or self._bindable(name)
            self.values[name] = self.g.node("input", (), tensor.shape, tensor.dtype, name=name)
            self.expected[name] = tensor
        elif name in self.weights and name not in self.values:
            self.values[name] = constant(self.g, self.setting.lowering.array(self.weights[name]))
        require(name in self.values, "an input of unknown type")
        return self.values[name]

    def is_constant(self, name: str) -> bool:
        is_lowered = name in self.values and name not in self.guesses.types
        return name in self.weights or (is_lowered and _is_known(self.values[name]))

    def type_of(self, name: str) -> onnx.TypeProto | None:
        if name in self.guesses.types:
            return self.guesses.types[name]
        if name in self.weights:
            tensor = self.weights[name]
            return helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        node = self.values.get(name)
        return self.guesses.spell(node.dtype, node.shape) if node else None

    def given(self) -> tuple[Tensor, ...]:
        """The expected tensors that come from outside, in the order of the graph's inputs."""
        names = dict.fromkeys([*(value.name for value in self.graph.inputs), *self.expected])
        return tuple(
            self.expected[x] for x in names if x in self.expected and x not in self.producer
        )

    def symbols_with(self, names: Iterable[str]) -> set[str]:
        """Those that are certain to be bound once these values are there."""
        certain = (x for x in names if x in self.expected or x not in self.guesses.types)
        nodes = (self.values[x] for x in certain if x in self.values)
        return set(symbols_in(tuple((x.shape, _sizes_in(x)) for x in nodes)))

    def _bindable(self, name: str) -> Tensor:
        """The guess, with a new symbol for each size whose own symbols nothing binds."""
        tensor = self.guesses.tensor(name)
        if all(isinstance(dim, int) or name_of(dim) for dim in tensor.shape):
            return tensor
        bound = self._bound_symbols()
        shape = [dim if name_of(dim) or bound >= symbols_of(dim) else None for dim in tensor.shape]
        self.guesses.note(name, self.guesses.spell(tensor.dtype, shape))
        return self.guesses.tensor(name)

    def _bound_symbols(self) -> set[str]:
        bound = self.setting.outer._bound_symbols() if self.setting.outer else set()
        regions = (hosted.region for hosted in self.hosted.values())
        bound.update(*(region.symbols for region in regions if isinstance(region, Reading)))
        return bound.union(symbols_in(tuple(self.expected.values())))

    def _capture(self, outer: Survey) -> None:
        self.g.guards |= outer.g.guards
        for name in self.graph.captured:
            if name in outer.guesses.types:
                self.guesses.types[name] = outer.guesses.types[name]
            elif name in outer.weights:
                self.weights[name] = outer.weights[name]
            elif x := outer.values.get(name):
                seen = Node("input", (), x.shape, x.dtype, {"name": name})
                self.values[name] = x if _is_known(x) else seen

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        guards, expected, nodes = len(self.g.guards), len(self.expected), len(self.nodes)
        try:
            yield
        except NoKernel:
            _keep_first(self.g.guards, guards)
            _keep_first(self.expected, expected)
            for i in range(nodes, len(self.nodes)):
                self.folded.discard(i)
                self.hosted.pop(i, None)
            self.keep_first(nodes)
            raise

    def _take(self, node: OnnxNode, host: Callable[[Survey, OnnxNode], bool]) -> None:
        count = len(self.nodes)
        if not host(self, node):
            self._lower(node)
        is_declined = len(self.nodes) > count and tuple(node.outputs) in self._declined
        require(not is_declined, "too little work between other nodes")

    def _lower(self, node: OnnxNode) -> None:
        inputs = [self.value(name) if name else None for name in node.inputs]
        try:
            outputs = self.setting.lowering.lower(self.g, node, inputs)
        except Unread as unread:
            if unread.node not in inputs:
                raise
            names, place = list(node.inputs), inputs.index(unread.node)
            names[place] = self._as_sizes(names[place], unread.signed)
            return self._lower(rewired(node, names, node.outputs))
        is_folded = all(map(_is_known, outputs.values())) and outputs.keys().isdisjoint(
            self.outputs
        )
        require(
            is_folded or all(x.dtype in DTYPES | NARROW for x in outputs.values()), "element type"
        )
        i = self.add(node)
        self.folded |= {i} if is_folded else set()
        self.values |= outputs
        return None

    def _as_sizes(self, name: str, signed: bool) -> str:
        """The name of a constant that holds this value's numbers as sizes."""
        x, new = self.value(name), f"{name}, as {'numbers' if signed else 'sizes'}"
        if x.known() is not None:
            return name
        if new in self.producer:
            return new
        count = product(x.shape)
        if not isinstance(count, int) or count > MAX_SIZES or x.dtype not in _WHOLE:
            raise NoKernel("a shape of unknown length depends on the data")
        with suppress(NoKernel), self._undone_on_failure():
            self._repeat_on_sizes(name, new, signed)
            return new
        require(x.dtype != "bool", "a shape depends on the data")
        low = -math.inf if signed else 0
        labels = [f"<{name}>[{i}]" if count > 1 else f"<{name}>" for i in range(count)]
        symbols = [self.guesses.new_symbol(label, low) for label in labels]
        self.values[new] = self.g.const(np.array(symbols, object).reshape(static(x.shape)), x.dtype)
        reading = Reading((name,), (), (), (), tuple(map(str, symbols)), signed)
        self.hosted[self.add(made_node("Read", [name], [new]))] = Hosted(reading)
        return new

    def _repeat_on_sizes(self, name: str, new: str, signed: bool) -> None:
        """Fold a copy of the node that makes `name`. Numbers of any sign could overflow in sums."""
        require(name in self.producer and name not in self.guesses.types, "")
        node = self.nodes[self.producer[name]]
        is_copy = node.op_type == "Cast" and self.values[name] is self.values[node.inputs[0]]
        kinds = _REARRANGING if signed else _REARRANGING + _ARITHMETIC
        require(node.op in kinds or is_copy, "")
        names = [x and self._as_sizes(x, signed) for x in node.inputs]
        self._lower(rewired(node, names, [new]))
        require(self.producer[new] in self.folded, "")

    def _guess(self, node: OnnxNode) -> None:
        # Of a node that was declined, our own rule knows more than ONNX may.
        ours = {x: kind for x in node.outputs if (kind := self.type_of(x))}
        types = {name: kind for name in node.inputs if (kind := self.type_of(name)) is not None}
        data = {name: t for name in types if (t := self._small_constant(name)) is not None}
        sources = inferred(self.graph.model, node, types, data), self.types, ours
        for name in filter(None, node.outputs):
            self.values.pop(name, None)
            known = [kinds[name] for kinds in sources if name in kinds]
            has_rank = any(kind.tensor_type.HasField("shape") for kind in known)
            if not (has_rank or self.setting.outer or name in self.outputs):
                known += self.setting.lowering.analysed(name)
            if known:
                self.guesses.note(name, max(known, key=detail))

    def _small_constant(self, name: str) -> onnx.TensorProto | None:
        if name in self.weights:
            tensor = self.weights[name]
            return tensor if math.prod(tensor.dims) <= MAX_SIZES else None
        array = self.values[name].array if name in self.values else None
        is_small = array is not None and array.dtype != object and array.size <= MAX_SIZES
        return numpy_helper.from_array(np.asarray(array)) if is_small else None


def _keep_first(entries: dict[Any, Any], count: int) -> None:
    while len(entries) > count:
        entries.popitem()


def _is_known(node: Node) -> bool:
    array = node.known()
    return array is not None and (node.array is not None or array.size <= MAX_SIZES)


def _sizes_in(node: Node) -> tuple[Dim, ...]:
    array = node.known()
    return tuple(array.flat) if array is not None and array.dtype == object else ()
