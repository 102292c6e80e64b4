"""Turns the keywords of `shoal.run` and `shoal.Predictor` into a job's options."""

import inspect
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from shoal.base.notes import Omission
from shoal.base.options import NO_OPTIONS, OptionGroup, Options, check_count
from shoal.tasks import option_groups
from shoal.tasks.outputs.label_options import LabelOptions
from shoal.tasks.outputs.output_options import OutputOptions

log = logging.getLogger("shoal")
File = str | os.PathLike[str]
Function = TypeVar("Function", bound=Callable[..., Any])
Columns = str | Sequence[str]


class Logged:
    def note(self, message: str) -> None:
        log.log(logging.WARNING if isinstance(message, Omission) else logging.INFO, "%s", message)

    def advance(self, done: float, total: int) -> None:
        """A library draws no progress."""


def check_counts(**counts: object) -> None:
    for name, value in counts.items():
        check_count(name, value)


def as_path(file: File | None) -> Path | None:
    return None if file is None else Path(file)


def task_options(
    caller: str, keywords: Mapping[str, Any], *others: type[OptionGroup], over: Options = NO_OPTIONS
) -> Options:
    """`others` are groups whose keywords the caller reads for itself."""
    groups = _groups()
    known = {name for group in (*groups, *others) for name in group.options()}
    if unknown := [name for name in keywords if name not in known]:
        raise TypeError(f"{caller}() got an unexpected keyword argument {unknown[0]!r}")
    return Options.of(*(over[group].with_keywords(keywords) for group in groups))


def lists_options(*others: type[OptionGroup]) -> Callable[[Function], Function]:
    """Has `help` and `inspect` show the keywords for which a function's `**options` stands."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        named += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.unset)
            for group in (*_groups(), *others)
            for name, option in group.options().items()
        ]
        function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
        return function

    return decorate


def _groups() -> list[type[OptionGroup]]:
    return [*option_groups(), LabelOptions, OutputOptions]
