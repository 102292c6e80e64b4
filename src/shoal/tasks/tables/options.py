"""Which columns feed which inputs, and what their categories are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from shoal.base.options import Option, OptionGroup
from shoal.errors import InputError

if TYPE_CHECKING:
    from shoal.tasks.feeder import CategoryLevels


def _bindings_of_flag(entries: Sequence[str]) -> tuple[str, ...]:
    for entry in entries:
        if "=" not in entry:
            raise ValueError(f"{entry!r} is not like x=age,spend")
    return tuple(entries)


def _bindings(name: str, bind: Any) -> tuple[str, ...]:
    """As the flag spells them. A lone string is passed on as it is, and so may list several."""
    from shoal.tables.names import spell_columns

    if not isinstance(bind, Mapping):
        raise InputError(f"{name} is {bind!r}", hint="give a dict, such as {'x': ['age', 'spend']}")
    return tuple(
        f"{key}={columns if isinstance(columns, str) else spell_columns(list(map(str, columns)))}"
        for key, columns in bind.items()
    )


@dataclass(frozen=True)
class ColumnOptions(OptionGroup):
    """`levels` is what `categories` says, once a set-up has read it."""

    bind: Annotated[
        tuple[str, ...],
        Option(
            "INPUT=COL,COL",
            "The columns that feed an input, in order. Repeats.",
            "list",
            read=_bindings,
            read_flag=_bindings_of_flag,
        ),
    ] = ()
    categories: Annotated[
        str | None,
        Option(
            "FILE|codes",
            "The levels of categorical features, as JSON or LightGBM's model file; "
            "or `codes` if the columns hold codes already.",
            "file or word",
            needs_data=False,
        ),
    ] = None
    levels: "tuple[CategoryLevels, ...] | None" = None


OPTIONS = ColumnOptions
