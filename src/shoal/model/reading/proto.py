"""A model parsed by onnx, and safe to work on. Importing onnx is slow, so a warm start does not."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from shoal.errors import ModelError
from shoal.model.faults import EXPORT_AGAIN, listed
from shoal.model.reading import limits, tensors
from shoal.model.reading.foreign import refuse_foreign, unparsable
from shoal.model.reading.limits import past_limit
from shoal.model.reading.nesting import measure
from shoal.model.reading.nesting import subgraphs as subgraphs
from shoal.model.reading.source import ModelSource

_EQUATION = re.compile(rb"([a-zA-Z,]|\.\.\.)*(->([a-zA-Z]|\.\.\.)*)?")
_TENSOR_TEXT: list[Any] = [
    onnx.TensorProto.DESCRIPTOR.fields_by_name[name] for name in ("name", "external_data")
]


@dataclass(frozen=True)
class Parsed:
    """A model within the limits. `defects` are all the reasons why it cannot be used."""

    model: onnx.ModelProto
    external: list[onnx.TensorProto]
    defects: list[ModelError]

    @property
    def external_files(self) -> list[str]:
        return sorted(set(map(tensors.location, self.external)))


def load(source: ModelSource) -> onnx.ModelProto:
    """The model, with its external data validated but not read."""
    return usable(source).model


def parse(source: ModelSource) -> Parsed:
    """As `load`, but a model that is only damaged comes back with its defects."""
    model = _decode(source)
    cycles = measure(model, source.name)
    stored = list(_survey(model, source.name))
    defects = list(tensors.defects(stored, source))
    defects += _bad_equations(model, source.name)
    for cycle in cycles:
        names = listed(repr(name) for _, name, _ in cycle)
        calls = "calls itself" if len(cycle) == 1 else "call each other"
        defects.append(
            ModelError(
                f"{source.name} has a recursive function, which ONNX forbids: {names} {calls}",
                hint="write the repetition as a Loop",
            )
        )
    return Parsed(model, list(filter(tensors.is_external, stored)), defects)


@lru_cache(maxsize=4096)
def schema_at(op_type: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    """ONNX's own, if it has one."""
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):  # The latter for an opset that is too large.
        return None


def version_at(op_type: str, opset: int, domain: str = "") -> int | None:
    """The operator set in which it last changed."""
    schema = schema_at(op_type, opset, domain)
    return schema.since_version if schema else None


def functions_differ(model: onnx.ModelProto) -> bool:
    """Whether a function's own import gives one of its operators another meaning."""

    def version(importer: onnx.ModelProto | onnx.FunctionProto, op_type: str) -> int | None:
        stated = [x.version for x in importer.opset_import if x.domain in ("", "ai.onnx")]
        return version_at(op_type, max(stated, default=0))

    uses = {(i, node.op_type) for i, f in enumerate(model.functions) for node in f.node}
    pairs = ({version(model, op), version(model.functions[i], op)} for i, op in uses)
    return any(len(pair - {None}) > 1 for pair in pairs)


def self_contained(source: ModelSource) -> onnx.ModelProto:
    """The model with its local functions inlined and its external data read."""
    parsed = usable(source)
    model, external = parsed.model, parsed.external
    if model.functions:
        model = inlined(model, source.name)
        external = external_tensors(model, source.name)
    embed(external, source)
    return model


def inlined(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    if not model.functions:
        return model
    try:
        return onnx.inliner.inline_local_functions(model, functions_differ(model))
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"the functions of {name} cannot be inlined: {error}", EXPORT_AGAIN
        ) from error


def external_tensors(model: onnx.ModelProto, name: str) -> list[onnx.TensorProto]:
    return list(filter(tensors.is_external, _survey(model, name)))


def embed(
    external: list[onnx.TensorProto], source: ModelSource, most_bytes: int = limits.TENSOR_BYTES
) -> None:
    """Read validated external data into the tensors that are small enough."""
    small = (t for t in external if tensors.byte_size(t.data_type, t.dims) <= most_bytes)
    tensors.ExternalData(source).embed(small)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of subgraphs and functions too, in no particular order."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while nodes:
        yield (node := nodes.pop())
        for graph in subgraphs(node):
            nodes += graph.node


def all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    """The main graph, and then those in any node, in no particular order."""
    return [model.graph, *(graph for node in all_nodes(model) for graph in subgraphs(node))]


