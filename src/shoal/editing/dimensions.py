"""Which dimensions a request means, and keeping every declared shape true when they change."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from shoal.analysis.inference import analyse
from shoal.editing.graphs import parts
from shoal.errors import InputError
from shoal.model.graph.nodes import fed_inputs
from shoal.model.graph.opsets import normalise
from shoal.model.graph.value_types import dims_of, forget_sizes, weightless, with_types
from shoal.model.types import size_of

Dimension = onnx.TensorShapeProto.Dimension
Size = int | str | None
_Sized = Dimension | onnx.SimpleShardedDimProto

_WORD = re.compile(r"[A-Za-z_]\w*\b(?!\()")


@dataclass(frozen=True)
class DeclaredAxis:
    """Of an input or an output."""

    value: str
    index: int

    def __str__(self) -> str:
        return f"axis {self.index} of {self.value!r}"

    def of(self, model: onnx.ModelProto) -> Dimension:
        return dims_of(signature(model)[self.value].type)[self.index]


# A name stands for every dimension that has it.
Target = DeclaredAxis | str


def signature(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    return {value.name: value for value in (*model.graph.output, *fed_inputs(model.graph))}


def set_size(dim: _Sized, size: Size) -> None:
    dim.ClearField("dim_param")
    dim.ClearField("dim_value")
    if isinstance(size, str):
        dim.dim_param = size
    elif size is not None:
        dim.dim_value = size


def evaluate(label: str, sizes: Mapping[str, int]) -> int | None:
    """A name's size, or that of a sum of products of names and numbers, such as `past + 1`."""
    if label in sizes:
        return sizes[label]
    terms = [[factor.strip() for factor in term.split("*")] for term in label.split("+")]
    if all(x in sizes or re.fullmatch("[0-9]{1,9}", x) for term in terms for x in term):
        return sum(math.prod(sizes[x] if x in sizes else int(x) for x in term) for term in terms)
    return None


def names_in(model: onnx.ModelProto) -> set[str]:
    return {size for dim in parts(model, Dimension) if isinstance(size := size_of(dim), str)}


def find(model: onnx.ModelProto, text: str) -> Target | None:
    """`VALUE:AXIS` comes first, because any dimension with a name has that spelling too."""
    name, _, number = text.rpartition(":")
    if name in signature(model) and re.fullmatch("-?[0-9]{1,9}", number):
        rank = len(dims_of(signature(model)[name].type))
        if not -rank <= int(number) < rank:
            raise InputError(f"{name!r} has no axis {number}", hint=_choices(model))
        return DeclaredAxis(name, int(number) % rank)
    return text if text in names_in(model) else None


def not_found(model: onnx.ModelProto, text: str) -> InputError:
    return InputError(f"the model has no dimension {text!r}", hint=_choices(model))


def _choices(model: onnx.ModelProto) -> str:
    def spelled(value: onnx.ValueInfoProto) -> str:
        sizes = ("?" if (size := size_of(d)) is None else str(size) for d in dims_of(value.type))
        return f"{value.name!r} [{', '.join(sizes)}]"

    inputs = ", ".join(map(spelled, fed_inputs(model.graph)[:12])) or "nothing"
    return f"give a dimension's name, or INPUT:AXIS counting from 0; the model takes {inputs}"


def parse(model: onnx.ModelProto, requests: Sequence[str]) -> dict[Target, int | str]:
    """Each `DIM=SIZE` or `DIM=NAME`, split at the last `=` that follows one of the model's."""
    changes: dict[Target, int | str] = {}
    for request in requests:
        splits = [(request[:i], request[i + 1 :]) for i, c in enumerate(request[:-1]) if c == "="]
        found = [(target, new) for old, new in splits if (target := find(model, old)) is not None]
        if not found:
            raise not_found(model, request.rpartition("=")[0])
        target, text = found[-1]
        if isinstance(target, DeclaredAxis) and isinstance(name := size_of(target.of(model)), str):
            target = name
        size = int(text) if re.fullmatch("[0-9]{1,18}", text) else text
        if changes.setdefault(target, size) != size:
            raise InputError(
                f"{shown(target)} is asked to be both {changes[target]!r} and {size!r}",
                hint="a name stands for one size throughout the model, so give it one --dim",
            )
    return changes


