"""Replaces a model's strings by numbers, so that its core can run on kernels.

A pipeline only moves strings about and compares them with those that it lists. Values that may
meet share a vocabulary of the listed ones. A string is coded as its position there, or as −1 if it
is not listed. Where anything else is done to a value, its whole group stays as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import onnx
from onnx import AttributeProto, TensorProto, helper

from shoal import operators
from shoal.model.edges import strip_maps
from shoal.model.graph.view import OnnxGraph, OnnxNode
from shoal.model.signature import Edge
from shoal.model.strings import Words, strings_in
from shoal.operators.classical.encoders import use_label_encoders
from shoal.operators.registry import Trait

_Codes = dict[bytes, int]


def strip_edges(model: onnx.ModelProto, *, string_inputs: bool = True) -> list[Edge]:
    """Takes maps and strings off a model's edges, in place. Inputs and outputs keep their names."""
    edges, graph = strip_maps(model), model.graph
    is_declared = all(value.type.WhichOneof("value") for value in graph.output)
    if is_declared and not any(map(_holds_strings, (*graph.input, *graph.output))):
        return edges
    use_label_encoders(model)
    takes_maps = any(edge.name == value.name for edge in edges for value in graph.input)
    groups = _Groups(OnnxGraph(model), string_inputs and not takes_maps)
    coded = [edge for group in groups.all() for edge in group.apply()]
    if coded:
        del graph.value_info[:]
    return edges + coded


def _holds_strings(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type == TensorProto.STRING


@dataclass(eq=False)
class _Group:
    """Values with one vocabulary, and the `edits` that put its codes into the model."""

    names: list[str]
    words: list[bytes] = field(default_factory=list)
    edits: list[Callable[[_Codes], None]] = field(default_factory=list)
    inputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    outputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    is_opaque: bool = False

    def apply(self) -> list[Edge]:
        # An input's unlisted strings could not be given back.
        if self.is_opaque or (self.inputs and self.outputs):
            return []
        codes = {word: code for code, word in enumerate(dict.fromkeys(self.words))}
        for edit in self.edits:
            edit(codes)
        keys = [word.decode(errors="replace") for word in codes]
        kind, values = ("strings", self.inputs) if self.inputs else ("labels", self.outputs)
        for value in values:
            value.type.tensor_type.elem_type = TensorProto.INT64
        return [Edge(value.name, kind, "tensor(string)", keys) for value in values]


class _Groups:
    """A string that has no group comes from an operator that computes it, and is left alone."""

    def __init__(self, graph: OnnxGraph, with_inputs: bool) -> None:
        self._of: dict[str, _Group] = {}
        for value in filter(_holds_strings, graph.inputs if with_inputs else ()):
            self._start(value.name).inputs.append(value)
        for name, tensor in graph.weights.items():
            if tensor.data_type == TensorProto.STRING and graph.value(name).weight is not None:
                group = self._start(name)
                group.words += tensor.string_data
                group.edits.append(partial(_recode_tensor, tensor))
        for node in graph.nodes:
            understood = self._listing(node) | self._comparing(node) | self._moving(node)
            for name in self._of.keys() & set(node.reads) - understood:
                self._of[name].is_opaque = True
        for value in graph.proto.output:
            if value.name in self._of:
                self._of[value.name].outputs.append(value)

    def all(self) -> list[_Group]:
        return list(dict.fromkeys(self._of.values()))

    def _start(self, name: str) -> _Group:
        return self._of.setdefault(name, _Group([name]))

    def _listing(self, node: OnnxNode) -> set[str]:
        """Notes the strings in its attributes. Returns the values that they stand for."""
        rule, found = operators.of(node).strings, set()
        for words in rule(node) if rule and node.outputs else ():
            attribute = words.in_node(node.proto)
            if attribute is not None and (words.value in self._of or words.value in node.outputs):
                group = self._start(words.value)
                group.words += strings_in(attribute)
                group.edits.append(partial(_recode, node.proto, words, attribute))
                found.add(words.value)
        return found

    def _comparing(self, node: OnnxNode) -> set[str]:
        """All unlisted strings have one code, so only a constant can be compared with them."""
        if operators.has(node, Trait.MEASURES):
            return set(node.inputs)
        if node.op != "Equal" or self._of.keys().isdisjoint(node.inputs):
            return set()
        has_constant = any(operand.tensor is not None for operand in node.operands)
        return set(node.inputs) if has_constant and self._join(node.inputs) else set()

    def _moving(self, node: OnnxNode) -> set[str]:
        is_cast = node.op == "Cast" and node.get("to") == TensorProto.STRING
        copies = operators.has(node, Trait.MOVES) and not operators.has(node, Trait.FILLS)
        moved = {"Concat": node.inputs, "Where": node.inputs[1:]}.get(node.op, node.inputs[:1])
        group = self._join(moved) if is_cast or copies else None
        if group is None:
            return set()
        for name in filter(None, node.outputs):
            group.names.append(name)
            self._of[name] = group
        if is_cast:
            to_codes = helper.make_attribute("to", TensorProto.INT64)
            group.edits.append(lambda codes: _replace(node.proto, "to", to_codes))
        return set(moved)

    def _join(self, names: list[str]) -> _Group | None:
        """One group for these values, if each has one."""
        if not names or not all(name in self._of for name in names):
            return None
        group, *others = dict.fromkeys(self._of[name] for name in names)
        for other in others:
            self._of |= dict.fromkeys(other.names, group)
            group.names += other.names
            group.words += other.words
            group.edits += other.edits
            group.inputs += other.inputs
            group.is_opaque |= other.is_opaque
        return group


def _recode_tensor(tensor: TensorProto, codes: _Codes) -> None:
    tensor.data_type = TensorProto.INT64
    tensor.int64_data.extend(codes[word] for word in tensor.string_data)
    tensor.ClearField("string_data")


def _recode(node: onnx.NodeProto, words: Words, old: AttributeProto, codes: _Codes) -> None:
    if old.HasField("t"):
        _recode_tensor(old.t, codes)
        return
    numbers = [codes[word] for word in strings_in(old)]
    value = numbers[0] if old.type == AttributeProto.STRING else numbers
    _replace(node, words.attribute, helper.make_attribute(words.coded, value))


def _replace(node: onnx.NodeProto, name: str, new: AttributeProto) -> None:
    for i in reversed(range(len(node.attribute))):
        if node.attribute[i].name in (name, new.name):
            del node.attribute[i]
    node.attribute.append(new)
