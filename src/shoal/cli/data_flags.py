"""Makes flags of the options for tables and tasks, which every command that runs rows takes."""

import functools
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from shoal.base.options import OptionGroup, Options, flag_of
from shoal.errors import InputError
from shoal.tables.table_options import TableOptions
from shoal.tasks import option_groups

Command = Callable[..., None]

_TYPES = {"list": list[str], "count": int, "switch": bool, "toggle": bool, "file": Path}


class SectionedCommand(TyperCommand):
    """Its help has a section for each group of flags, which typer makes only with rich."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for each in self.get_params(ctx):
            if record := each.get_help_record(ctx):
                usual = f"{each.param_type_name.title()}s"
                sections[getattr(each, "rich_help_panel", None) or usual].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def with_data_flags(*more: type[OptionGroup]) -> Callable[[Command], Command]:
    """Put flags in place of a command's parameters `table` and `task_options`.

    The latter gets the options of every task, and of any `more` groups.
    """
    groups = [*option_groups(), *more]
    flags: dict[str, list[type[OptionGroup]]] = {"table": [TableOptions], "task_options": groups}

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)

        @functools.wraps(command)
        def wrapped(**arguments: Any) -> None:
            # What Pillow warns of either does not touch the pixels, or rejects the row.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            own = {name: each for name, each in arguments.items() if name in signature.parameters}
            table = _read(TableOptions, arguments)
            command(
                **own, table=table, task_options=Options.of(*(_read(g, arguments) for g in groups))
            )

        parameters = []
        for parameter in signature.parameters.values():
            if parameter.name not in flags:
                parameters.append(parameter)
            for group in flags.get(parameter.name, ()):
                parameters += [
                    parameter.replace(name=name, default=None, annotation=_annotation(group, name))
                    for name in group.options()
                ]
        wrapped.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        wrapped.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapped

    return decorate


def _annotation(group: type[OptionGroup], name: str) -> Any:
    options = group.options()
    option, section = options[name], group.__name__.replace("Options", " options")
    kind: Any = StrEnum(name, option.choices) if option.choices else _TYPES.get(option.kind, str)
    flag = flag_of(name)
    described = typer.Option(
        f"{flag}/{flag_of(f'no_{name}')}" if option.kind == "toggle" else flag,
        metavar=option.metavar,
        help=option.help,
        min=1 if option.kind == "count" else None,
        max=option.most,
        rich_help_panel=section if len(options) > 1 else None,
        readable=False,  # Files are left to shoal's own checks, which give a hint and exit with 1.
    )
    return Annotated[kind | None, described]


def _read(group: type[OptionGroup], arguments: Mapping[str, Any]) -> OptionGroup:
    """Any fault in a flag's value is wrong usage."""
    options, given = group.options(), group.given_in(arguments)
    values = {}
    for name, value in given.items():
        option, flag = options[name], flag_of(name)
        if option.needs_data and not arguments.get("data", True):
            raise typer.BadParameter("it needs a DATA file", param_hint=flag)
        try:
            with _as_wrong_usage():
                values[name] = (
                    option.read_flag(value) if option.read_flag else option.value_of(name, value)
                )
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint=flag) from None
    with _as_wrong_usage():
        return group(**values)


@contextmanager
def _as_wrong_usage() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise typer.BadParameter(f"{error.message}; {error.hint}") from None
