"""How a column of text reaches the model, and what becomes of the token vectors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from shoal.base.options import Option, OptionGroup, as_names, read_text
from shoal.errors import InputError

if TYPE_CHECKING:
    from shoal.tasks.text.recipe import TextRecipe

MOST_TOKENS = 2**31


def _columns(name: str, given: Any) -> tuple[str, ...]:
    if len(columns := as_names(given)) > 2:
        raise InputError(
            f"{len(columns)} columns are named with --text, but a model takes a text or a pair",
            hint="name one or two",
        )
    return columns


@dataclass(frozen=True)
class TextOptions(OptionGroup):
    """`recipe` is what the model's files and the other options come to, once they are read."""

    text: Annotated[
        tuple[str, ...],
        Option(
            "COLUMN",
            "The column of text, if there are several. Given twice, it makes pairs.",
            "list",
            read=_columns,
        ),
    ] = ()
    pool: Annotated[
        str | None,
        Option(
            None,
            "Make one `embedding` a row from its tokens' vectors, in place of the model's own way.",
            choices=("mean", "cls", "max", "last", "none"),
        ),
    ] = None
    normalize: Annotated[
        bool | None,
        Option(None, "Scale each vector to length 1. Default: as the model does.", "toggle"),
    ] = None
    dimensions: Annotated[
        int | None, Option("N", "Keep only the first N values of each embedding.", "count")
    ] = None
    prefix: Annotated[
        str | None, Option("TEXT", "Put this before each text, such as 'query: '.", read=read_text)
    ] = None
    prompt: Annotated[
        str | None, Option("NAME", "Put the model's prompt of this name before each text.")
    ] = None
    chunk: Annotated[
        bool, Option(None, "Write a row for each overlapping piece of a long text.", "switch")
    ] = False
    max_length: Annotated[
        int | None,
        Option(
            "N",
            "Cut each text to N tokens, special ones included. Default: the model's limit.",
            "count",
            most=MOST_TOKENS,
        ),
    ] = None
    tokenizer: Annotated[
        Path | None, Option("FILE", "A tokenizer.json. Default: the one beside the model.", "file")
    ] = None
    recipe: "TextRecipe | None" = None

    def __post_init__(self) -> None:
        if self.prefix is not None and self.prompt is not None:
            raise InputError(
                "--prefix and --prompt both say what goes before each text",
                hint="leave out one of them",
            )

    @property
    def given(self) -> dict[str, Any]:
        """Those that only a task on text can follow. Any task can leave its outputs unscaled."""
        return {name: value for name, value in super().given.items() if value is not False}

    @property
    def pooling(self) -> str | None:
        return None if self.pool == "none" else self.pool

    def files(self) -> dict[str, Path]:
        return super().files() | (self.recipe.files() if self.recipe else {})

    def with_files(self, files: Mapping[str, Any]) -> Self:
        return replace(super().with_files(files), recipe=self.recipe and self.recipe.moved(files))


OPTIONS = TextOptions
