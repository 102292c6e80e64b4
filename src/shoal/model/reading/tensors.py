"""Stored tensors: whether their data fit their shapes, in the file or beside it."""

import math
import mmap
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import onnx
from onnx import TensorProto

from shoal.errors import ModelError
from shoal.model.reading import limits
from shoal.model.reading.foreign import FETCH_AGAIN, HEAD_BYTES, placeholder_kind
from shoal.model.reading.source import OWN_FILE, ModelSource

_COPY_AGAIN = "copy the model and its external data again"
_PLAIN_BITS = {"FLOAT": 32, "DOUBLE": 64, "BOOL": 8, "STRING": 8}
# Every other type has its width as the first number in its name.
_BITS = {
    number: _PLAIN_BITS.get(name) or int(re.findall(r"\d+", name)[0])
    for name, number in TensorProto.DataType.items()
    if number != TensorProto.UNDEFINED
}


def byte_size(data_type: int, dims: Iterable[int]) -> int:
    return -(-math.prod(dims) * _BITS.get(data_type, 8) // 8)


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def location(tensor: TensorProto) -> str:
    return _entries(tensor).get("location", "")


def damage(tensor: TensorProto) -> str | None:
    """What is wrong with the tensor, as far as the model's own file shows."""
    kind, dims = tensor.data_type, list(tensor.dims)
    if kind not in _BITS:
        return f"has the element type {kind}, which ONNX does not define"
    if len(dims) > limits.RANK or min(dims, default=0) < 0:
        return f"has the impossible shape {dims[: limits.RANK]}"
    values = getattr(tensor, onnx.helper.tensor_dtype_to_field(kind))
    # Each reading of the field copies it.
    raw_bytes = len(tensor.raw_data)
    if kind == TensorProto.STRING and (raw_bytes or is_external(tensor)):
        return "holds strings, which cannot be stored as raw bytes"
    if is_external(tensor):
        if raw_bytes or values:
            return "has both external data and data of its own"
        return _damaged_range(tensor)
    if raw_bytes:
        unit, has, needs = "bytes", raw_bytes, byte_size(kind, dims)
    else:
        unit, has = "values", len(values)
        needs = byte_size(kind, dims) if _BITS[kind] in (2, 4) else math.prod(dims)
        needs *= 2 if kind in (TensorProto.COMPLEX64, TensorProto.COMPLEX128) else 1
    return None if has == needs else f"has {has:,} {unit}, but its shape {dims} needs {needs:,}"


def defects(tensors: Iterable[TensorProto], source: ModelSource) -> Iterator[ModelError]:
    """One for each damaged tensor, and one for each file of external data that will not do."""
    by_file: dict[str, list[TensorProto]] = {}
    for tensor in tensors:
        if problem := damage(tensor):
            yield ModelError(f"{source.name} is damaged: {_named(tensor)} {problem}", FETCH_AGAIN)
        elif is_external(tensor) and not (source.recipe and location(tensor) == OWN_FILE):
            by_file.setdefault(location(tensor), []).append(tensor)
    for relative, stored in by_file.items():
        try:
            _require_in_file(max(stored, key=lambda t: span(t).stop), source.neighbour(relative))
        except ModelError as error:
            yield error


class ExternalData:
    """Reads what the undamaged tensors of a model, or of its skeleton, leave in files."""

    def __init__(self, source: ModelSource) -> None:
        self._source, self._neighbour = source, cache(source.neighbour)

    def read(self, tensor: TensorProto, part: range | None = None) -> bytes:
        """`part` lies within the tensor's `span`."""
        part = span(tensor) if part is None else part
        if location(tensor) == OWN_FILE:
            return self._source.read_range(part.start, len(part))
        return read(self._neighbour(location(tensor)), part)

    def array_bytes(self, tensor: TensorProto) -> bytes | memoryview:
        """As `read`, for a caller who only looks at them."""
        return self.read(tensor)

    def embed(self, tensors: Iterable[TensorProto]) -> None:
        for tensor in filter(is_external, tensors):
            fill(tensor, self.read(tensor))


class MappedData(ExternalData):
    """Arrays stay in their files, and take memory only from when they are read until `release`."""

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        self._files: dict[Path, mmap.mmap] = {}

    def array_bytes(self, tensor: TensorProto) -> bytes | memoryview:
        name, part = location(tensor), span(tensor)
        path = self._source.path if name == OWN_FILE else self._neighbour(name)
        if path is None or not self._source.is_in_place():
            return self.read(tensor)
        if path not in self._files:
            with path.open("rb") as file:
                self._files[path] = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        return memoryview(self._files[path])[part.start : part.stop]

    def release(self) -> None:
        for pages in self._files.values():
            pages.madvise(mmap.MADV_DONTNEED)


def fill(tensor: TensorProto, content: bytes) -> None:
    tensor.raw_data = content
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _named(tensor: TensorProto) -> str:
    return f"the tensor {tensor.name!r}" if tensor.name else "a constant"


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def span(tensor: TensorProto) -> range:
    start = int(_entries(tensor).get("offset", 0))
    return range(start, start + byte_size(tensor.data_type, tensor.dims))


def _damaged_range(tensor: TensorProto) -> str | None:
    entries = _entries(tensor)
    if not entries.get("location"):
        return "has external data without a location"
    # Two readers could each take another of the locations, and only one would be checked.
    if len(entries) < len(tensor.external_data):
        return "describes its external data twice"
    for key in ("offset", "length"):
        if not re.fullmatch(r"[0-9]{1,18}", entries.get(key, "0")):
            return f"has external data with the {key} {entries[key][:40]!r}"
    has, needs = int(entries.get("length", 0)), byte_size(tensor.data_type, tensor.dims)
    if has not in (0, needs):
        shape = list(tensor.dims)
        return f"has {has:,} bytes of external data, but its shape {shape} needs {needs:,}"
    return None


def _require_in_file(last: TensorProto, path: Path) -> None:
    size, end = path.stat().st_size, span(last).stop
    if found := placeholder_kind(read(path, range(min(size, HEAD_BYTES)))):
        raise ModelError(f"the external data {str(path)!r} is {found[0]}", hint=found[1])
    if size < end:
        raise ModelError(
            f"the external data {str(path)!r} is {'a truncated' if size else 'an empty'} file: "
            f"it has {size:,} bytes, but {_named(last)} ends at {end:,}",
            _COPY_AGAIN,
        )


def read(path: Path, part: range) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(part.start)
            content = file.read(len(part))
    except OSError as error:
        raise ModelError(
            f"cannot read the external data {str(path)!r}: {error.strerror}",
            hint="check the file's permissions",
        ) from error
    if len(content) < len(part):
        raise ModelError(f"the external data {str(path)!r} shrank while it was read", _COPY_AGAIN)
    return content
