"""A model's graph, with the shape of every value and with its large weights left on disk."""

from copy import deepcopy
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper

from shoal import operators
from shoal.analysis import inference
from shoal.analysis.strings import strip_edges
from shoal.base import sizes
from shoal.base.sizes import Size
from shoal.errors import ModelError, UnsupportedError
from shoal.model import types
from shoal.model.graph import opsets
from shoal.model.graph.nodes import fed_inputs
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.model.inference.facts import Fact, Shape, stored
from shoal.model.reading import proto, tensors
from shoal.model.reading.foreign import refuse_foreign
from shoal.model.reading.skeleton import LARGE_BYTES
from shoal.model.reading.source import OWN_FILE, ModelSource
from shoal.model.shards.cuts import Cut
from shoal.operators.registry import Trait
from shoal.sharding.split.normalisation import constants_as_weights, slices_as_splits

RUN_IT_WHOLE = "leave out --shards or `group`; --workers N runs N whole copies side by side"
_FIRST_TO_BROADCAST = 7
_READ_BYTES = 1 << 20


class UnsplitGraph(OnnxGraph):
    """`model` is the core: its maps are the `edges`, and its Constant nodes are weights.

    `fed` are the inputs, with a name for each size that is not fixed. `symbols` gives an input and
    an axis for each such name.
    """

    def __init__(self, source: ModelSource, skeleton: ModelSource) -> None:
        self._external = tensors.ExternalData(source)
        self.name = source.name
        refuse_foreign(source.name, source.head())
        parsed = proto.usable(skeleton)
        self.external_files = [name for name in parsed.external_files if name != OWN_FILE]
        self.model = model = proto.inlined(parsed.model, source.name)
        opsets.normalise(model)
        self.opset = opsets.imports(model).get("", 1)
        if self.opset < _FIRST_TO_BROADCAST:
            raise UnsupportedError(
                f"{self.name} cannot be split: its operator set {self.opset} is too old",
                hint="raise it with `shoal edit --opset`",
            )
        if model.graph.sparse_initializer:
            raise self.refusal("it has sparse weights")
        self.edges = strip_edges(model, string_inputs=False)
        constants_as_weights(model)
        self._embed_small()
        self.fed = {value.name: _with_named_sizes(value) for value in fed_inputs(model.graph)}
        self._infer()
        super().__init__(model, slices_as_splits(model, self._facts))
        self.nodes = self.pruned().nodes
        # The bytes of weights behind each value that the inputs do not change.
        self.constants = {
            name: tensors.byte_size(t.data_type, t.dims) for name, t in self.weights.items()
        }
        for node in self.nodes:
            if all(name in self.constants for name in node.reads) and not self.is_random(node):
                behind = max((self.constants[name] for name in node.reads), default=0)
                self.constants |= dict.fromkeys(node.outputs, behind)
        self.weight_bytes = sum(self.constants[name] for name in self.weights if self.users(name))

    def users(self, name: str) -> list[int]:
        """The readers of a value's contents, and not merely of its shape."""
        return [i for i in self.readers.get(name, ()) if self.nodes[i].op != "Shape"]

    def refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{self.name} cannot be split: {reason}", RUN_IT_WHOLE)

    def fact(self, name: str) -> Fact:
        return self._facts.get(name) or (
            stored(self.weights[name]) if name in self.weights else Fact()
        )

    def shape(self, name: str) -> Shape | None:
        return self.fact(name).shape

    def is_numeric(self, name: str) -> bool:
        return self.fact(name).type in types.NUMERIC

    def is_polynomial(self, size: Size) -> bool:
        """Whether sums and products of the inputs' sizes give it."""
        return sizes.is_whole(size) and all(x.kind == "symbol" for x in sizes.atoms_in(size))

    def never_empty(self) -> list[str]:
        """Sizes are inferred for inputs that are not empty. These symbols' must not be.

        Otherwise a size such as `length - 1`, or what a slice leaves out, would be negative.
        """
        found = [size for name in self.producer for size in self.shape(name) or ()]
        for node in (node for node in self.nodes if node.op == "Slice"):
            before, after = (self.shape(name) or () for name in (node.inputs[0], node.outputs[0]))
            found += (whole - kept for whole, kept in zip(before, after, strict=False))
        polynomials = filter(self.is_polynomial, set(found))
        differences = (x for x in polynomials if any(n < 0 for _, n in sizes.terms_of(x)))
        return sorted({name for size in differences for name in sizes.symbols_of(size)})

    def is_random(self, node: OnnxNode) -> bool:
        return any(map(self._draws, node.with_nested()))

    def _draws(self, node: OnnxNode) -> bool:
        if node.op == "Dropout":
            return node.has(2) and self.fact(node.inputs[2]).integers() != [False]
        return operators.has(node, Trait.RANDOM)

    def weight(self, name: str, cut: Cut | None, rank: int) -> bytes:
        """The elements of a member's part, which is all of a weight that is ever in memory."""
        tensor = self.weights[name]
        if not tensors.is_external(tensor):
            assert cut
            return cut.take(numpy_helper.to_array(tensor), rank).tobytes()
        read, span = partial(self._external.read, tensor), tensors.span(tensor)
        if cut is None:
            return read(span)
        step = tensors.byte_size(tensor.data_type, tensor.dims[cut.axis + 1 :])
        own = [range(each.start * step, each.stop * step) for each in cut.spans(rank)]
        period = cut.period * step
        if period > _READ_BYTES:
            starts = span[::period]
            return b"".join(read(range(at + x.start, at + x.stop)) for at in starts for x in own)
        block = _READ_BYTES // period * period
        part = np.empty((len(span) // period, sum(map(len, own))), np.uint8)
        for at in range(0, len(span), block):
            rows = np.frombuffer(read(span[at : at + block]), np.uint8).reshape(-1, period)
            target = part[at // period : (at + block) // period]
            np.concatenate([rows[:, x.start : x.stop] for x in own], 1, out=target)
        return part.tobytes()

    def _embed_small(self) -> None:
        """Also reads whatever lies in a subgraph or an attribute, where nothing is split."""
        weights = list(self.model.graph.initializer)
        large = {id(t) for t in weights if tensors.byte_size(t.data_type, t.dims) >= LARGE_BYTES}
        stored = proto.external_tensors(self.model, self.name)
        self._external.embed(tensor for tensor in stored if id(tensor) not in large)

    def _infer(self) -> None:
        model = deepcopy(self.model)
        del model.graph.input[:]
        model.graph.input.extend(self.fed.values())
        for value in (*model.graph.value_info, *model.graph.output):
            if value.type.HasField("tensor_type"):  # Stored shapes are often stale.
                value.type.tensor_type.ClearField("shape")
        self._facts, faults = inference.infer(OnnxGraph(model).pruned())
        for fault in (each for each in faults if not each.is_warning):
            place = f"node {fault.node!r} ({fault.operator}): " if fault.node else ""
            hint = f"{fault.remedy}; `shoal check` lists every fault"
            raise ModelError(f"{self.name} cannot be split: {place}{fault.cause}", hint)
        self.symbols: dict[str, tuple[str, int]] = {}
        for name, value in self.fed.items():
            for axis, size in enumerate(self._facts[name].shape or ()):
                if value.type.HasField("tensor_type") and (symbol := sizes.name_of(size)):
                    self.symbols.setdefault(symbol, (name, axis))


def _with_named_sizes(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    named = helper.make_value_info(value.name, value.type)
    for axis, dim in enumerate(named.type.tensor_type.shape.dim):
        if types.size_of(dim) is None:
            dim.dim_param = f"{value.name}[{axis}]"
    return named