def names_read(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and the values from outside that its subgraphs use."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = names_defined(graph)
        used = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in (*used, *(v.name for v in graph.output)) if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def names_defined(graph: onnx.GraphProto) -> set[str]:
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    names |= {sparse.values.name for sparse in graph.sparse_initializer}
    return names | {name for node in graph.node for name in node.output if name}


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Give values new names, in nested graphs too."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)):
        tensor.name = names.get(tensor.name, tensor.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in subgraphs(node):
            rename(inner, names)


def usable(source: ModelSource) -> Parsed:
    parsed = parse(source)
    if parsed.defects:
        raise parsed.defects[0]
    return parsed


def _decode(source: ModelSource) -> onnx.ModelProto:
    refuse_foreign(source.name, source.head())
    try:
        model = onnx.ModelProto.FromString(source.read())  # type: ignore[arg-type]
    except DecodeError as error:
        if "depth" in str(error).lower():
            problem = "nests its subgraphs or types too deeply"
            raise past_limit(source.name, problem, limits.SUBGRAPH_DEPTH) from None
        raise unparsable(source.name, bytes(source.read())) from None
    # The operator sets follow the graph, so a file that is cut between the two still parses.
    is_cut = model.ir_version >= 3 and not model.opset_import and not model.functions
    if is_cut and any(not node.domain for node in model.graph.node):
        raise ModelError(
            f"{source.name} imports no operator set: it is a truncated file, or was saved wrongly",
            hint="download it again, or export it with `opset_imports`",
        )
    if not model.HasField("graph"):
        raise unparsable(source.name, bytes(source.read()))
    return model


def _survey(model: onnx.ModelProto, name: str) -> Iterator[onnx.TensorProto]:
    """Visits every message, to enforce limits and mend text, and yields those that are tensors."""
    stack: list[tuple[Any, int]] = [(model, 0)]
    while stack:
        message, type_depth = stack.pop()
        fields: list[tuple[FieldDescriptor, Any]]
        if isinstance(message, onnx.TensorProto):
            _limit_size(message, message.dims, limits.TENSOR_BYTES, name)
            # Listing a tensor's fields would copy its data.
            fields = [(field, getattr(message, field.name)) for field in _TENSOR_TEXT]
        else:
            fields = message.ListFields()
        if isinstance(message, onnx.SparseTensorProto):
            _limit_size(message.values, message.dims, limits.SPARSE_TENSOR_BYTES, name)
        elif isinstance(message, onnx.TensorShapeProto) and len(message.dim) > limits.RANK:
            raise past_limit(name, f"declares a shape with {len(message.dim):,} axes", limits.RANK)
        elif isinstance(message, onnx.TypeProto):
            type_depth += 1
            if type_depth > limits.TYPE_DEPTH:
                raise past_limit(name, "nests a type too deeply", limits.TYPE_DEPTH)
        for field, value in fields:
            if field.type == FieldDescriptor.TYPE_STRING and not isinstance(value, str):
                _mend(message, field.name, value)
            elif field.type == FieldDescriptor.TYPE_MESSAGE:
                inner = [value] if isinstance(value, Message) else reversed(value)
                stack += ((item, type_depth) for item in inner)
        if isinstance(message, onnx.TensorProto):
            yield message


def _bad_equations(model: onnx.ModelProto, name: str) -> Iterator[ModelError]:
    """ONNX's own inference never returns from an equation with a stray character."""
    for node in all_nodes(model):
        for attribute in node.attribute if node.op_type == "Einsum" else ():
            if not _EQUATION.fullmatch(attribute.s.replace(b" ", b"")):
                equation = attribute.s[:80].decode(errors="replace")
                yield ModelError(
                    f"{name} has an Einsum with the equation {equation!r}", EXPORT_AGAIN
                )


def _mend(message: Message, field: str, value: Any) -> None:
    """Protobuf hands over text that is not UTF-8 as bytes. Such names run, so they are escaped."""
    if isinstance(value, bytes):
        setattr(message, field, value.decode(errors="backslashreplace"))
        return
    for i, item in enumerate(value):
        if isinstance(item, bytes):
            value[i] = item.decode(errors="backslashreplace")


def _limit_size(tensor: onnx.TensorProto, dims: Any, limit: int, name: str) -> None:
    if len(dims) > limits.RANK:
        raise past_limit(name, f"has a tensor with {len(dims):,} axes", limits.RANK)
    if tensors.byte_size(tensor.data_type, dims) > limit:
        problem = f"declares too many bytes for the tensor {tensor.name!r} of shape {list(dims)}"
        raise past_limit(name, problem, limit)
