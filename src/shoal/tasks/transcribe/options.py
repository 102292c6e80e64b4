"""Where the recordings are, and what is spoken in them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from shoal.base.options import Option, OptionGroup, read_text

if TYPE_CHECKING:
    from shoal.tasks.transcribe.recipe import SpeechRecipe


@dataclass(frozen=True)
class AudioOptions(OptionGroup):
    """The last three fields hold what a set-up has found."""

    audio: Annotated[
        str | None,
        Option(
            "COLUMN",
            "The column of recordings or their paths. Default: the only such column.",
            read=lambda _, column: str(column),
        ),
    ] = None
    language: Annotated[
        str | None,
        Option(
            "CODE",
            "The language that is spoken, such as en or German. Default: detected for each row.",
            read=read_text,
        ),
    ] = None
    recipe: "SpeechRecipe | None" = None
    root: str | None = None
    renamed: tuple[tuple[str, str], ...] = ()


OPTIONS = AudioOptions
