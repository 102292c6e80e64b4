"""What each operator takes and gives, from ONNX's schemas and from ONNX Runtime's own."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import onnx

from shoal.model.graph.opsets import domain_name

_Operator = tuple[str, str]
_SUCCESSORS = {
    "Upsample": "Resize",
    "Scatter": "ScatterElements",
    "TreeEnsembleClassifier": "TreeEnsemble",
    "TreeEnsembleRegressor": "TreeEnsemble",
}


@dataclass(frozen=True)
class Parameter:
    """Parameters with one `variable` have one type. It is empty where each may have its own."""

    name: str
    variable: str
    types: frozenset[str]
    is_required: bool


@dataclass(frozen=True)
class Parameters:
    """An operator's inputs, or its outputs. The last may repeat."""

    formal: tuple[Parameter, ...]
    least: int
    most: int

    def __getitem__(self, position: int) -> Parameter:
        return self.formal[min(position, len(self.formal) - 1)]


@dataclass(frozen=True, eq=False)
class OperatorSchema:
    """`attributes` has each one's `AttributeProto` type."""

    since: int
    is_standard: bool
    is_deprecated: bool
    inputs: Parameters
    outputs: Parameters
    attributes: Mapping[str, int]
    required_attributes: tuple[str, ...]


@lru_cache(maxsize=4096)
def schema_of(domain: str, operator: str, version: int) -> OperatorSchema | None:
    """The schema with the greatest version that is not above the imported one."""
    # ONNX Runtime is imported only for what ONNX lacks.
    for is_standard in (True, False):
        history = _histories(is_standard).get((domain, operator), ())
        if found := [schema for schema in history if schema.since_version <= version]:
            return _converted(found[-1], is_standard)
    return None


@lru_cache(maxsize=4096)
def why_unbound(domain: str, operator: str, version: int) -> tuple[str, str]:
    """The cause and the remedy for an operator that has no schema, or a deprecated one."""
    where = f"version {version} of the domain {domain_name(domain)}"
    known = _histories(is_standard=False) | _histories(is_standard=True)
    usable = [s.since_version for s in known.get((domain, operator), ()) if not s.deprecated]
    later = next((since for since in usable if since > version), None)
    upgrade = f"export the model with version {later} or later of {domain_name(domain)}"
    if schema := schema_of(domain, operator, version):
        downgrade = (
            f"export the model with version {schema.since - 1} or earlier of {domain_name(domain)}"
        )
        if operator in _SUCCESSORS:
            downgrade += f", or use {_SUCCESSORS[operator]}"
        return f"{operator} is deprecated in {where}", upgrade if later else downgrade
    cause = f"unknown operator: there is no {operator!r} in {where}"
    if later:
        return f"{cause}; it was added in version {later}", upgrade
    names = [name for home, name in known if home == domain]
    homes = sorted(home for home, name in known if name == operator)
    if names and homes:
        return cause, f"put the node in the domain {domain_name(homes[0])}, and import that"
    remedy = (
        "export the model without it, define it as a local function, or register its library "
        "with `SessionOptions.register_custom_ops_library`"
    )
    if close := difflib.get_close_matches(operator[:80].lower(), map(str.lower, names), 1, 0.8):
        meant = next(name for name in names if name.lower() == close[0])
        remedy = f"if {meant} was meant, correct the name; otherwise {remedy}"
    return cause, remedy


@cache
def _histories(is_standard: bool) -> dict[_Operator, list[Any]]:
    if is_standard:
        schemas = onnx.defs.get_all_schemas_with_history()
    else:
        from onnxruntime.capi import onnxruntime_pybind11_state

        schemas = onnxruntime_pybind11_state.get_all_operator_schema()
    histories: dict[_Operator, list[Any]] = {}
    for schema in sorted(schemas, key=lambda schema: schema.since_version):
        histories.setdefault((schema.domain, schema.name), []).append(schema)
    return histories


def _converted(schema: Any, is_standard: bool) -> OperatorSchema:
    def parameter(formal: Any) -> Parameter:
        variable = formal.type_str if is_standard else formal.typeStr
        is_uniform = formal.is_homogeneous if is_standard else formal.isHomogeneous
        variable = variable if is_uniform else ""
        is_required = formal.option.name == "Single"
        return Parameter(formal.name, variable, frozenset(formal.types), is_required)

    attributes = schema.attributes
    return OperatorSchema(
        schema.since_version,
        is_standard,
        schema.deprecated,
        Parameters(tuple(map(parameter, schema.inputs)), schema.min_input, schema.max_input),
        Parameters(tuple(map(parameter, schema.outputs)), schema.min_output, schema.max_output),
        {name: int(attribute.type) for name, attribute in attributes.items()},
        tuple(sorted(name for name, attribute in attributes.items() if attribute.required)),
    )
