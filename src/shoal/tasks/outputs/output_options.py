"""The option that chooses among a graph's outputs, in any task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from shoal.base.options import Option, OptionGroup


def _names(_: str, given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(map(str, given))


@dataclass(frozen=True)
class OutputOptions(OptionGroup):
    """Each entry of `outputs` is a name, or several with commas between them."""

    outputs: Annotated[
        tuple[str, ...],
        Option("NAME,NAME", "The model's outputs to use. Default: all.", "list", read=_names),
    ] = ()
