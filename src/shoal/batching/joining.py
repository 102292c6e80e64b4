"""Makes one feed of several small ones, so that the model's weights are read once for them all."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shoal.batching.windows import Part, Window
from shoal.tasks.feeder import Tensors
from shoal.tasks.limits import FeedLimits

# A feed of its own costs about as much as this many more tokens in another.
_MOST_PADDING = 16
# Less, where there are other feeds to run beside it.
_MOST_PADDING_IN_WINDOW = 4
# And less again for one text, which is likely to find better company in the next feed.
_MOST_PADDING_FOR_TEXT = 2
_LEAST_OLDEST = 4


def is_worth_joining(parts: Sequence[Part], other: Part, limits: FeedLimits, most: float) -> bool:
    """Whether their feed would be within `most` work, with little padding or none."""
    own = sum(part.size for part in parts), max(part.width for part in parts)
    return _fit(own, _shape(other), limits, _MOST_PADDING, most)


def nearest_in_length(lengths: Sequence[int], limits: FeedLimits) -> set[int]:
    """Of texts that wait, oldest first, the places of the first and of those to share its feed.

    Only the oldest are worth any padding, as each that goes out of turn holds up all the others.
    """
    oldest = max(_LEAST_OLDEST, len(lengths) // 3)
    first, *others = sorted(
        range(len(lengths)), key=lambda at: (at >= oldest, abs(lengths[at] - lengths[0]))
    )
    places, width = {first}, lengths[first]
    for at in others:
        most_padding = _MOST_PADDING_FOR_TEXT if at < oldest else 0
        if _fit((len(places), width), (1, lengths[at]), limits, most_padding):
            places.add(at)
            width = max(width, lengths[at])
    return places


def with_padding(window: Window, limits: FeedLimits) -> Window:
    """A few texts have hardly a length in common, so neighbouring lengths share a feed."""
    parts: list[Part] = []
    for part in window.parts:
        last = parts[-1] if parts else None
        if (
            last
            and _fit(_shape(last), _shape(part), limits, _MOST_PADDING_IN_WINDOW)
            and limits.may_pad()
        ):
            size, width = last.size + part.size, max(last.width, part.width)
            parts[-1] = Part(np.concatenate([last.segments, part.segments]), size, size * width)
        else:
            parts.append(part)
    return window if len(parts) == len(window.parts) else replace(window, parts=parts)


def are_alike(first: Tensors, other: Tensors, *, pads: bool) -> bool:
    return all(_form(first[name], pads) == _form(other[name], pads) for name in first)


def joined(feeds: Sequence[Tensors]) -> Tensors:
    """Feeds that `are_alike`, end to end. Short rows of tokens get zeros, and so do their masks."""
    if len(feeds) == 1:
        return feeds[0]
    return {name: _joined([feed[name] for feed in feeds]) for name in feeds[0]}


def _shape(part: Part) -> tuple[int, int]:
    return part.size, part.width


def _fit(
    first: tuple[int, int],
    second: tuple[int, int],
    limits: FeedLimits,
    most_padding: int,
    most: float = math.inf,
) -> bool:
    """Whether two feeds, of so many rows and such a width, are better as one."""
    work = (first[0] + second[0]) * max(first[1], second[1])
    padding = work - math.prod(first) - math.prod(second)
    if limits.rows or work > min(limits.tokens, most) or padding > most_padding:
        return False
    return not padding or limits.may_pad()


def _form(tensor: Any, pads: bool) -> object:
    if not isinstance(tensor, np.ndarray):
        return list(tensor.keys), _form(tensor.values, pads=False)
    if not tensor.ndim:  # It has no rows to join.
        return object()
    return tensor.dtype, None if pads and tensor.ndim == 2 else tensor.shape[1:]


def _joined(tensors: list[Any]) -> Any:
    first = tensors[0]
    if not isinstance(first, np.ndarray):
        return replace(first, values=_joined([each.values for each in tensors]))
    if all(each.shape[1:] == first.shape[1:] for each in tensors):
        return np.concatenate(tensors)
    whole = np.zeros((sum(map(len, tensors)), max(each.shape[1] for each in tensors)), first.dtype)
    start = 0
    for each in tensors:
        whole[start : start + len(each), : each.shape[1]] = each
        start += len(each)
    return whole
