"""Finds the column that holds the text, or the two that hold a pair."""

import shlex
from typing import TYPE_CHECKING

import pyarrow as pa

from shoal.errors import InputError, MissingColumnError
from shoal.tables.names import column_named
from shoal.tables.source import listed
from shoal.tasks.task import Request
from shoal.tasks.text.options import TextOptions
from shoal.tasks.token_inputs import ID_NAMES, names_token_ids

if TYPE_CHECKING:
    from shoal.tasks.tables.columns import Columns

# As transformers' pipelines name them.
_PAIR = ["text", "text_pair"]
_DOCUMENTS = ["path", "text"]


def holds_text(request: Request) -> bool:
    """Whether the table has words, and no token ids with which it could feed the model itself."""
    source = request.source
    if source.is_blank:
        return True
    if names_token_ids(source.names) or any(
        column_named(x, source) in source.names for x in ID_NAMES
    ):
        return False
    columns = _columns(request)
    return any(map(columns.holds_words, columns.data))


def text_fields(request: Request, *, wants_pair: bool = False) -> list[pa.Field]:
    source, named = request.source, request.options[TextOptions].text
    names = [column_named(each, source) for each in named] or _found(request, wants_pair)
    return [source.field(name, "text") for name in names]


def _found(request: Request, wants_pair: bool) -> list[str]:
    source = request.source
    if source.is_blank:
        return _PAIR[: 1 + wants_pair]
    if set(_PAIR) <= set(source.names):
        return _PAIR
    if list(source.names) == _DOCUMENTS:
        return ["text"]
    columns = _columns(request)
    names = list(filter(columns.is_text, columns.data))
    names = list(filter(columns.holds_words, names)) or names
    if not names:
        raise MissingColumnError(
            "the model takes token ids, so it needs a column of text",
            hint=f"name one in {source.path} with --text; {source.describe_columns()}",
        )
    # Ids and titles are often kept, but so is the text itself.
    free = [name for name in names if name not in columns.kept]
    likeliest = "text" if free == ["text"] else max([*free, *names], key=columns.characters)
    if names[1:] and (free != [likeliest] or wants_pair):
        example = names[-2:] if wants_pair else [likeliest]
        flags = " ".join(f"--text {shlex.quote(name)}" for name in example)
        raise InputError(
            f"the text could be read from any of the columns {listed(names)}",
            hint=f"choose {'the query and the passage ' * wants_pair}with {flags}",
        )
    columns.check_header()
    if len(source.names) > 1:
        request.note(f"the text is read from the column {likeliest!r}")
    return [likeliest]


def _columns(request: Request) -> "Columns":
    # Imported late, since a job that names its column has no use for it.
    from shoal.tasks.tables.columns import Columns

    return Columns(request.source, request.keep)
