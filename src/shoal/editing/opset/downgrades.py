"""Ways to say a node in an older operator set that ONNX's converter lacks, or gets wrong."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from shoal.editing.graphs import SMALL, Array
from shoal.model.graph.nodes import attributes_of, constant_tensor
from shoal.model.graph.value_types import dims_of
from shoal.model.graph.writer import Names, NodeWriter
from shoal.model.reading.proto import schema_at
from shoal.model.types import spell


class Impossible(Exception):
    """`reached` is the operator set nearest to the one asked for that the node can be put in."""

    def __init__(self, cause: str, reached: int) -> None:
        super().__init__(cause)
        self.reached = reached


@dataclass(frozen=True)
class DowngradeSite:
    """A node of operator set `version`, and what is known of the values around it."""

    node: onnx.NodeProto
    version: int
    types: Mapping[str, onnx.TypeProto]
    constants: Mapping[str, Array]
    names: Names
    caveats: set[str]

    @property
    def rank(self) -> int | None:
        """Of the first operand."""
        return len(dims_of(self.types.get(self.node.input[0], onnx.TypeProto()))) or None

    @property
    def result(self) -> str:
        return self.node.output[0]

    @property
    def refers_to_function(self) -> bool:
        """Whether some attribute's value comes from the function that holds the node."""
        return any(attribute.ref_attr_name for attribute in self.node.attribute)

    def without(self, *attributes: str) -> onnx.NodeProto:
        node = deepcopy(self.node)
        del node.attribute[:]
        node.attribute.extend(x for x in self.node.attribute if x.name not in attributes)
        return node

    def unchanged(self, source: int, target: int) -> onnx.NodeProto:
        """The node, less attributes left at their defaults, if the other version takes that."""
        own, other = (schema_at(self.node.op_type, version) for version in (source, target))
        assert own and other
        idle = []
        for attribute in self.node.attribute:
            if attribute.name not in other.attributes:
                known = own.attributes.get(attribute.name)
                default = known and known.default_value.type and known.default_value
                value = attributes_of(self.node).get(attribute.name)
                if not default or value != helper.get_attribute_value(default):
                    raise Impossible(f"in {target} it has no attribute {attribute.name!r}", source)
                idle.append(attribute.name)
        node = self.without(*idle)
        while node.input and not node.input[-1]:
            node.input.pop()
        for i, name in enumerate(node.input):
            if i >= other.max_input:
                raise Impossible(f"in {target} it has no operand {own.inputs[i].name!r}", source)
            allowed = other.inputs[min(i, len(other.inputs) - 1)].types
            if name in self.types and (kind := spell(self.types[name])) not in allowed:
                raise Impossible(f"in {target} it does not take a {kind}", source)
        if other.deprecated or len(node.input) < other.min_input:
            raise Impossible(f"ONNX has no conversion for it from {source} to {target}", source)
        return node

    def adopted(
        self, nodes: Sequence[onnx.NodeProto], names: Mapping[str, str]
    ) -> list[onnx.NodeProto]:
        """Copies of nodes from another scope, with `names` translated and all others made new."""
        copies, known = [deepcopy(node) for node in nodes], {**names, "": ""}
        for node in copies:
            node.name = self.names.fresh(f"{self.node.output[0]}_{node.op_type}")
            for name in node.output:
                if not known.get(name) and name:
                    known[name] = self.names.fresh(f"{node.name}_output")
            node.input[:] = [known.get(name, "") for name in node.input]
            node.output[:] = [known[name] for name in node.output]
        return copies

    def followers(self, nodes: Sequence[onnx.NodeProto], version: int) -> Iterator["DowngradeSite"]:
        """The sites of the nodes that take this one's place."""
        types, constants = dict[str, onnx.TypeProto](), dict[str, Array]()
        site = replace(
            self,
            version=version,
            types=ChainMap(types, self.types),  # type: ignore[arg-type]
            constants=ChainMap(constants, self.constants),  # type: ignore[arg-type]
        )
        for node in nodes:
            yield replace(site, node=node)
            if len(nodes) == 1:
                break
            if (tensor := constant_tensor(node)) and tensor.ByteSize() <= 16 * SMALL:
                constants[node.output[0]] = numpy_helper.to_array(tensor)
            known = {x: site.types[x] for x in node.input if x in site.types}
            schema = schema_at(node.op_type, version)
            with suppress(
                KeyError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError
            ):
                found = (
                    onnx.shape_inference.infer_node_outputs(schema, node, known) if schema else {}
                )
                types |= {x: kind for x, kind in found.items() if x not in self.types}


def expanded(site: DowngradeSite) -> tuple[list[onnx.NodeProto], int] | None:
    """The simpler operators by which ONNX defines this one, and the operator set they are in."""
    node = site.node
    schema: Any = schema_at(node.op_type, site.version)  # Its stubs leave the definitions out.
    if site.refers_to_function:
        return None
    definition = b""
    if versions := schema.context_dependent_function_opset_versions:
        if not all(name in site.types for name in node.input if name):
            return None
        types = [site.types.get(x, onnx.TypeProto()).SerializeToString() for x in node.input]
        definition = schema.get_context_dependent_function_with_opset_version(
            min(versions), node.SerializeToString(), types
        )
    elif versions := schema.function_opset_versions:
        definition = schema.get_function_with_opset_version(min(versions))
    function = onnx.FunctionProto.FromString(definition)
    given = {x.name: x.default_value for x in schema.attributes.values() if x.default_value.type}
    given |= {attribute.name: attribute for attribute in node.attribute}
    for inner in function.node:
        for i, attribute in reversed(list(enumerate(inner.attribute))):
            if attribute.HasField("g"):
                return None
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del inner.attribute[i]
    ends = (*zip(function.input, node.input), *zip(function.output, node.output))  # noqa: B905
    nodes = site.adopted(function.node, dict(ends))
    wanted = set(node.output)
    for i, inner in reversed(list(enumerate(nodes))):
        if wanted.isdisjoint(filter(None, inner.output)):
            del nodes[i]
        else:
            wanted.update(inner.input)
    return (nodes, min(versions)) if nodes else None


