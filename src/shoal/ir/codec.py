"""Plans to JSON data and back. Only the classes listed here can be built from a file."""

import dataclasses
from typing import Any

from shoal.base.sizes import Atom, Polynomial
from shoal.ir import regions, steps
from shoal.ir.parts import LEAVES

_SIZES = {"Polynomial": Polynomial, "Atom": Atom}
_CLASSES = {
    name: value
    for name, value in (vars(steps) | vars(regions)).items()
    if isinstance(value, type) and dataclasses.is_dataclass(value)
}
_FIELDS = {name: [x.name for x in dataclasses.fields(kind)] for name, kind in _CLASSES.items()}


def encode(value: Any) -> Any:
    if type(value) in LEAVES:
        return value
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
        return tuple([item if type(item) in LEAVES else decode(item) for item in data])
    if isinstance(data, dict):
        ((name, fields),) = data.items()
        if name in _SIZES:
            return _SIZES[name](*decode(fields))
        return _CLASSES[name](**dict(zip(_FIELDS[name], decode(fields), strict=True)))
    return data
