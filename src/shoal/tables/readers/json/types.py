"""Finds the Arrow type that holds every value of a JSON column without loss."""

from typing import Any

import pyarrow as pa

from shoal.tables.readers.json.numbers import Spelled

# Beyond these an object is a map or a tree rather than a record, and stays JSON.
_MAX_MEMBERS = 256
_MAX_DEPTH = 16


class JsonType:
    """The kinds of value seen so far at one place in a file's objects."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[type] = set()
        self._largest_integer = 0
        self._item: JsonType | None = None
        self._members: dict[str, JsonType] = {}

    def add(self, value: Any) -> None:
        if value is None:
            return
        kind = type(value)
        if kind is Spelled and Spelled not in self._kinds and value.is_exact():
            kind = float
        self._kinds.add(kind)
        if kind is int:
            self._largest_integer = max(self._largest_integer, value, -value - 1)
        elif kind is list and self._depth < _MAX_DEPTH:
            self._item = self._item or JsonType(self._depth + 1)
            for item in value:
                self._item.add(item)
        elif kind is dict and self._depth < _MAX_DEPTH:
            for name, member in value.items():
                if len(self._members) > _MAX_MEMBERS:
                    break
                if name not in self._members:
                    self._members[name] = JsonType(self._depth + 1)
                self._members[name].add(member)

    def may_have_fractions(self) -> bool:
        return not self._kinds <= {str, int, bool}

    def is_nested(self) -> bool:
        return bool(self._kinds & {list, dict})

    def arrow_type(self) -> pa.DataType | None:
        """None where no single type is faithful, as for numbers mixed with text, or 1e400."""
        if self._kinds <= {str}:
            return pa.string()
        if self._kinds == {bool}:
            return pa.bool_()
        if self._kinds == {int}:
            return pa.int64() if self._largest_integer < 2**63 else None
        if self._kinds <= {int, float}:
            return pa.float64() if self._largest_integer < 2**53 else None
        if self._kinds == {list} and self._item:
            item = self._item.arrow_type()
            return None if item is None else pa.list_(item)
        if self._kinds == {dict} and 0 < len(self._members) <= _MAX_MEMBERS:
            members = {name: member.arrow_type() for name, member in self._members.items()}
            return None if any(kind is None for kind in members.values()) else pa.struct(members)
        return None