def _constant(site: DowngradeSite, new: NodeWriter) -> None:
    tensor = constant_tensor(site.node)
    if tensor is not None and site.node.attribute[0].name != "value":
        new.add("Constant", into=site.result, value=tensor)


def _cast_like(site: DowngradeSite, new: NodeWriter) -> None:
    x, other = site.node.input
    if other in site.types:
        new.add("Cast", x, into=site.result, to=site.types[other].tensor_type.elem_type)


def _grid_sample(site: DowngradeSite, new: NodeWriter) -> None:
    node = deepcopy(site.node)
    for attribute in node.attribute:
        if attribute.name == "mode" and attribute.s in (b"linear", b"cubic"):
            attribute.s = b"bi" + attribute.s
    if site.rank == 4:
        new.append(node)


def _rms_normalization(site: DowngradeSite, new: NodeWriter) -> None:
    """ONNX's own definition computes its axes, which must be constant before 18."""
    given, (x, scale) = attributes_of(site.node), site.node.input
    axis, rank = given.get("axis", -1), site.rank
    if site.refers_to_function or x not in site.types or (axis >= 0 and not rank):
        return
    stash = given.get("stash_type", onnx.TensorProto.FLOAT)
    epsilon = np.array(given.get("epsilon", 1e-5), helper.tensor_dtype_to_np_dtype(stash))
    wide, axes = new("Cast", x, to=stash), range(axis, rank if rank and axis >= 0 else 0)
    unit = wide / new("Sqrt", new("ReduceMean", wide * wide, list(axes)) + epsilon)
    new.add("Mul", unit.cast(site.types[x].tensor_type.elem_type), scale, into=site.result)


def _reshape(site: DowngradeSite, new: NodeWriter) -> None:
    target = site.constants.get(site.node.input[1])
    if attributes_of(site.node).get("allowzero"):
        if target is None:
            site.caveats.add("before operator set 14, a Reshape cannot take a computed size of 0")
        elif 0 in target:
            raise Impossible("it makes an empty tensor, which needs `allowzero`", 14)
    new.append(site.without("allowzero"))


def _resize(site: DowngradeSite, new: NodeWriter) -> None:
    """Before 13, an operand that is not wanted must be given as an empty tensor."""
    node = deepcopy(site.node)
    node.input[1:3] = [name or new.constant(np.empty(0, np.float32)) for name in node.input[1:3]]
    new.append(node)


def _shape(site: DowngradeSite, new: NodeWriter) -> None:
    given = attributes_of(site.node)
    if not site.refers_to_function and given not in ({}, {"start": 0}):
        start, end = given.get("start", 0), given.get("end", 2**62)
        new.add("Slice", new.add("Shape", site.node.input[0]), [start], [end], into=site.result)


def _softmax(site: DowngradeSite, new: NodeWriter) -> None:
    """Before 13 it spans every axis from `axis` on, so the one that is meant must come last."""
    if site.refers_to_function:
        raise Impossible("its axis comes from its function", 13)
    op_type, x = site.node.op_type, site.node.input[0]
    axis, rank = attributes_of(site.node).get("axis", -1), site.rank
    if axis == -1 or axis + 1 == rank:
        new.add(op_type, x, into=site.result, axis=rank - 1 if rank else -1)
        return
    if rank is None:
        raise Impossible("the rank of its operand is unknown", 13)
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    swapped = new.add(op_type, new.add("Transpose", x, perm=order), axis=rank - 1)
    new.add("Transpose", swapped, into=site.result, perm=order)


def _split(site: DowngradeSite, new: NodeWriter) -> None:
    """Only from 18 on may the last of equal parts be smaller."""
    node, given = site.without("num_outputs"), attributes_of(site.node)
    if "num_outputs" in given:
        count, dims = given["num_outputs"], dims_of(site.types.get(node.input[0], onnx.TypeProto()))
        size = dims[given.get("axis", 0)].dim_value if dims else 0
        if not size:
            site.caveats.add("before operator set 18, a Split into equal parts must divide evenly")
        elif size % count:
            part = -(-size // count)
            node.input[1:] = [new.name_of([*[part] * (count - 1), size - part * (count - 1)])]
    new.append(node)


# By operator, and by the last operator set that lacks what it does.
_RULES: dict[tuple[str, int], Callable[[DowngradeSite, NodeWriter], None]] = {
    ("CastLike", 14): _cast_like,
    ("Constant", 11): _constant,
    ("GridSample", 19): _grid_sample,
    ("Hardmax", 12): _softmax,
    ("LogSoftmax", 12): _softmax,
    ("Reshape", 13): _reshape,
    ("Resize", 12): _resize,
    ("RMSNormalization", 22): _rms_normalization,
    ("Shape", 14): _shape,
    ("Softmax", 12): _softmax,
    ("Split", 17): _split,
}


def downgraded(site: DowngradeSite, version: int) -> list[onnx.NodeProto]:
    """With no nodes, it is left to ONNX's converter."""
    new = NodeWriter(site.names.under(site.result), version)
    if rule := _RULES.get((site.node.op_type, version)):
        rule(site, new)
    return new.nodes
