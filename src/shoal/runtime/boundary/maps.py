"""Maps and labels at a model's edges: from dicts to the core's tensors, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, repeat
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.python_objects import ObjectLoops
from shoal.base.cache import Cache
from shoal.errors import InputError
from shoal.model.signature import Edge, NodeArg, Signature, numpy_dtype


@dataclass(frozen=True)
class MapColumns:
    """A map for each row, as a column for each key. A key that a row lacks is 0, or ""."""

    keys: Sequence[Any]
    values: NDArray[Any]

    def dicts(self) -> list[dict[Any, Any]]:
        return [dict(zip(self.keys, row, strict=True)) for row in self.values.tolist()]


class Edges:
    """`signature` is the model's own, given that of its core."""

    def __init__(self, edges: Sequence[Edge], core: Signature, cache: Cache) -> None:
        by_name = {edge.name: edge for edge in edges}
        maps = {edge.name for edge in edges if edge.kind in ("DictVectorizer", "CastMap")}
        self.inputs = {
            a.name: MapConverter(by_name[a.name], a) for a in core.inputs if a.name in maps
        }
        self.outputs = {a.name: by_name[a.name] for a in core.outputs if a.name in by_name}
        self.notes = [edge.note for edge in edges]
        self._labels = {e.name: np.array(e.keys, object) for e in edges if e.kind == "labels"}
        keys = {edge.name: tuple(edge.keys) for edge in edges if edge.kind == "ZipMap"}
        self._keys = {name: (own, dict.fromkeys(own)) for name, own in keys.items()}
        self._cache = cache

        def outside(arg: NodeArg) -> NodeArg:
            edge = by_name.get(arg.name)
            if edge is None:
                return arg
            return NodeArg(
                arg.name, edge.type, list(arg.shape) if edge.type == "tensor(string)" else []
            )

        inputs, outputs = ([*map(outside, part)] for part in (core.inputs, core.outputs))
        self.signature = replace(core, inputs=inputs, outputs=outputs)

    def to_core(self, feed: Any) -> Any:
        if not self.inputs or (type(feed) is not dict and not isinstance(feed, Mapping)):
            return feed
        maps = {name: self.inputs[name].tensor(feed[name]) for name in self.inputs if name in feed}
        return {**feed, **maps}

    def rows_in(self, core_feed: Mapping[str, Any]) -> int:
        """How many dicts each of the inputs that are maps was given."""
        counts = {len(core_feed[name]) for name in self.inputs}
        if len(counts) > 1:
            raise InputError(
                "the lists of dicts differ in length", hint="give one dict for each row"
            )
        return counts.pop()

    def row(self, feed: Mapping[str, Any], i: int) -> dict[str, Any]:
        """The feed with one of each list of dicts."""
        return {name: x[i] if name in self.inputs else x for name, x in feed.items()}

    def from_core(self, names: Sequence[str], values: list[Any], *, dicts: bool) -> list[Any]:
        """Converts in place. Without `dicts`, maps come as `MapColumns`."""
        for i, name in enumerate(names):
            if name in self._labels:
                values[i] = self._labels[name][values[i]]
            elif name in self.outputs:
                keys, scores = self.outputs[name].keys, values[i]
                if scores.ndim not in (1, 2) or scores.shape[-1] != len(keys):
                    raise InputError(
                        f"output {name!r} has {len(keys)} keys, but values of shape {scores.shape}",
                        hint="check the feed's shape; `shoal check` says if the model is at fault",
                    )
                rows = scores if scores.ndim == 2 else scores[None]
                if dicts:
                    rows = np.ascontiguousarray(rows, np.float32)
                    values[i] = self._loops.dicts(rows, len(rows), *self._keys[name])
                else:
                    values[i] = MapColumns(keys, rows)
        return values

    @cached_property
    def _loops(self) -> ObjectLoops:
        return ObjectLoops(self._cache)


