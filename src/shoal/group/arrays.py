"""Checks arrays, describes them to peers, and walks them in pieces, never copying one whole."""

import importlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from shoal.errors import InputError
from shoal.group.transport.links import Array

FOLDS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "product": np.multiply,
    "min": np.minimum,
    "minimum": np.minimum,
    "max": np.maximum,
    "maximum": np.maximum,
}
_FOLD_NAMES: dict[np.ufunc, str] = {
    np.add: "sum",
    np.multiply: "prod",
    np.minimum: "min",
    np.maximum: "max",
}


def numeric(x: object, name: str = "x") -> Array:
    hint = "pass a NumPy array of numbers"
    try:
        array = np.asarray(x)
    except Exception as error:  # Other libraries' arrays refuse with errors of their own.
        raise InputError(f"`{name}` is not an array: {error}", hint) from None
    if array is not x and isinstance(x, np.ndarray) and np.ma.is_masked(x):
        raise InputError(f"`{name}` has masked elements", "replace them with its `filled` method")
    if array.dtype.kind not in "biufc" and array.dtype.type.__module__ != "ml_dtypes":
        what = "None" if x is None else f"of dtype {array.dtype}"
        raise InputError(f"`{name}` is {what}", hint)
    return array


def fold_named(op: object) -> tuple[np.ufunc, str]:
    """The function, and the one name by which members compare it."""
    if not isinstance(op, str) or op not in FOLDS:
        raise InputError(f"there is no reduction {op!r}", "use 'sum', 'prod', 'min' or 'max'")
    return FOLDS[op], _FOLD_NAMES[FOLDS[op]]


def is_exact(fold: np.ufunc, dtype: np.dtype[Any]) -> bool:
    """Whether all CPUs give the same bits. Not so for min(0, −0), or a complex product."""
    if dtype.kind in "biu":
        return True
    if fold is np.add:
        return dtype.char in "efdFD"
    return fold is np.multiply and dtype.char in "efd"


def check_out(out: object, x: Array) -> None:
    if not isinstance(out, np.ndarray) or out.shape != x.shape or out.dtype != x.dtype:
        what = f"{out.dtype} {out.shape}" if isinstance(out, np.ndarray) else type(out).__name__
        raise InputError(
            f"`out` is {what}, but `x` is {x.dtype} {x.shape}", "pass `np.empty_like(x)`"
        )
    if not out.flags.writeable:
        raise InputError("`out` is read-only", "pass `np.empty_like(x)`")
    if np.may_share_memory(x, out) and _overlap(x, out):
        raise InputError(
            "`out` overlaps `x`, which must outlast a failed call", "pass a separate array"
        )


def _overlap(x: Array, out: Array) -> bool:
    try:
        return np.shares_memory(x, out, max_work=100_000)  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def to_json(value: object) -> Array:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def from_json(data: Array) -> Any:
    return json.loads(data.tobytes())


def describe(x: Array) -> Array:
    foreign = x.dtype.type.__module__ == "ml_dtypes"
    return to_json([x.dtype.name if foreign else x.dtype.str, x.shape])


def empty_as(description: Array) -> Array:
    name, shape = from_json(description)
    dtype = getattr(importlib.import_module("ml_dtypes"), name) if name.isidentifier() else name
    return numeric(np.empty(shape, dtype))


def pieces(x: Array, count: int) -> Iterator[Array]:
    """Contiguous runs of `count` elements in C order: views if possible, and otherwise copies."""
    flat = _flat(x)
    for start in range(0, x.size, count):
        yield np.ascontiguousarray(flat[start : start + count])


def windows(out: Array, count: int) -> Iterator[Array]:
    """Like `pieces`, for writing. A copy is written back when the next one is asked for."""
    if out.flags.c_contiguous:
        yield from pieces(out, count)
        return
    flat = _flat(out)
    for start in range(0, out.size, count):
        window = np.empty(min(count, out.size - start), out.dtype)
        yield window
        flat[start : start + count] = window


def _flat(x: Array) -> Any:
    x = x.squeeze()  # `flat` is slow, and takes at most 32 axes.
    return x.reshape(-1) if x.ndim == 1 or x.flags.c_contiguous else x.flat
