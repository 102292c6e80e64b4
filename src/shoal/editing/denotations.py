"""Says what a model's values and dimensions mean."""

import onnx

from shoal.base.plurals import counted
from shoal.editing import dimensions
from shoal.editing.dimensions import DeclaredAxis, Dimension
from shoal.editing.graphs import parts
from shoal.errors import InputError
from shoal.model.graph.value_types import dims_of

OF_TYPES = ("TENSOR", "IMAGE", "AUDIO", "TEXT")
OF_DIMENSIONS = (
    *("DATA_BATCH", "DATA_CHANNEL", "DATA_TIME", "DATA_FEATURE"),
    *("FILTER_IN_CHANNEL", "FILTER_OUT_CHANNEL", "FILTER_SPATIAL"),
)


def parse(request: str) -> tuple[str, list[str]]:
    """The target of `TARGET=DENOTATION,...`, and its denotations. An empty one clears."""
    target, _, text = request.rpartition("=")
    if not target:
        raise InputError(f"{request!r} is not like x:1=DATA_CHANNEL or x=IMAGE")
    words = [word.strip().upper() for word in text.split(",")]
    allowed = OF_DIMENSIONS + (OF_TYPES if len(words) == 1 else ())
    for word in filter(None, words):
        if word not in allowed:
            raise InputError(f"{word!r} is none of {', '.join(allowed)}")
    return target, words


def denote(model: onnx.ModelProto, request: str) -> str | None:
    """What was done, or None if the model has no such target."""
    text, words = parse(request)
    word, value = words[0], dimensions.signature(model).get(text)
    of_dimension = len(words) == 1 and word not in OF_TYPES
    if of_dimension and (target := dimensions.find(model, text)) is not None:
        if isinstance(target, DeclaredAxis):
            target.of(model).denotation = word
        for dim in parts(model, Dimension):
            if dim.dim_param == target:
                dim.denotation = word
        return f"denoted {dimensions.shown(target)} as {word or 'nothing'}"
    if value is None:
        if not of_dimension:
            names = ", ".join(map(repr, dimensions.signature(model)))
            raise InputError(
                f"the model has no input or output {text!r}",
                hint=f"{','.join(words)} is for a whole value: choose from {names}",
            )
        return None
    if words == [""] or word in OF_TYPES:
        value.type.denotation = word
        return f"denoted {text!r} as {word or 'nothing'}"
    dims = dims_of(value.type)
    if len(dims) != len(words):
        raise InputError(
            f"{text!r} has rank {len(dims)}, but was given {counted(len(words), 'denotation')}",
            hint=f"list one for each axis, or denote a single axis as {text}:0={word}",
        )
    for dim, word in zip(dims, words, strict=True):
        dim.denotation = word
    return f"denoted the axes of {text!r} as {', '.join(word or 'nothing' for word in words)}"
