"""Groups tagged tokens into entities, as transformers' pipeline does with the strategy "simple"."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.tasks.outputs.activations import softmax

_PARTS = {"label": pa.string(), "text": pa.string(), "start": pa.int64(), "end": pa.int64()}
FIELD = pa.field("entities", pa.list_(pa.struct({**_PARTS, "score": pa.float32()})))
_OUTSIDE = "O"


class Entity(TypedDict):
    label: str
    text: str
    start: int
    end: int
    score: float


class Tags:
    """A token goes on with the entity before it if it is of that kind, unless its tag has B-."""

    def __init__(self, names: Sequence[str]) -> None:
        kinds = [name[2:] if name.startswith(("B-", "I-")) else name for name in names]
        self._kinds = np.array([kinds.index(kind) for kind in kinds])
        self._begins = np.array([name.startswith("B-") for name in names])
        self._labels = [name.split("-", 1)[-1] for name in names]

    def entities(self, text: str, logits: NDArray[Any], offsets: NDArray[np.int64]) -> list[Entity]:
        """Those in one window, with a row of `logits` and of `offsets` for each token."""
        if not len(logits):
            return []
        with np.errstate(all="ignore"):
            tags, scores = logits.argmax(axis=1), softmax(logits).max(axis=1)
        firsts = np.flatnonzero(self._begins[tags] | (np.diff(self._kinds[tags], prepend=-1) != 0))
        found = []
        for first, stop in pairwise([*firsts.tolist(), len(tags)]):
            if (label := self._labels[tags[first]]) != _OUTSIDE:
                start, end = int(offsets[first, 0]), int(offsets[stop - 1, 1])
                score = float(scores[first:stop].mean())
                found.append(
                    Entity(label=label, text=text[start:end], start=start, end=end, score=score)
                )
        return found


def merged(windows: Sequence[list[Entity]]) -> list[Entity]:
    """Of entities that overlap, the longest stays, and then the surest."""
    if len(windows) == 1:
        return windows[0]
    kept: list[Entity] = []
    for each in sorted((x for window in windows for x in window), key=lambda x: x["start"]):
        if kept and each["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], each, key=lambda x: (x["end"] - x["start"], x["score"]))
        else:
            kept.append(each)
    return kept
