"""Made-up feeds whose rows differ, for any model's inputs."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx
from onnx import TensorProto, helper

from shoal.editing.dimensions import evaluate
from shoal.editing.graphs import Array
from shoal.errors import InputError, UnsupportedError
from shoal.model.graph.nodes import attributes_of, fed_inputs, op_of
from shoal.model.graph.value_types import dims_of
from shoal.model.types import size_of

Feed = dict[str, Any]
Values = Literal["varied", "positive", "ones", "zeros"]

_MOST_ELEMENTS = 2**28
_WORDS = ("alpha", "beta", "gamma", "two words", "é")
_KEEPS_VALUES = ("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_VOCABULARY = re.compile(r"(cats|keys|pool|classes)_(string|int64)s|(string|int64)_vocabulary")


@dataclass(frozen=True)
class Style:
    """An open size is `rows` on axis 0. The others take `lengths` in turn, the last repeating."""

    rows: int
    lengths: tuple[int, ...]
    values: Values


# Primes first, which no constant matches by chance; then what images and sound tend to need.
_SIZES = ((5, (7, 11, 13)), (2, (64,)), (1, (3, 64)), (1, (224,)), (1, (512,)), (1, (1,)))
_VALUES: tuple[Values, ...] = ("varied", "positive", "ones", "zeros")


class Samples:
    """For the inputs that the model has now, whatever is done to it later."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.inputs = [deepcopy(value) for value in fed_inputs(graph)]
        self._table_rows = _table_rows(graph)
        known = [
            item.decode(errors="replace") if isinstance(item, bytes) else item
            for node in graph.node
            for name, items in attributes_of(node).items()
            if _VOCABULARY.fullmatch(name)
            for item in items[:100]
        ]
        self._words = [item for item in known if isinstance(item, str)] or _WORDS
        self._keys = [item for item in known if isinstance(item, int)] or range(10)

    def style(self, run: Callable[[Feed], Sequence[Any]]) -> Style:
        """The first that `run` accepts, with finite results if any values give those."""
        failures = []
        for rows, lengths in dict.fromkeys(self._distinct_sizes()):
            accepted = []
            for values in _VALUES:
                style = Style(rows, lengths, values)
                try:
                    if _is_finite(run(self.feed(style))):
                        return style
                    accepted.append(style)
                except InputError as error:
                    failures.append(error)
            if accepted:
                return accepted[0]
        raise failures[0]

    def feed(self, style: Style, seed: int = 0, sizes: Mapping[str, int] | None = None) -> Feed:
        """`sizes` sets named dimensions."""
        random, shapes = np.random.default_rng(seed), self._shapes(style, sizes or {})
        return {
            value.name: self._value(value.name, value.type, shapes[value.name], style, random)
            for value in self.inputs
        }

    def _distinct_sizes(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        # An unknown first axis may have to match another input's fixed one.
        firsts = [size_of(dim) for value in self.inputs for dim in dims_of(value.type)[:1]]
        matching = [(size, _SIZES[0][1]) for size in firsts if isinstance(size, int)]
        seen = []
        for rows, lengths in (_SIZES[0], *matching[:1], *_SIZES[1:]):
            if (shapes := self._shapes(Style(rows, lengths, "ones"), {})) not in seen:
                seen.append(shapes)
                yield rows, lengths

    def _shapes(self, style: Style, given: Mapping[str, int]) -> dict[str, list[int]]:
        # Unknown sizes on one axis usually go together, so they share a label.
        labels = {
            value.name: [
                f"?{axis}" if (size := size_of(dim)) is None else size
                for axis, dim in enumerate(dims_of(value.type))
            ]
            for value in self.inputs
        }
        sizes, lengths = dict(given), iter(style.lengths)
        opened = [(x, i) for xs in labels.values() for i, x in enumerate(xs) if isinstance(x, str)]
        for label, axis in sorted(opened, key=lambda entry: bool(re.search("[+*]", entry[0]))):
            size = evaluate(label, sizes)
            sizes[label] = size or (next(lengths, style.lengths[-1]) if axis else style.rows)
        return {
            name: [sizes[label] if isinstance(label, str) else label for label in shape]
            for name, shape in labels.items()
        }

    def _value(
        self,
        name: str,
        kind: onnx.TypeProto,
        shape: list[int],
        style: Style,
        random: np.random.Generator,
    ) -> Any:
        match kind.WhichOneof("value"):
            case "tensor_type" if kind.tensor_type.elem_type in helper.get_all_tensor_dtypes():
                shape = shape if kind.tensor_type.HasField("shape") else [style.rows]
                return self._tensor(name, kind.tensor_type.elem_type, shape, style.values, random)
            case "optional_type":
                return self._value(name, kind.optional_type.elem_type, shape, style, random)
            case "sequence_type":
                element = kind.sequence_type.elem_type
                return [self._value(name, element, shape, style, random) for _ in range(2)]
            case "map_type":
                keys = self._words if kind.map_type.key_type == TensorProto.STRING else self._keys
                number = kind.map_type.value_type.tensor_type.elem_type
                items = self._tensor(name, number, [len(keys)], style.values, random)
                return dict(zip(keys, items.tolist(), strict=True))
        raise UnsupportedError(
            f"cannot make up a value for input {name!r}, which is sparse or has no type",
            hint="export the model with a dense tensor for it",
        )

    def _tensor(
        self, name: str, element: int, shape: list[int], values: Values, random: np.random.Generator
    ) -> Array:
        if math.prod(shape) > _MOST_ELEMENTS:
            raise InputError(f"input {name!r} would have over {_MOST_ELEMENTS:,} elements")
        dtype = helper.tensor_dtype_to_np_dtype(element)
        if element == TensorProto.STRING:
            words = self._words if values == "varied" else ["0", "1"]
            return np.asarray(random.choice(np.array(words, object), shape), object)
        if "float" in dtype.name or dtype.kind == "c":
            draw = random.standard_normal if values == "varied" else random.random
            return np.asarray(draw(shape, np.float32), dtype)
        if values in ("ones", "zeros"):
            return np.full(shape, values == "ones", dtype)
        if "mask" in name.lower() and len(shape) > 1:
            kept = random.integers(shape[-1] // 2, shape[-1] + 1, [*shape[:-1], 1])
            return np.asarray(np.arange(shape[-1]) <= kept, dtype)
        limit = self._table_rows.get(name, 5) if values == "varied" and dtype.kind != "b" else 2
        return np.asarray(random.integers(0, limit, shape), dtype)


def _table_rows(graph: onnx.GraphProto) -> dict[str, int]:
    """For each input that indexes a weight, a bound that keeps it inside."""
    tables = {tensor.name: tensor.dims for tensor in graph.initializer if tensor.dims}
    origins = {value.name: value.name for value in graph.input}
    limits: dict[str, int] = {}
    for node in graph.node:
        first, second, *_ = *node.input, "", ""
        if op_of(node) in _KEEPS_VALUES and first in origins:
            origins |= dict.fromkeys(node.output, origins[first])
        elif op_of(node) == "Gather" and first in tables and second in origins:
            limits[origins[second]] = max(1, min(tables[first][0], limits.get(origins[second], 99)))
    return limits


def _is_finite(outputs: Sequence[Any]) -> bool:
    floats = [x for x in outputs if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
    return all(np.isfinite(x).all() for x in floats)
