"""The type, shape and denotations of every value in a model, and the faults that these reveal."""

from collections.abc import Mapping
from dataclasses import dataclass

from shoal.base.sizes import Dim
from shoal.model.faults import Fault
from shoal.model.inference.dimensions import published


@dataclass(frozen=True)
class InferredValue:
    """A size is None unless the inputs' named dimensions settle it.

    `type` is spelled as ONNX Runtime spells it, and is empty if unknown. Each axis has a
    denotation, which may be empty. `contents` are the elements of a small integer tensor.
    """

    type: str
    shape: tuple[Dim | None, ...] | None
    denotations: tuple[str, ...]
    contents: tuple[Dim | None, ...] | None

    @property
    def written_shape(self) -> tuple[int | str | None, ...] | None:
        """As a model would declare it."""
        return None if self.shape is None else tuple(map(published, self.shape))


@dataclass(frozen=True)
class Analysis:
    """`values` are those of the main graph. `faults` cover subgraphs and functions too."""

    values: Mapping[str, InferredValue]
    faults: list[Fault]
