"""Finds and replaces what lies inside a piece of a plan, which is tuples and dataclasses."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from shoal.base.sizes import Polynomial, symbols_of

T = TypeVar("T")
Part = TypeVar("Part")

# Most of a plan's parts are of these types, which hold no others.
LEAVES = frozenset({int, str, bool, float, type(None)})


def parts_of(value: object, kind: type[T]) -> Iterator[T]:
    """Everything of a given class inside a piece of a plan."""
    waiting = [value]
    while waiting:
        part = waiting.pop()
        if type(part) in LEAVES:
            continue
        if isinstance(part, kind):
            yield part
        elif isinstance(part, tuple):
            waiting += part[::-1]
        elif hasattr(part, "__dataclass_fields__"):
            waiting += reversed(vars(part).values())


def with_parts(value: T, kind: type[Part], change: Callable[[Part], Any]) -> T:
    """A piece of a plan with everything of a given class in it changed."""
    if type(value) in LEAVES:
        return value
    changed: Any = value
    if isinstance(value, kind):
        changed = change(value)
    elif isinstance(value, tuple):
        changed = tuple([with_parts(item, kind, change) for item in value])
    elif hasattr(value, "__dataclass_fields__"):
        fields = {name: with_parts(x, kind, change) for name, x in vars(value).items()}
        changed = type(value)(**fields)
    result: T = changed
    return result


def symbols_in(value: object) -> list[str]:
    return sorted({name for dim in parts_of(value, Polynomial) for name in symbols_of(dim)})
