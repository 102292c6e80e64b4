"""The types of the columns that a JSON Schema describes, and an answer's cells in them."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from shoal.tables.json_text import holds_json, json_field

_TYPES = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
}
_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
# With any of these, an object may need keys beyond its `properties`.
_OPEN = {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties", "enum", "const"}
# JSON's readers agree on integers up to here, and llguidance holds bounds as doubles.
_MOST_INTEGER = 2**53 - 1
# References can multiply a small schema.
_MOST_NODES = 2000


class Fields:
    """A column for each of an object's properties, or one named `value` for anything else.

    A value that has no one type is written as JSON. The `narrowed` schema admits only answers that
    the given one does, and that the columns can hold: no keys that it does not name, and no
    integers beyond 53 bits.
    """

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._root, self._nodes = schema, 0
        self.narrowed, self._whole = self._walk("value", schema, ("#",))
        self._is_object = pa.types.is_struct(self._whole.type)
        self.columns: list[pa.Field] = list(self._whole.type) if self._is_object else [self._whole]

    def cells(self, answer: str) -> list[Any]:
        value = _cell(self._whole, json.loads(answer))
        if not self._is_object:
            return [value]
        return [value and value[column.name] for column in self.columns]

    def _walk(self, name: str, node: Any, within: tuple[str, ...]) -> tuple[Any, pa.Field]:
        """The narrowed node, and its field. It lies `within` the targets of these references."""
        self._nodes += 1
        if not isinstance(node, dict) or self._nodes > _MOST_NODES:
            return node, json_field(name)
        rules = node.keys() - _ANNOTATIONS
        notes = {key: node[key] for key in node.keys() - rules}
        if rules == {"$ref"} and node["$ref"] not in within:
            if isinstance(target := self._target(node["$ref"]), dict):
                return self._walk(name, target | notes, (*within, node["$ref"]))
        elif rules in ({"anyOf"}, {"oneOf"}, {"allOf"}):
            [key] = rules
            # Of several, each `oneOf` also excludes what the others admit, so it is left as it is.
            walked = [self._walk(name, each, within) for each in node[key]]
            fields = [field for _, field in walked if field.type != pa.null()]
            is_free = key == "anyOf" or len(fields) == 1
            return node | {key: [x for x, _ in walked]} if is_free else node, _common(name, fields)
        kinds = _kinds(node)
        if kinds == {"object"} and node.get("properties"):
            return self._object(name, node, within)
        if kinds == {"array"} and "items" in node and "prefixItems" not in node:
            items, item = self._walk("item", node["items"], within)
            field = json_field(name) if holds_json(item) else pa.field(name, pa.list_(item.type))
            return {"type": "array"} | node | {"items": items}, field
        if kinds == {"integer"} and not node.keys() & {"enum", "const"}:
            node = {"minimum": -_MOST_INTEGER, "maximum": _MOST_INTEGER} | node
        if kinds is None or not kinds <= _TYPES.keys():
            return node, json_field(name)
        fields = [pa.field(name, _TYPES[kind]) for kind in kinds]
        return node, _common(name, fields) if fields else pa.field(name, pa.null())

    def _object(
        self, name: str, node: dict[str, Any], within: tuple[str, ...]
    ) -> tuple[Any, pa.Field]:
        walked = {key: self._walk(key, each, within) for key, each in node["properties"].items()}
        is_closed = set(node.get("required", ())) <= walked.keys() and not node.keys() & _OPEN
        node = {"type": "object", **({"additionalProperties": False} if is_closed else {}), **node}
        properties = {key: narrowed for key, (narrowed, _) in walked.items()}
        kind = pa.struct([field for _, field in walked.values()])
        return node | {"properties": properties}, pa.field(name, kind)

    def _target(self, reference: str) -> Any:
        node: Any = self._root if reference.startswith("#/") else None
        for key in unquote(reference).split("/")[1:]:
            key = key.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        return node


def _kinds(node: dict[str, Any]) -> set[str] | None:
    """The JSON types that it may have beside null, or None for any."""
    if stated := node.get("type"):
        kinds = {stated} if isinstance(stated, str) else set(stated)
    elif "enum" in node or "const" in node:
        kinds = {_NAMES.get(type(each), "") for each in node.get("enum", [node.get("const")])}
    else:
        return {"object"} if "properties" in node else {"array"} if "items" in node else None
    return kinds - {"null"}


def _common(name: str, fields: list[pa.Field]) -> pa.Field:
    if fields and all(each.equals(fields[0], check_metadata=True) for each in fields):
        return fields[0]
    are_numbers = {each.type for each in fields} == {pa.int64(), pa.float64()}
    return pa.field(name, pa.float64()) if are_numbers else json_field(name)


def _cell(field: pa.Field, value: Any) -> Any:
    kind = field.type
    if value is None:
        return None
    if holds_json(field):
        return json.dumps(value, ensure_ascii=False)
    if pa.types.is_struct(kind):
        return {each.name: _cell(each, value.get(each.name)) for each in kind}
    if pa.types.is_list(kind):
        return [_cell(kind.value_field, each) for each in value]
    if kind == pa.int64() and abs(value := int(value)) >= 2**63:
        raise OverflowError(f"{field.name} is too large an integer")
    return float(value) if kind == pa.float64() else value
