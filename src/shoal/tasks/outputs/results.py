"""Decides which outputs are written, and reduces each feed's to one value a row."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.errors import InputError, UnsupportedError
from shoal.model.signature import numpy_dtype
from shoal.tables.arrays import tensor_type
from shoal.tasks.feeder import Feeder, Tensors, fixed_batch

if TYPE_CHECKING:
    from shoal.runtime.model import Model

# Stands for a size that the model leaves open, where only memory depends on it.
_GUESSED_SIZE = 512
_TINY = 1e-300


@dataclass(frozen=True)
class ResultColumn:
    """A column of the output file. `sizes` is one row's shape, with None for an open size.

    With a `column`, it is only that one of the output's: a map's key, or all of a [batch, 1].
    With `pool`, it is what that makes of the vectors of each row's tokens.
    With `derive`, it is what that makes of the output and its number of rows.
    If it is `fixed`, a vector of known size is written as a list of that size.
    """

    name: str
    output: str
    dtype: np.dtype[Any]
    sizes: tuple[int | None, ...]
    per_token: bool = False
    pool: Callable[[NDArray[Any]], NDArray[Any]] | None = None
    normalize: bool = False
    column: int | None = None
    derive: Callable[[NDArray[Any], int], NDArray[Any]] | None = None
    fixed: bool = False

    @property
    def field(self) -> pa.Field:
        if self.fixed and len(self.sizes) == 1 and self.sizes[0]:
            return pa.field(self.name, pa.list_(tensor_type(self.dtype, 0), self.sizes[0]))
        return pa.field(self.name, tensor_type(self.dtype, len(self.sizes)))

    def row_bytes(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        """About how much each row's value will take."""
        sizes = self.sizes[self.per_token :]
        size = self.dtype.itemsize * math.prod(size or _GUESSED_SIZE for size in sizes)
        return tokens * size if self.per_token else np.full_like(tokens, size)

    def by_rows(self, output: Any, rows: int) -> NDArray[Any]:
        """The model's output for a feed of `rows` rows, checked to have them as its first axis."""
        if self.derive:
            return self.derive(output, rows)
        is_tensor = isinstance(output, np.ndarray)
        tensor: NDArray[Any] = output if is_tensor else output.values
        rank = 1 + len(self.sizes) + bool(self.pool)
        if self.column is not None and tensor.ndim == 2 and (tensor.shape[1] == 1 or not is_tensor):
            tensor = tensor[:, self.column]
        if rows == 1 and tensor.ndim == rank - 1 == 0:  # A Squeeze took the batch axis too.
            return tensor[None]
        if tensor.ndim != rank or len(tensor) != rows:
            raise UnsupportedError(
                f"the model's output {self.output!r} has shape {list(tensor.shape)} for a batch "
                f"of {rows}, where one value of rank {rank - 1} for each row was expected",
                hint="export the model with the batch as the first axis of every output, "
                "and with the other sizes declared as they are",
            )
        return tensor

    def reduce(self, tensor: NDArray[Any], tokens: int | None) -> NDArray[Any]:
        """The values for some rows, in each of which any padding starts at `tokens`."""
        # NaN and infinity pass through as the model gave them, without warnings.
        with np.errstate(all="ignore"):
            if self.pool:
                tensor = self.pool(tensor[:, :tokens])
            elif self.per_token:
                tensor = tensor[:, :tokens]
            # The copy lets go of the whole output, of which this may be a small view.
            tensor = tensor.astype(self.dtype)
            return unit_length(tensor) if self.normalize else tensor


def unit_length(vectors: NDArray[Any]) -> NDArray[Any]:
    """A vector of zeros stays as it is."""
    wide = vectors.astype(np.float64)
    wide /= np.maximum(np.sqrt(np.vecdot(wide, wide)), _TINY)[..., None]
    return wide.astype(vectors.dtype)


