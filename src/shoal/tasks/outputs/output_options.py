"""The option that chooses among a graph's outputs, in any task."""

from dataclasses import dataclass
from typing import Annotated

from shoal.base.options import Option, OptionGroup, as_names


@dataclass(frozen=True)
class OutputOptions(OptionGroup):
    """Each entry of `outputs` is a name, or several with commas between them."""

    outputs: Annotated[
        tuple[str, ...],
        Option(
            "NAME,NAME",
            "The model's outputs to use. Default: all.",
            "list",
            read=lambda _, names: as_names(names),
        ),
    ] = ()
