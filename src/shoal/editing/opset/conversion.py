"""Converts the default operator set, node by node and one version of an operator at a time.

ONNX's converter is given each node alone, and its answer is spliced into the model. Given the
whole model, it would drop the functions, denotations, annotations and unknown fields.
"""

import functools
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import helper, numpy_helper, version_converter

from shoal.analysis.inference import analyse
from shoal.editing import graphs
from shoal.editing.graphs import Array, Body, described, parts
from shoal.editing.opset.downgrades import DowngradeSite, Impossible, downgraded, expanded
from shoal.errors import UnsupportedError
from shoal.model.graph.nodes import attributes_of, op_of
from shoal.model.graph.opsets import domain_of, imports, normalise
from shoal.model.graph.value_types import types_in, weightless, with_types
from shoal.model.graph.writer import Names
from shoal.model.reading.proto import schema_at, subgraphs, version_at

# ONNX Runtime has no kernels for older ones, so the result could not be verified.
OLDEST = 7

_Types = Mapping[str, onnx.TypeProto]


def convert(model: onnx.ModelProto, target: int, folder: Path) -> tuple[Counter[str], set[str]]:
    """How many nodes of each operator were rewritten, and what the user should know of that."""
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST <= target <= newest:
        raise UnsupportedError(
            f"cannot convert to operator set {target}",
            hint=f"choose from {OLDEST} to {newest}; a newer onnx package may know later ones",
        )
    converter, once_read = _Converter(model, target, folder), graphs.reads(model)
    typed, current = _typed(model), imports(model).get("", target)
    converter.convert(model.graph, typed.graph, current, {}, {})
    for function, twin in zip(model.functions, typed.functions, strict=True):
        converter.convert(function, twin, imports(function).get("", current), {}, {})
    if not any(domain_of(entry.domain) == "" for entry in model.opset_import):
        model.opset_import.add(domain="")
    for entry in parts(model, onnx.OperatorSetIdProto):
        if domain_of(entry.domain) == "":
            entry.version = target
    graphs.drop_orphans(model, once_read)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", target)], True)
    model.ir_version = max(model.ir_version, needed)
    return converter.rewritten, converter.caveats


