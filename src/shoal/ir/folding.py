"""What each elementwise primitive means, and its value on constants and symbolic sizes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.base.sizes import Dim, at_most, divide, floor_divide, greatest, least
from shoal.ir.guards import is_modest
from shoal.model.trees.forest import probit

# Tensors of sizes are as long as a rank; anything longer is data.
MAX_SIZES = 16
_LARGE = 1 << 16


def _divide(a: Any, b: Any) -> Any:
    """Integers round toward zero, as in ONNX."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _quantise(x: Any, scale: Any, zero: Any) -> Any:
    """To an unsigned byte. Ties round to even, and NaN gives 0."""
    return np.fmin(np.fmax(np.rint(x / scale) + zero, 0), 255)


def _insist(holds: Any) -> Any:
    """A kernel leaves a feed for which this is false to ONNX Runtime."""
    if not holds.all():
        raise ValueError("a constant that the operator refuses")
    return holds


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "fmod": np.fmod,  # With the sign of the dividend.
    "sqrt": np.sqrt,
    "expm1": np.expm1,
    "softplus": lambda x: np.logaddexp(0, x),
    "atan": np.arctan,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "probit": probit,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "isnan": np.isnan,
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
    "not": np.logical_not,
    "where": np.where,
    "insist": _insist,
    "cast": lambda x: x,
    "halve": lambda x: x,  # A cast to float16 that later arithmetic may skip.
    "quantise": _quantise,
    "dequantise": lambda levels, scale, zero: (levels - zero) * scale,
    "rescale": np.multiply,  # Integer sums times their unit, which a `quantise` may take over.
    "flip": lambda x: x.view(np.uint8) ^ 128,  # Between int8 and uint8, keeping the order.
}
CONVERSIONS = frozenset({"cast", "halve", "quantise", "flip"})
PREDICATES = frozenset({"eq", "lt", "le", "isnan"})


def _decide(certainly: bool, certainly_not: bool) -> bool | None:
    return True if certainly else False if certainly_not else None


def _quotient(a: Dim, b: Dim) -> Dim | None:
    is_floor = isinstance(b, int) and b > 0 and at_most(0, a)
    return floor_divide(a, b) if is_floor else divide(a, b)


# None means that the answer depends on the sizes, so a kernel has to work it out.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _quotient,
    "min": least,
    "max": greatest,
    "abs": lambda a: a if at_most(0, a) else None,
    "eq": lambda a, b: _decide(a == b, at_most(a + 1, b) or at_most(b + 1, a)),
    "lt": lambda a, b: _decide(at_most(a + 1, b), at_most(b, a)),
    "le": lambda a, b: _decide(at_most(a, b), at_most(b + 1, a)),
    "where": lambda condition, a, b: a if condition else b,
    "cast": lambda a: a,
}


def _fits(size: Dim | None, dtype: str) -> bool:
    """Sizes never overflow, so what would wrap around is left to a kernel."""
    if isinstance(size, int) and dtype == "int32":
        return -(2**31) <= size < 2**31
    return size is not None and is_modest(size)


def reshaped(array: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
    """Transposed filters are copied a few at a time, which keeps their lines in the cache."""
    if array.ndim > 2 and array.size > _LARGE and array.strides[-1] > array.strides[0] > 0:
        source, array = array, np.empty(array.shape, array.dtype)
        for start in range(0, array.shape[-1], 16):
            array[..., start : start + 16] = source[..., start : start + 16]
    return array.reshape(shape)


def reduced(kind: str, array: NDArray[Any], axis: int) -> NDArray[Any]:
    """The sum, max or min along an axis, which stays. Floats are added in float64."""
    if kind != "sum":
        return np.asarray(getattr(array, kind)(axis, keepdims=True))
    with np.errstate(all="ignore"):
        total = array.sum(axis, np.float64 if array.dtype.kind == "f" else None, keepdims=True)
        return np.asarray(total).astype(array.dtype)


def normalised(array: NDArray[Any], axis: int, *, center: bool, epsilon: float) -> NDArray[Any]:
    x = array.astype(np.float64)
    with np.errstate(all="ignore"):
        x -= x.mean(axis, keepdims=True) if center else 0
        return np.asarray(x / np.sqrt(np.square(x).mean(axis, keepdims=True) + epsilon))


def fold(op: str, arrays: Sequence[NDArray[Any]], dtype: str) -> NDArray[Any] | None:
    """The result, or None if it cannot be known before the model runs."""
    if any(array.dtype == object for array in arrays):
        too_long = np.broadcast(*arrays).size > MAX_SIZES
        if op not in _ON_SIZES or too_long or (op == "cast" and dtype not in ("int32", "int64")):
            return None
        on_each = np.frompyfunc(_ON_SIZES[op], len(arrays), 1)
        sizes = np.asarray(on_each(*(array.astype(object) for array in arrays)), object)
        return sizes if all(_fits(size, dtype) for size in sizes.flat) else None
    with np.errstate(all="ignore"):
        return np.asarray(ELEMENTWISE[op](*arrays)).astype(dtype)
