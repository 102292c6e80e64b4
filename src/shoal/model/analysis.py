"""The type, shape and denotations of every value in a model, and the faults that these reveal."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from shoal.model.faults import Fault
from shoal.model.inference import sizes, walk
from shoal.model.inference.facts import Fact
from shoal.model.nesting import measure
from shoal.model.structure import Structure

Size = int | str | None


@dataclass(frozen=True)
class Value:
    """A size that is a str is an input's symbol, or an expression over those. None is unknown.

    `type` is spelled as ONNX Runtime spells it, and is empty if unknown. Each axis has a
    denotation, which may be empty. `contents` are the elements of a small integer tensor.
    """

    type: str
    shape: tuple[Size, ...] | None
    denotations: tuple[str, ...]
    contents: tuple[Size, ...] | None


@dataclass(frozen=True)
class Analysis:
    """`values` are those of the main graph. `faults` cover subgraphs and functions too."""

    values: Mapping[str, Value]
    faults: list[Fault]


def analyse(model: onnx.ModelProto) -> Analysis:
    """Changes nothing and reads no external data. Raises only for a model past the limits."""
    measure(model, "the model")
    structure = Structure(model)
    facts, faults = walk.infer(structure)
    return Analysis({name: _value(x) for name, x in facts.items()}, structure.faults + faults)


def _value(fact: Fact) -> Value:
    if fact.shape is None or "seq(" in fact.type:
        return Value(fact.type, None, (), None)
    contents = None
    if fact.contents is not None and "int" in fact.type:
        contents = tuple(map(sizes.published, fact.contents.flat))
    denotations = tuple(axis.denotation for axis in fact.axes) or ("",) * len(fact.shape)
    return Value(fact.type, tuple(map(sizes.published, fact.shape)), denotations, contents)
