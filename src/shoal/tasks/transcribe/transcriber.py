"""Whisper's sequential method: each window starts where the last one's last whole passage ended."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shoal.errors import InputError
from shoal.model.signature import NodeArg, numpy_dtype
from shoal.runtime.decoding.scheduler import Generation
from shoal.tasks.generate.decoding.processors import Processor, Scores, processors
from shoal.tasks.media.opening import Unusable
from shoal.tasks.transcribe.features import Extent, Floats, Spectrogram
from shoal.tasks.transcribe.recipe import SpeechRecipe

# The encoder has a position for every second frame.
_STRIDE = 2


@dataclass(frozen=True)
class Recording:
    """One that has been read to its end without a fault. Its `sound` can be read again."""

    sound: Iterable[Floats]
    extent: Extent
    seconds: float


class Transcript(NamedTuple):
    """If it `is_cut`, a window ended at the limit of tokens, and the rest of it was passed over."""

    text: str
    language: str | None
    segments: list[dict[str, Any]]
    is_cut: bool


class Transcriber:
    """One recording in the decoding loop, with a sequence for each window."""

    def __init__(
        self,
        recording: Recording,
        recipe: SpeechRecipe,
        target: NodeArg,
        spell: Callable[[list[int]], str],
    ) -> None:
        self._recording, self._recipe, self._target, self._spell = recording, recipe, target, spell
        self._spectrogram = Spectrogram(recipe.features, recording.sound, recording.extent)
        is_long = recording.extent.frames > recipe.features.window_frames
        self._is_timed = is_long or recipe.always_timed
        untimed = () if self._is_timed else (recipe.timestamps.first - 1,)
        self._opening = (*recipe.opening, *untimed)
        self._start, self._is_cut = 0, False
        self._window: _Window | None = None
        self._words: list[int] = []
        self._segments: list[dict[str, Any]] = []

    def next_generation(self) -> Generation | None:
        if self._window:
            self._take(self._window)
        if self._start >= self._recording.extent.frames:
            return None
        try:
            features = self._spectrogram.window(self._start)
        except Unusable as reason:
            raise InputError(str(reason)) from None
        self._window = window = _Window(self._recipe, self._opening, is_timed=self._is_timed)
        feed = {self._target.name: np.asarray(features[None], numpy_dtype(self._target))}
        prompt = list(window.tokens)
        return Generation(prompt, window.longest - len(prompt), window.choose, feed)

    def outputs(self) -> list[Any]:
        text, language = self._spell(self._words), self._recipe.language_of(self._opening)
        return [np.fromiter([Transcript(text, language, self._segments, self._is_cut)], object, 1)]

    def draft(self) -> None:
        """Nobody follows a transcript as it grows."""

    def _take(self, window: "_Window") -> None:
        features, timestamps = self._recipe.features, self._recipe.timestamps
        frames = min(features.window_frames, self._recording.extent.frames - self._start)
        passages, resumed = timestamps.passages(window.tokens[len(self._opening) :])
        last = min(self._seconds(frames // _STRIDE), round(self._recording.seconds, 3))
        for each in passages:
            words = [token for token in each.tokens if token < timestamps.first]
            start = self._seconds(each.start)
            end = last if each.end is None else self._seconds(each.end)
            self._segments.append(
                {"start": start, "end": max(start, end), "text": self._spell(words)}
            )
            self._words += words
        self._opening = tuple(window.tokens[: len(self._opening)])
        self._is_cut |= resumed is None and len(window.tokens) == window.longest
        self._start += frames if resumed is None else resumed * _STRIDE

    def _seconds(self, position: int) -> float:
        features = self._recipe.features
        return round((self._start + position * _STRIDE) * features.hop / features.rate, 3)


class _Window:
    """Chooses one sequence's `tokens`, greedily. They stop short of a language that is unknown."""

    def __init__(
        self, recipe: SpeechRecipe, opening: Sequence[int | None], *, is_timed: bool
    ) -> None:
        self._recipe, self._opening, self._is_timed = recipe, opening, is_timed
        self.tokens = [
            token for token in opening[: 1 if None in opening else None] if token is not None
        ]
        self.longest = recipe.longest(len(opening))
        self._processors: list[Processor] = list(
            processors(recipe.decoding, len(opening), self.longest, np.empty(0, np.int64))
        )

    def choose(self, scores: Scores) -> list[int] | None:
        is_open = len(self.tokens) < len(self._opening)
        chosen = self._rest_of_opening(scores) if is_open else [self._next(scores)]
        if chosen[0] in self._recipe.decoding.eos_token_id:
            return None
        self.tokens += chosen
        return chosen

    def _rest_of_opening(self, scores: Scores) -> list[int]:
        languages = sorted(token for token, _ in self._recipe.languages)
        best = languages[scores[languages].argmax()]
        return [best if token is None else token for token in self._opening[1:]]

    def _next(self, scores: Scores) -> int:
        so_far = np.array(self.tokens)
        for process in self._processors:
            process(so_far, scores)
        if self._is_timed:
            return self._recipe.timestamps.choose(self.tokens[len(self._opening) :], scores)
        return int(scores.argmax())
