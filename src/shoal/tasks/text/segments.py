"""Feeds a long text in segments: chunks, which become rows, or windows that find entities."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.tasks.feeder import Prepared, Reject, Remark
from shoal.tasks.text import entities
from shoal.tasks.text.feeder import TextFeeder
from shoal.tasks.text.tokens.chunks import Cutter
from shoal.tasks.text.tokens.offsets import Tracer, UntraceableError
from shoal.tasks.text.tokens.tokenizer import Tokens

# Makes a row's cells from the values of each result for each of its segments.
Combine = Callable[[list[list[NDArray[Any]]]], Sequence[Any]]

CHUNK_FIELDS = [("start", pa.int64()), ("end", pa.int64()), ("chunk", pa.string())]
_UNTRACEABLE = "a text whose tokens cannot be traced to its characters"


class SegmentFeeder(TextFeeder, ABC):
    _long = 0

    def _start(self) -> None:
        """Nothing is cut."""

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self._tokenizer)

    def prepare(self, columns: Sequence[pa.Array], first_row: int, *, trim: bool) -> Prepared:
        texts = columns[0].to_pylist()
        counts, parts, combines, rejects = np.zeros(len(texts), np.int64), [], {}, []
        for row, text in enumerate(texts):
            tokens = self._tokenizer.encode([] if text is None else [self._prefix + text])
            if not len(tokens.ids):
                self._null += 1
                continue
            try:
                tokens, combines[row] = self._segments(text, tokens)
            except UntraceableError:
                rejects.append(Reject(first_row + row, self.reads[0].name, text, _UNTRACEABLE))
                continue
            parts.append(tokens)
            counts[row] = len(tokens.lengths)
        self._empty += texts.count("") if self._tokenizer.special_tokens else 0
        self._long += int((counts > 1).sum())
        tokens = Tokens.joined(parts)
        return replace(
            self.inputs.prepared(tokens, tokens.lengths),
            rejects=rejects,
            counts=counts,
            combine=lambda row, values: combines[row](values),
        )

    def remarks(self) -> list[Remark]:
        words = f"covered in overlapping pieces of at most {self._limit} tokens"
        return [Remark("long", words, self._long), *self._lacking()]

    @abstractmethod
    def _segments(self, text: str, whole: Tokens) -> tuple[Tokens, Combine]: ...

    def _offsets(self, text: str, whole: Tokens) -> NDArray[np.int64]:
        before, after = self._tokenizer.special_ends
        return self._tracer.offsets(text, whole.ids[before : len(whole.ids) - after].tolist())


class ChunkFeeder(SegmentFeeder):
    """Each chunk is tokenized as a text of its own, so it gets the answer of that text."""

    def _segments(self, text: str, whole: Tokens) -> tuple[Tokens, Combine]:
        if len(whole.ids) <= self._limit:
            return whole, partial(_as_rows, text, [(0, len(text))])
        bare = self._tokenizer.encode([text]) if self._prefix else whole
        cutter = Cutter(text, self._offsets(text, bare), self._room)
        spans, parts = [], []
        while not cutter.is_done:
            start, end = cutter.propose()
            tokens = self._tokenizer.encode([self._prefix + text[start:end]])
            # A piece may have more tokens alone than it had within the text.
            if not cutter.shorten(len(tokens.ids) - self._limit):
                cutter.accept()
                spans.append((start, end))
                parts.append(tokens)
        return Tokens.joined(parts), partial(_as_rows, text, spans)


def _as_rows(
    text: str, spans: list[tuple[int, int]], values: list[list[NDArray[Any]]]
) -> list[list[Any]]:
    starts, ends = map(list, zip(*spans, strict=True))
    cells = [[x.tolist() if np.ndim(x) > 1 else x for x in each] for each in values]
    return [starts, ends, [text[start:end] for start, end in spans], *cells]


class WindowFeeder(SegmentFeeder):
    """Its windows are those of transformers' pipeline with a `stride` of a quarter of the limit."""

    tags: entities.Tags

    def _segments(self, text: str, whole: Tokens) -> tuple[Tokens, Combine]:
        offsets, (before, after) = self._offsets(text, whole), self._tokenizer.special_ends
        count, shared = len(offsets), min(self._limit // 4, self._room - 1)
        starts = range(0, max(count - shared, 1), self._room - shared)
        windows = [np.arange(start, min(start + self._room, count)) for start in starts]
        ends = np.arange(before), np.arange(after) + before + count
        places = np.concatenate([x for each in windows for x in (ends[0], each + before, ends[1])])
        lengths = np.array([len(each) + before + after for each in windows])

        def combine(values: list[list[NDArray[Any]]]) -> list[Any]:
            found = [
                self.tags.entities(text, logits[before : before + len(each)], offsets[each])
                for each, logits in zip(windows, values[0], strict=True)
            ]
            return [entities.merged(found)]

        return Tokens(whole.ids[places], whole.type_ids[places], lengths), combine