def _typed(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that declares all that can be inferred of its values."""
    typed = weightless(model)
    normalise(typed)
    typed = with_types(typed)
    # ONNX's own inference loses the rank at the first Reshape to a computed shape.
    values = analyse(model).values
    for value in typed.graph.value_info:
        known = values.get(value.name)
        if known and known.shape and value.type.HasField("tensor_type"):
            sizes = [size if isinstance(size, int) else None for size in known.shape]
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element, sizes))
    return typed


class _Converter:
    def __init__(self, model: onnx.ModelProto, target: int, folder: Path) -> None:
        self._target, self._folder, self._names = target, folder, Names(model)
        self.rewritten: Counter[str] = Counter()
        self.caveats: set[str] = set()

    def convert(
        self, body: Body, twin: Body, version: int, types: _Types, constants: Mapping[str, Array]
    ) -> None:
        types = {**types, **_declared(twin)}
        constants = {**constants, **graphs.small_constants(body, self._folder)}
        for index, node in reversed(list(enumerate(body.node))):
            for graph, inner in zip(subgraphs(node), subgraphs(twin.node[index]), strict=True):
                self.convert(graph, inner, version, types, constants)
            if domain_of(node.domain):
                continue
            site = DowngradeSite(node, version, types, constants, self._names, self.caveats)
            try:
                nodes = self._converted(site)
            except Impossible as error:
                raise UnsupportedError(
                    f"cannot convert {described(node)} to operator set {self._target}: {error}",
                    hint=f"this node can go as far as operator set {error.reached}; choose that, "
                    f"or export the model again for {self._target}",
                ) from error
            if len(nodes) > 1 or not graphs.computes_alike(nodes[0], node):
                self.rewritten[node.op_type] += 1
                graphs.splice(body, index, nodes)

    def _converted(self, site: DowngradeSite) -> list[onnx.NodeProto]:
        node, target = site.node, self._target
        own = schema_at(node.op_type, site.version)
        if own is None:
            raise Impossible(f"operator set {site.version} has no such operator", site.version)
        if target < own.since_version:
            source, version = own.since_version, own.since_version - 1
        else:
            later = range(site.version + 1, target + 1)
            version = next(
                (v for v in later if version_at(node.op_type, v) != own.since_version), 0
            )
            if not version:
                return [node]
            source = version - 1
        try:
            nodes = downgraded(site, version) if version < source else None
            nodes = nodes or _by_onnx(site, source, version)
        except Impossible:
            if (definition := expanded(site)) is None:
                raise
            nodes, version = definition
        done = [x for made in site.followers(nodes, version) for x in self._converted(made)]
        # Operands that became attributes leave their constants unread.
        read = {*node.output, *(name for x in done for name in x.input)}
        return [x for x in done if op_of(x) != "Constant" or x.output[0] in read]


def _by_onnx(site: DowngradeSite, source: int, target: int) -> list[onnx.NodeProto]:
    """The node as ONNX's converter writes it, or as it is if nothing that it uses has changed."""
    node = site.node
    if schema_at(node.op_type, target) is None:
        raise Impossible(f"{node.op_type} first appears in operator set {source}", source)
    if any(subgraphs(node)) or op_of(node) == "Constant":
        return [site.unchanged(source, target)]
    try:
        answer = _ask_onnx(_alone(site, source).SerializeToString(), target)
    except Impossible as error:
        if "No Adapter" not in str(error):
            raise Impossible(str(error), source) from error
        return [site.unchanged(source, target)]
    names = {f"input{i}": x for i, x in enumerate(node.input)}
    names |= {f"output{i}": x for i, x in enumerate(node.output)}
    weights = [tensor for tensor in answer.initializer if tensor.name not in names]
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in weights]
    nodes = site.adopted([*nodes, *answer.node], names)
    if site.refers_to_function:
        # The converter never saw these, so it must not have depended on them.
        if len(nodes) > 1 or attributes_of(nodes[0]) != attributes_of(node):
            raise Impossible("it changes, and its attributes come from its function", source)
        return [site.unchanged(source, target)]
    return nodes


def _alone(site: DowngradeSite, version: int) -> onnx.ModelProto:
    """With names that are the same for every node, so that equal layers are converted once."""
    node, graph = site.node, onnx.GraphProto(name="alone")
    inputs = [name and f"input{i}" for i, name in enumerate(node.input)]
    outputs = [name and f"output{i}" for i, name in enumerate(node.output)]
    attributes = [attribute for attribute in node.attribute if not attribute.ref_attr_name]
    graph.node.add(op_type=node.op_type, input=inputs, output=outputs, attribute=attributes)
    for name, alias in zip(node.input, inputs, strict=True):
        if name in site.constants and site.constants[name].size < 16:
            graph.initializer.append(numpy_helper.from_array(site.constants[name], alias))
        elif name:
            graph.input.add(name=alias, type=site.types.get(name))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs if name)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", version)])


@functools.lru_cache(1024)
def _ask_onnx(model: bytes, target: int) -> onnx.GraphProto:
    try:
        return version_converter.convert_version(onnx.ModelProto.FromString(model), target).graph
    except MemoryError:
        raise
    except Exception as error:  # It raises whatever its C++ does.
        cause = re.sub(r"(?s)^.*Assertion `.*?` failed[.:]\s*", "", str(error)).strip()
        raise Impossible(cause or "ONNX's converter refuses it", target) from error


def _declared(body: Body) -> dict[str, onnx.TypeProto]:
    if isinstance(body, onnx.FunctionProto):
        body = onnx.GraphProto(value_info=body.value_info)
    return types_in(body)
