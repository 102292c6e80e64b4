"""The boundary. Generated code trusts its arguments, so every feed is checked here first."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.base.sizes import Shape, evaluate, name_of
from shoal.errors import InputError
from shoal.ir.steps import OutsidePlan, Tensor
from shoal.model.signature import NodeArg, Signature, numpy_dtype

Feed = Mapping[str, Any]

# From here on, NumPy checks them sooner than Python.
_MANY_STRINGS = 128
_SURROGATE = re.compile("[\ud800-\udfff]")


class Boundary:
    def __init__(self, signature: Signature) -> None:
        arguments = (*signature.overridable, *signature.inputs)
        self._accepted = {arg.name: checker(arg) for arg in arguments}
        self._required = [a.name for a in signature.inputs if not a.type.startswith("optional")]
        self._takes = f"the model takes {_listed(self._required)}"
        self.names = [arg.name for arg in signature.outputs]
        self._known = frozenset(self.names)
        dtypes = {arg.name: numpy_dtype(arg) for arg in signature.inputs}
        self._texts = {name for name, x in dtypes.items() if x is not None and x.kind == "O"}
        self._dtypes = dtypes | dict.fromkeys(self._texts)

    def outputs(self, names: Sequence[str] | None) -> Sequence[str]:
        if names is None:
            return self.names
        if type(names) is not list:
            if isinstance(names, str):
                raise InputError("the outputs must be a list of names", hint=f"write [{names!r}]")
            names = list(names) if isinstance(names, Iterable) else [names]
        for name in names:
            if not isinstance(name, str) or name not in self._known:
                raise InputError(
                    f"the model has no output {name!r}",
                    hint=f"choose from {_listed(self.names)}",
                )
        return names or self.names

    def feed(self, feed: Feed) -> dict[str, Any]:
        """The feed with each tensor contiguous, aligned and in this machine's byte order."""
        if type(feed) is not dict and not isinstance(feed, Mapping):
            message = f"the feed is a {type(feed).__name__}, not a dict by name"
            raise InputError(message, hint=self._takes)
        accepted, checked = self._accepted, {}
        for name, value in feed.items():
            if name not in accepted:
                raise InputError(f"the model has no input {name!r}", hint=self._takes)
            checked[name] = accepted[name](value)
        if len(checked) < len(accepted):
            for name in self._required:
                if name not in checked:
                    raise InputError(f"input {name!r} is missing", hint=self._takes)
        return checked

    def suits_ort(self, feed: Any, outputs: Any) -> bool:
        """Whether ONNX Runtime is sure to take this call rightly or to refuse it, unchecked."""
        dtypes = self._dtypes
        if type(feed) is not dict or len(feed) != len(dtypes):
            return False
        if outputs is not None and not _are_distinct(outputs):
            return False
        for name, value in feed.items():
            if type(value) is not np.ndarray:
                return False
            if (dtype := dtypes.get(name)) is not None and value.dtype == dtype:
                if not value.flags.aligned:
                    return False
            elif name not in self._texts or not _ort_reads(value):
                return False
        return True


def check_run_options(options: Any) -> None:
    if not hasattr(options, "terminate"):
        raise InputError(f"run_options is a {type(options).__name__}", "give a RunOptions")


def checked_samples(feeds: Any, budget: Any) -> tuple[list[Feed], float]:
    if not isinstance(budget, Real) or not 0 <= float(budget) < math.inf:
        raise InputError(f"the budget is {budget!r}", hint="give a number of seconds")
    is_several = isinstance(feeds, Iterable) and not isinstance(feeds, Mapping)
    samples = list(feeds) if is_several else [feeds]
    if not samples:
        raise InputError("there are no feeds to tune for", hint="give at least one sample feed")
    return samples, float(budget)


def bind(tensors: Iterable[Tensor], values: Mapping[str, Any], sizes: dict[str, int]) -> None:
    """Learn the symbols' sizes from the tensors' shapes, which must be as the plan has them."""
    bound: dict[tuple[int, ...], Shape] = {}
    for tensor in tensors:
        array = values[tensor.name]
        # Every layer's cache has the same shape.
        if bound.get(array.shape) == tensor.shape and array.dtype == tensor.dtype:
            continue
        bound[array.shape] = tensor.shape
        if array.ndim != len(tensor.shape) or array.dtype != tensor.dtype:
            raise OutsidePlan(f"{tensor.name!r} is {array.dtype} of shape {array.shape}")
        for axis, (dim, size) in enumerate(zip(tensor.shape, array.shape, strict=True)):
            name = name_of(dim)
            expected = sizes.setdefault(name, size) if name else evaluate(dim, sizes)
            if size != expected:
                raise OutsidePlan(
                    f"axis {axis} of {tensor.name!r} has size {size}, "
                    f"but {dim} is {expected} elsewhere"
                )


def checker(arg: NodeArg) -> Callable[[Any], Any]:
    """What checks a value of this input's type. Maps are left to ONNX Runtime."""
    kind, _, rest = arg.type.partition("(")
    if kind == "tensor":
        return _tensor_checker(arg, numpy_dtype(arg) or _narrow_dtype(rest[:-1]))
    if kind not in ("optional", "seq"):
        return lambda value: value
    inner = checker(replace(arg, type=rest[:-1], shape=arg.shape if kind == "optional" else []))

    def check(value: Any) -> Any:
        if kind == "optional":
            return None if value is None else inner(value)
        if not isinstance(value, list | tuple):
            raise InputError(
                f"input {arg.name!r} is a {type(value).__name__}, but the model takes {arg.type}",
                hint="give a list",
            )
        return [inner(item) for item in value]

    return check


