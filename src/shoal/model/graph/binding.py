"""Binds a node to its schema or function, and checks the node's form against that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import AttributeProto

from shoal.base.plurals import counted
from shoal.model.faults import EXPORT_AGAIN, Fault, Place, listed
from shoal.model.graph.opsets import domain_name, domain_of, newest
from shoal.model.graph.schemas import OperatorSchema, Parameters, schema_of, why_unbound

_MESSAGES: dict[int, Any] = {AttributeProto.GRAPH: "g", AttributeProto.TENSOR: "t"}
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_BRANCHES = tuple(f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))
# The words that string attributes may hold, by attribute or by operator and attribute.
_WORDS: dict[str, tuple[str, ...]] = {
    "auto_pad": ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"),
    "post_transform": _TRANSFORMS,
    "nodes_modes": (*_BRANCHES, "LEAF"),
    "aggregate_function": ("AVERAGE", "SUM", "MIN", "MAX"),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "BitShift.direction": ("LEFT", "RIGHT"),
    "direction": ("forward", "reverse", "bidirectional"),
    "DepthToSpace.mode": ("DCR", "CRD"),
    "Gelu.approximate": ("none", "tanh"),
    "Normalizer.norm": ("MAX", "L1", "L2"),
    "Pad.mode": ("constant", "reflect", "edge", "wrap"),
    "Resize.mode": ("nearest", "linear", "cubic"),
}


@dataclass(frozen=True)
class Versions:
    """The imports that a node is bound by, and the model's if the node is in a function."""

    own: Mapping[str, int]
    of_model: Mapping[str, int] | None = None

    def of(self, domain: str) -> int | None:
        return self.own.get(domain, (self.of_model or {}).get(domain))


def bind(
    node: onnx.NodeProto, versions: Versions, place: Place, faults: list[Fault]
) -> OperatorSchema | None:
    """The node's schema, or None if there is none or the node does not fit it."""
    domain = domain_of(node.domain)
    stated = versions.of(domain)
    # The missing import is reported once, elsewhere. The newest version is ONNX Runtime's guess.
    version = newest(domain) or 1 if stated is None else max(stated, 1)
    schema = schema_of(domain, node.op_type, version)
    if schema is None or schema.is_deprecated:
        faults.append(place.fault(*why_unbound(domain, node.op_type, version)))
        return None
    models = (versions.of_model or {}).get(domain, version)
    other = schema_of(domain, node.op_type, models)
    if models != version and (other is None or other.since != schema.since):
        faults.append(
            place.warning(
                f"the function imports version {version} of {domain_name(domain)} and the model "
                f"version {models}, between which {node.op_type} changed; ONNX Runtime takes the "
                "model's, and could give another answer",
                "export the model and its functions with one operator set",
            )
        )
    name = f"{node.op_type} in version {version} of {domain_name(domain)}"
    misfits = [
        *_arity_faults("input", list(node.input), schema.inputs, name),
        *_arity_faults("output", list(node.output), schema.outputs, name),
        *_attribute_faults(node, schema, name),
    ]
    faults += (place.fault(cause, remedy) for cause, remedy in misfits)
    return None if misfits else schema


def _arity_faults(
    noun: str, names: list[str], parameters: Parameters, operator: str
) -> Iterator[tuple[str, str]]:
    remedy = "export the model again, or import the operator set that the node was written for"
    if not parameters.least <= len(names) <= parameters.most:
        is_few = len(names) < parameters.least
        bound = f"at least {parameters.least}" if is_few else f"at most {parameters.most}"
        yield f"the node has {counted(len(names), noun)}, but {operator} has {bound}", remedy
    elif "" in names:
        for parameter, name in zip(parameters.formal, names, strict=False):
            if parameter.is_required and not name:
                yield f"the {noun} {parameter.name!r} is left out, but {operator} needs it", remedy


def _attribute_faults(
    node: onnx.NodeProto, schema: OperatorSchema, operator: str
) -> Iterator[tuple[str, str]]:
    given = set()
    # ONNX Runtime does not say which of its own schemas take any attribute, as this one does.
    takes_any = not schema.is_standard or node.op_type == "LayerNormalization"
    for attribute in node.attribute:
        name, kind = attribute.name, schema.attributes.get(attribute.name)
        if name in given:
            yield f"the attribute {name!r} is given twice", "remove one of them"
        given.add(name)
        if kind is None:
            if not takes_any and not name.startswith("__"):
                takes = listed(sorted(schema.attributes), most=30) or "no attributes"
                yield (
                    f"{operator} has no attribute {name!r}; it takes {takes}",
                    "remove it, or import the operator set that the node was written for",
                )
        elif attribute.type != kind:
            has, needs = (AttributeProto.AttributeType.Name(k) for k in (attribute.type, kind))
            yield f"the attribute {name!r} is {has}, but must be {needs}", f"store it as {needs}"
        elif kind in _MESSAGES and not (
            attribute.HasField(_MESSAGES[kind]) or attribute.ref_attr_name
        ):
            yield f"the attribute {name!r} has no value", EXPORT_AGAIN
        elif kind in (AttributeProto.STRING, AttributeProto.STRINGS) and schema.is_standard:
            yield from _word_faults(node.op_type, attribute)
    for name in schema.required_attributes:
        if name not in given:
            yield f"the attribute {name!r} is missing, but {operator} needs it", "add it"


def _word_faults(operator: str, attribute: AttributeProto) -> Iterator[tuple[str, str]]:
    allowed = _WORDS.get(f"{operator}.{attribute.name}") or _WORDS.get(attribute.name)
    if allowed:
        words = {word.decode(errors="replace") for word in {attribute.s, *attribute.strings}}
        for word in sorted(words - {"", *allowed})[:1]:
            cause = f"the attribute {attribute.name!r} cannot be {word!r}"
            yield cause, f"use {listed(allowed, 'or')}"