class MapConverter:
    """`keys` are the columns of the core's tensor; None if those are whatever keys are given."""

    def __init__(self, edge: Edge, core: NodeArg) -> None:
        self._edge, self._dtype = edge, numpy_dtype(core) or np.dtype(object)
        key, _, value = edge.type.removeprefix("map(").removesuffix(")").partition(",")
        self.key_type: type = str if key == "string" else int
        self.value_dtype = numpy_dtype(NodeArg("", value, [])) or np.dtype(object)
        self.keys: Sequence[Any] | None = edge.keys or (range(edge.width) if edge.width else None)
        self._column = {key: i for i, key in enumerate(dict.fromkeys(edge.keys))}
        is_vectorizer = 0 < len(self._column) == len(edge.keys)
        self._takes_floats = is_vectorizer and self.value_dtype == self._dtype == np.float32

    def tensor(self, given: Any) -> NDArray[Any]:
        """From a dict, a list of dicts, or `MapColumns` with exactly `keys`."""
        if self._takes_floats and type(given) is dict and (single := self._row(given)) is not None:
            return single
        if isinstance(given, MapColumns):
            return self._cast(given.values)
        rows = [given] if isinstance(given, Mapping) else given
        if not isinstance(rows, list | tuple) or not all(isinstance(x, Mapping) for x in rows):
            raise self._refusal(f"is a {type(given).__name__}", "give a dict, or a list of dicts")
        keys = list(chain.from_iterable(rows))
        self._check(keys, str if self.key_type is str else Integral, "key")
        values = self._cast(self._values(list(chain.from_iterable(row.values() for row in rows))))
        row = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        if self.keys is None:
            if len(set(map(len, rows))) > 1:
                raise self._refusal("has dicts of unequal size", "give each the same keys")
            return values[np.lexsort((keys, row))].reshape(len(rows), len(keys) // (len(rows) or 1))
        if self._edge.kind == "CastMap" and min(keys, default=0) < 0:
            raise self._refusal(f"has the key {min(keys)}", "keys are positions, counted from 0")
        width = len(self._column) or len(self.keys)
        places = (
            map(self._column.get, keys, repeat(width))
            if self._column
            else map(min, keys, repeat(width))
        )
        # ONNX Runtime's CastMap fills with "0.f", where the specification names nothing.
        blank = 0 if self._dtype.kind != "O" else "" if self._column else "0.f"
        table = np.full((len(rows), width + 1), blank, self._dtype)
        table[row, np.fromiter(places, np.intp, len(keys))] = values
        return (
            table[:, :width]
            if width == len(self.keys)
            else table[:, [*map(self._column.__getitem__, self.keys)]]
        )

    def _row(self, given: dict[Any, Any]) -> NDArray[Any] | None:
        """For one dict, a loop beats NumPy. None unless it holds just Python's own types."""
        row = np.zeros(len(self._column), np.float32)
        cells, column, key_type = row.data, self._column, self.key_type
        for key, value in given.items():
            if type(key) is not key_type or type(value) is not float:
                return None
            if key in column:
                cells[column[key]] = value  # type: ignore[call-overload]
        return row[None]

    def _values(self, items: list[Any]) -> NDArray[Any]:
        kind = self.value_dtype.kind
        self._check(items, str if kind == "O" else Real if kind == "f" else Integral, "value")
        try:
            with np.errstate(over="ignore"):
                return np.array(items, self.value_dtype)
        except OverflowError as error:
            raise self._refusal("has a value that is out of range", "scale it down") from error

    def _check(self, items: list[Any], kind: type, role: str) -> None:
        for found in set(map(type, items)):
            if not issubclass(found, kind) and not (found is np.bool_ and kind is not str):
                example = next(item for item in items if type(item) is found)
                raise self._refusal(f"has the {role} {example!r}", f"convert the {role}s")

    def _cast(self, values: NDArray[Any]) -> NDArray[Any]:
        if values.dtype == self._dtype:
            return values
        if self._dtype.kind == "O":
            return np.char.mod("%f", values).astype(object)
        try:
            with np.errstate(invalid="raise", over="ignore"):
                return values.astype(self._dtype)
        except (ValueError, OverflowError, FloatingPointError) as error:
            raise self._refusal(
                f"has a value that is no {self._dtype} ({error})", "correct it"
            ) from error

    def _refusal(self, problem: str, hint: str) -> InputError:
        return InputError(
            f"input {self._edge.name!r} {problem}, but the model takes {self._edge.type}", hint
        )


def joined(rows: Sequence[Any], name: str) -> Any:
    """One output of runs of single rows, as if they had been a batch."""
    if all(isinstance(row, list) for row in rows):
        return list(chain.from_iterable(rows))
    try:
        return np.concatenate([row if row.shape[:1] == (1,) else row[None] for row in rows])
    except ValueError as error:
        raise InputError(
            f"output {name!r} differs in shape from row to row", hint="run one dict at a time"
        ) from error