def check_writable(engine: Model, names: Sequence[str]) -> None:
    maps = _map_keys(engine)
    for arg in engine.signature.outputs:
        if arg.name in names and numpy_dtype(arg) is None and arg.name not in maps:
            raise UnsupportedError(
                f"the model's output {arg.name!r} is {arg.type}, which no column can hold",
                hint="choose others with --outputs, or export the model with tensors as outputs "
                "or with a ZipMap as its last step",
            )


def as_columns(engine: Model, tensors: Sequence[ResultColumn]) -> list[ResultColumn]:
    """These, and a column for each key of the model's maps, in the order of its outputs."""
    results = list(map(_without_lone_axis, tensors))
    for name, keys in _map_keys(engine).items():
        # Of a key that is listed twice, a dict would hold the last value.
        places = {f"{name}.{key}": place for place, key in enumerate(keys)}
        results += [
            ResultColumn(n, name, np.dtype(np.float32), (), column=i) for n, i in places.items()
        ]
    if repeated := [name for name, n in Counter(r.name for r in results).items() if n > 1]:
        raise UnsupportedError(
            f"an output and a map's key would both be written as {repeated[0]!r}",
            hint="rename the output with `shoal edit`",
        )
    order = [arg.name for arg in engine.signature.outputs]
    return sorted(results, key=lambda result: order.index(result.output))


def describe_tensors(
    engine: Model, feeder: Feeder, *, of_tokens: bool = False, classical: bool = False
) -> list[ResultColumn]:
    """`classical` says that the model is a forest, a linear model or the like."""
    outputs = [arg for arg in engine.signature.outputs if numpy_dtype(arg) is not None]
    inputs, shapes = engine.signature.inputs, [arg.shape for arg in outputs]
    token_axes: set[int | str | None] = {n for arg in inputs for n in arg.shape[1:2]}
    # Exporters declare a regressor's output as [batch, 1], however many targets it has.
    doubted = [classical and shape[1:] == [1] for shape in shapes]
    if not all(shapes) or any(doubted):
        # The file's schema comes before its rows, so ask the model what it does not declare.
        example = feeder.example()
        try:
            tensors = example_outputs(engine, example, [arg.name for arg in outputs])
        except InputError:
            if not all(shapes):
                raise
        else:
            shapes = [
                list(tensor.shape) if doubt or not shape else shape
                for shape, doubt, tensor in zip(shapes, doubted, tensors, strict=True)
            ]
        token_axes.update(n for tensor in example.values() for n in np.shape(tensor)[1:2])

    results = []
    for arg, shape in zip(outputs, shapes, strict=True):
        # In [batch, n], a number that equals a fixed length is more likely a vector's width.
        per_token = of_tokens and (
            (len(shape) > 2 and (shape[1] in token_axes or not isinstance(shape[1], int)))
            or (len(shape) == 2 and isinstance(shape[1], str) and shape[1] in token_axes)
        )
        dtype = np.dtype(np.float32 if arg.type == "tensor(float16)" else numpy_dtype(arg))
        sizes = tuple(size if isinstance(size, int) and size > 0 else None for size in shape[1:])
        results.append(ResultColumn(arg.name, arg.name, dtype, sizes, per_token))
    return results


def example_outputs(engine: Model, row: Tensors, names: Sequence[str]) -> list[NDArray[Any]]:
    """What the model gives for a feed of one `row`, or of as many copies as it insists on."""
    rows = fixed_batch(engine.signature.inputs) or 1
    feed = {name: x.repeat(rows, axis=0) for name, x in row.items()} if rows > 1 else row
    [tensors] = engine.run_batches([feed], names)
    return tensors


def _map_keys(engine: Model) -> dict[str, Sequence[Any]]:
    return {
        name: edge.keys for name, edge in engine.info.edges.outputs.items() if edge.kind == "ZipMap"
    }


def _without_lone_axis(result: ResultColumn) -> ResultColumn:
    is_lone = result.sizes == (1,) and not (result.per_token or result.pool or result.normalize)
    return replace(result, sizes=(), column=0) if is_lone else result