def shown(target: Target) -> str:
    return f"dimension {target!r}" if isinstance(target, str) else str(target)


def relabel(model: onnx.ModelProto, changes: Mapping[Target, int | str]) -> None:
    """Fix or rename dimensions all at once, and fill in the sizes that follow from that."""
    known_before, names = _inferred(model), names_in(model)
    by_name = {old: new for old, new in changes.items() if isinstance(old, str)}
    sharded = parts(model, onnx.SimpleShardedDimProto)
    for dim in list[_Sized]([*parts(model, Dimension), *sharded]):
        if isinstance(label := size_of(dim), str):
            set_size(dim, _substituted(label, by_name, names))
    for target, new in changes.items():
        if isinstance(target, DeclaredAxis):
            set_size(target.of(model), new)
    known = _inferred(model)
    for axis, dim in _declared(model.graph):
        size, own = known.get(axis), size_of(dim)
        is_news = size != known_before.get(axis) and axis not in changes
        if is_news and not isinstance(own, int) and (own is None or isinstance(size, int)):
            set_size(dim, size)


def _substituted(label: str, changes: Mapping[str, int | str], names: set[str]) -> int | str:
    if label in changes:
        return changes[label]
    words = set(_WORD.findall(label))
    # A label is opaque, unless it is plainly arithmetic on other dimensions.
    if not re.search(r"[-+*/(]", label) or not words <= names or words.isdisjoint(changes):
        return label
    new = _WORD.sub(lambda word: str(changes.get(word[0], word[0])), label)
    return evaluate(new, {}) or new


def restate(model: onnx.ModelProto) -> None:
    """Once an input's size is free, keep only the fixed sizes that can still be inferred."""
    known = _inferred(model)
    for axis, dim in _declared(model.graph):
        if isinstance(size_of(dim), int):
            set_size(dim, known.get(axis))
    restate_nested(model)


def restate_nested(model: onnx.ModelProto) -> None:
    """Inside subgraphs and functions, keep only the fixed sizes that can still be inferred."""
    if not any(True for _ in _nested(model)):
        return
    inferred, symbols = weightless(model), names_in(model)
    normalise(inferred)
    for value in _nested(inferred):
        for dim in dims_of(value.type):
            set_size(dim, None)
    for body, twin in zip(_nested_bodies(model), _nested_bodies(with_types(inferred)), strict=True):
        known = {axis: size_of(dim) for axis, dim in _axes(_values(twin))}
        for axis, dim in _axes(_values(body)):
            if isinstance(size_of(dim), int):
                size = known.get(axis)
                set_size(dim, size if isinstance(size, int) or size in symbols else None)


def _inferred(model: onnx.ModelProto) -> dict[DeclaredAxis, Size]:
    """What follows from the inputs alone, whatever else the model declares."""
    forget_sizes(bare := weightless(model))
    shapes = {name: value.written_shape or () for name, value in analyse(bare).values.items()}
    return {DeclaredAxis(name, i): size for name in shapes for i, size in enumerate(shapes[name])}


def _declared(graph: onnx.GraphProto) -> Iterator[tuple[DeclaredAxis, Dimension]]:
    return _axes([*graph.output, *graph.value_info])


def _axes(values: Sequence[onnx.ValueInfoProto]) -> Iterator[tuple[DeclaredAxis, Dimension]]:
    return ((DeclaredAxis(v.name, i), dim) for v in values for i, dim in enumerate(dims_of(v.type)))


def _nested_bodies(model: onnx.ModelProto) -> list[onnx.GraphProto | onnx.FunctionProto]:
    return [*list(parts(model, onnx.GraphProto))[1:], *model.functions]


def _values(body: onnx.GraphProto | onnx.FunctionProto) -> list[onnx.ValueInfoProto]:
    ends = [*body.input, *body.output] if isinstance(body, onnx.GraphProto) else []
    return [*ends, *body.value_info]


def _nested(model: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    return (value for body in _nested_bodies(model) for value in _values(body))
