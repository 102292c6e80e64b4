"""The options that turn a classifier's scores into labels, in any task."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from shoal.base.options import Option, OptionGroup

if TYPE_CHECKING:
    from shoal.tasks.outputs.labels import Classes


@dataclass(frozen=True)
class LabelOptions(OptionGroup):
    """`classes` is what `labels` and the model's config.json say, once they have been read."""

    top: Annotated[
        int | None,
        Option(
            "K",
            "Write a classifier's K best labels and their scores, in place of its output.",
            "count",
        ),
    ] = None
    labels: Annotated[
        Path | None,
        Option(
            "FILE",
            "The classes' names, one a line or as JSON. Default: id2label in config.json.",
            "file",
        ),
    ] = None
    classes: "Classes | None" = None

    @property
    def count(self) -> int | None:
        return self.top or (1 if self.labels else None)
