"""Which task to do, where the model's own files should not decide."""

from dataclasses import dataclass
from typing import Annotated

from shoal.base.options import Option, OptionGroup


@dataclass(frozen=True)
class TaskOptions(OptionGroup):
    task: Annotated[
        str | None,
        Option(
            None,
            "What to do; raw writes the graph's outputs. Default: what the model's files say.",
            choices=("embed", "classify", "rerank", "entities", "generate", "transcribe", "raw"),
        ),
    ] = None
