"""What a prompt is made of, and how its answer's tokens are chosen."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from shoal.base.options import Option, OptionGroup, read_text
from shoal.errors import InputError

if TYPE_CHECKING:
    from shoal.tasks.generate.recipe import GenerateRecipe

_MOST_TOKENS = 2**24


def _number(metavar: str, help: str, kind: type, low: float, high: float = math.inf) -> Option:
    noun = "whole number" if kind is int else "number"
    span = f" from {low:g} " + ("up" if high == math.inf else f"to {high:,}")
    hint = f"give a {noun}{span if low > -math.inf else ''}"

    def read(name: str, given: Any) -> Any:
        is_number = isinstance(given, Integral if kind is int else Real) and given is not True
        if not (is_number and low <= given <= high and given != math.inf):
            raise InputError(f"{name} is {given!r}", hint)
        return kind(given)

    def read_flag(text: str) -> Any:
        try:
            return read("it", kind(text))
        except ValueError:
            raise ValueError(f"it is {text!r}; {hint}") from None

    return Option(metavar, help, read=read, read_flag=read_flag)


def _stops(name: str, given: Any) -> tuple[str, ...]:
    stops = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if not all(isinstance(each, str) and each for each in stops):
        raise InputError(f"{name} is {given!r}", hint="give strings that are not empty")
    return tuple(stops)


def _schema(name: str, given: Any) -> Path | str:
    if isinstance(given, str | os.PathLike):
        return Path(given)
    try:
        return json.dumps({**given})
    except (TypeError, ValueError, RecursionError) as error:
        hint = "give a JSON Schema as a dict, or the path of a file"
        raise InputError(f"{name} is no JSON object: {error}", hint) from None


@dataclass(frozen=True)
class GenerateOptions(OptionGroup):
    """A `schema` is a file, or JSON. `recipe` is what the model's files say, once they are read.

    `now` is the time that a chat template is told, in ISO's form, if not the clock's.
    """

    max_new_tokens: Annotated[
        int | None,
        _number("N", "The longest answer. Default: the model's, or 256.", int, 1, _MOST_TOKENS),
    ] = None
    min_new_tokens: Annotated[
        int | None, _number("N", "Let the model end no answer sooner.", int, 0, _MOST_TOKENS)
    ] = None
    temperature: Annotated[
        float | None,
        _number("T", "Sample at this temperature. 0 takes the likeliest token.", float, 0),
    ] = None
    top_p: Annotated[
        float | None,
        _number("P", "Sample among the likeliest tokens that add up to P.", float, 0, 1),
    ] = None
    top_k: Annotated[
        int | None, _number("K", "Sample among the K likeliest tokens, or all for 0.", int, 0)
    ] = None
    seed: Annotated[
        int | None,
        _number("N", "With a row's number, it decides its sample. Default: 0.", int, -math.inf),
    ] = None
    stop: Annotated[
        tuple[str, ...],
        Option("TEXT", "End an answer before this text. May be repeated.", "list", read=_stops),
    ] = ()
    system: Annotated[
        str | None, Option("TEXT", "The system's message in a chat.", read=read_text)
    ] = None
    chat: Annotated[
        bool | None, Option(None, "Apply the chat template. Default: if there is one.", "toggle")
    ] = None
    template: Annotated[
        str | None,
        Option("TEXT", "Make prompts from columns, as in 'Summarise: {body}'.", read=read_text),
    ] = None
    schema: Annotated[
        Path | str | None,
        Option(
            "FILE", "A JSON Schema for answers, whose fields are columns.", "file", read=_schema
        ),
    ] = None
    recipe: "GenerateRecipe | None" = None
    now: str | None = None

    def __post_init__(self) -> None:
        if (self.min_new_tokens or 0) > (self.max_new_tokens or _MOST_TOKENS):
            raise InputError(
                "--min-new-tokens is more than --max-new-tokens", hint="change one of them"
            )
        if self.stop and self.schema:
            raise InputError(
                "--stop would cut short the JSON that --schema asks for", hint="leave out --stop"
            )

    def files(self) -> dict[str, Path]:
        return super().files() if isinstance(self.schema, Path) else {}


OPTIONS = GenerateOptions
