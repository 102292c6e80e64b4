"""Finds the column that holds the text, or the two that hold a pair."""

import re
import shlex

import pyarrow as pa

from shoal.errors import InputError, MissingColumnError
from shoal.tables.arrays import is_text
from shoal.tables.names import column_named
from shoal.tables.source import Source, listed
from shoal.tables.storage.finding import STANDARD_INPUT
from shoal.tasks.task import Request
from shoal.tasks.text.options import TextOptions
from shoal.tasks.token_inputs import ID_NAMES, names_token_ids

# As transformers' pipelines name them.
_PAIR = ["text", "text_pair"]
_IDENTIFIER = re.compile(r"(.*[_ -])?(id|uuid|path|url)", re.IGNORECASE)
# Three words, or the end of a sentence. Such a header may well be the first text.
_PHRASE = re.compile(r"\S\s+\S+\s+\S|[.!?。！？]$")


def holds_token_ids(source: Source) -> bool:
    """Such a table feeds the model itself."""
    named = (column_named(name, source) in source.names for name in ID_NAMES)
    return names_token_ids(source.names) or any(named)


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
    data = [name for name in source.names if name not in source.index_columns]
    names = [name for name in data if not _IDENTIFIER.fullmatch(name)]
    is_plain = len(names) == 1 and is_text(source.field(names[0], "typed").type)
    is_alone = len(source.names) == 1
    if not is_plain or source.has_weak_header or not (is_alone or names == ["text"]):
        names = [_by_first_rows(request, names, wants_pair)]
    # No extension says that what is piped is a table, and plain lines have no header.
    may_be_lines = source.path == STANDARD_INPUT and is_alone and names[0].lower() != "text"
    if source.guessed_header and not request.keep and (may_be_lines or _PHRASE.search(names[0])):
        raise source.guessed_header
    if source.names != ["text"] and (source.guessed_header or not is_alone):
        request.note(f"the text is read from the column {names[0]!r}")
    return names


def _by_first_rows(request: Request, names: list[str], wants_pair: bool) -> str:
    # Imported late, since it brings Arrow's kernels, which take as long as a warm start's model.
    from shoal.tasks.tables.columns import Columns

    source, columns = request.source, Columns(request.source, request.keep)
    source.cells_chose |= len(names) > 1
    names = list(filter(columns.holds_words, names))
    if not names:
        raise MissingColumnError(
            "the model takes token ids, so it needs a column of text",
            hint=f"name one in {source.path} with --text; {source.describe_columns()}",
        )
    # Titles are often kept, but so is the text itself.
    free = [name for name in names if name not in columns.kept]
    likeliest = "text" if "text" in free else max([*free, *names], key=columns.characters)
    if names[1:] and (free != [likeliest] or wants_pair):
        example = names[-2:] if wants_pair else [likeliest]
        flags = " ".join(f"--text {shlex.quote(name)}" for name in example)
        raise InputError(
            f"the text could be read from any of the columns {listed(names)}",
            hint=f"choose {'the pair ' if wants_pair else ''}with {flags}",
        )
    columns.check_header()
    return likeliest
