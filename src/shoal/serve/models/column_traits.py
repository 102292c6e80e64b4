"""What a task can tell of a request's columns from their cells, when it has to choose one."""

from collections.abc import Hashable
from dataclasses import replace

from shoal.tables.media import IMAGES, RECORDINGS
from shoal.tables.source import Source
from shoal.tasks.media.binding import MediaBinder
from shoal.tasks.tables.columns import Columns
from shoal.tasks.task import Request

_MEDIA = {"images": IMAGES, "transcribe": RECORDINGS}


def column_traits(source: Source, task: str, earlier: Request) -> Hashable:
    """Equal for two tables of one form if the same columns would be chosen from both."""
    columns = Columns(source, earlier.keep)
    lists = tuple((x, frozenset(columns.list_sizes(x))) for x in columns.with_lists(source.names))
    if task in _MEDIA:
        return lists, tuple(MediaBinder(replace(earlier, source=source), _MEDIA[task]).candidates())
    return lists if task == "table" else (lists, tuple(map(columns.holds_words, source.names)))
