"""Plans to JSON data and back. Only the classes listed here can be built from a file."""

import dataclasses
from typing import Any

from shoal.base.sizes import Atom, Polynomial
from shoal.ir import regions, steps

_SIZES = {"Polynomial": Polynomial, "Atom": Atom}
_CLASSES = {
    name: value
    for name, value in (vars(steps) | vars(regions)).items()
    if isinstance(value, type) and dataclasses.is_dataclass(value)
}


def encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    if isinstance(value, Polynomial):
        return {"Polynomial": [encode(value.terms)]}
    if isinstance(value, Atom):
        return {"Atom": encode((value.kind, value.args, value.low, value.high))}
    if dataclasses.is_dataclass(value):
        return {type(value).__name__: [encode(item) for item in vars(value).values()]}
    return value


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(decode, data))
    if isinstance(data, dict):
        ((name, fields),) = data.items()
        if name in _SIZES:
            return _SIZES[name](*map(decode, fields))
        names = (field.name for field in dataclasses.fields(_CLASSES[name]))
        return _CLASSES[name](**dict(zip(names, map(decode, fields), strict=True)))
    return data