def _narrow_dtype(element: str) -> np.dtype[Any]:
    import onnx

    return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(element.upper()))


def _tensor_checker(arg: NodeArg, dtype: np.dtype[Any]) -> Callable[[Any], NDArray[Any]]:
    """As `_tensor`, but quick for an array that is right as it is."""
    rank, is_numeric = len(arg.shape), dtype.kind != "O"
    fixed = [axis for axis, size in enumerate(arg.shape) if type(size) is int and size >= 0]
    sizes_in: Callable[[Any], Any] = itemgetter(*fixed) if fixed else len
    wanted = sizes_in(arg.shape)

    def check(value: Any) -> NDArray[Any]:
        if type(value) is np.ndarray and value.dtype == dtype:
            fits = not rank or (value.ndim == rank and sizes_in(value.shape) == wanted)
            flags = value.flags
            is_plain = flags.c_contiguous and flags.aligned and (is_numeric or _are_strings(value))
            if fits and is_plain:
                return value
        return _tensor(arg, dtype, value)

    return check


def _tensor(arg: NodeArg, dtype: np.dtype[Any], value: Any) -> NDArray[Any]:
    array = value if type(value) is np.ndarray else _as_array(arg, dtype, value)
    if dtype.kind == "O":
        array = _strings(arg, array)
    elif array.dtype != dtype and array.dtype.newbyteorder("=") != dtype:
        raise InputError(
            f"input {arg.name!r} is {array.dtype.name}, but the model takes {dtype}",
            hint=f"convert it with `.astype('{dtype}')`",
        )
    if not _fits(array.shape, arg.shape):
        spelled = ", ".join("?" if dim is None else str(dim) for dim in arg.shape)
        lacks_batch = array.ndim == len(arg.shape) - 1
        raise InputError(
            f"input {arg.name!r} has shape {array.shape}, but the model takes ({spelled})",
            hint="add the batch's axis with `x[None]`" if lacks_batch else "reshape or resize it",
        )
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, dtype, order="C")


def _fits(shape: Sequence[int], declared: Sequence[int | str | None]) -> bool:
    if len(shape) != len(declared):
        return not declared  # An empty shape also stands for an unknown rank.
    for axis, want in enumerate(declared):
        if type(want) is int and want != shape[axis] and want >= 0:
            return False
    return True


def _as_array(arg: NodeArg, dtype: np.dtype[Any], value: Any) -> NDArray[Any]:
    """Python's own numbers take the input's type, unless that would change an integer's value."""
    if type(value).__name__ == "OrtValue":
        return np.asarray(value.numpy())
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise InputError(f"input {arg.name!r} has masked values", hint="fill them with `.filled()`")
    try:
        if hasattr(value, "__array__"):
            return np.asarray(value)
        if dtype.kind == "O":
            return np.array(value, object)
        given = np.asarray(value)
        with np.errstate(all="ignore"):
            array = given.astype(dtype) if given.dtype.kind in "biuf" else None
        if array is not None and ("float" in dtype.name or np.array_equal(array, given)):
            return array
    except (ValueError, TypeError, RuntimeError):
        pass
    raise InputError(
        f"input {arg.name!r} is a {type(value).__name__} that is no regular array of {dtype}",
        hint=f"give a NumPy array of {dtype}, or nested lists of equal length with such values",
    )


def _are_strings(array: NDArray[Any]) -> bool:
    try:
        "".join(array.ravel().tolist())  # Far quicker than asking each for its type.
    except TypeError:
        return False
    return True


def _are_distinct(names: Any) -> bool:
    try:
        return type(names) is list and (len(names) < 2 or len(set(names)) == len(names))
    except TypeError:
        return False


def _ort_reads(texts: NDArray[Any]) -> bool:
    """It ends a string of fixed width at a NUL, and drops one with half a surrogate pair."""
    dtype = texts.dtype
    if dtype.kind != "U" or not dtype.isnative:
        return dtype.kind == "O" and _are_strings(texts)
    if texts.size < _MANY_STRINGS:
        text = texts.item() if texts.size == 1 else "".join(texts.ravel().tolist())
        return "\0" not in text and (text.isascii() or not _SURROGATE.search(text))
    codes = texts.ravel().view(np.uint32)
    return bool(codes.max() < 0xD800 and np.count_nonzero(codes) == np.strings.str_len(texts).sum())


def _strings(arg: NodeArg, array: NDArray[Any]) -> NDArray[Any]:
    """ONNX Runtime misreads fixed-width bytes, and would spell None or NaN out as words."""
    if array.dtype.kind == "U" or _are_strings(array):
        return array.astype(object, copy=False)
    items = array.ravel().tolist()
    try:
        texts = [item.decode() if isinstance(item, bytes) else item for item in items]
    except UnicodeDecodeError as error:
        raise InputError(
            f"input {arg.name!r} holds bytes that are not UTF-8", hint="decode them to str first"
        ) from error
    for item in texts:
        if not isinstance(item, str):
            raise InputError(
                f"input {arg.name!r} holds {item!r}, but the model takes strings",
                hint="convert every value to str, and choose a string for the missing ones",
            )
    return np.array(texts, object).reshape(array.shape)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "nothing"
