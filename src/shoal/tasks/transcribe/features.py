"""Whisper's log-mel spectrogram, as transformers computes it, but a window at a time.

Every value depends on the loudest of the whole recording. So a recording is read twice: `measure`
finds that peak, and any damage, and `Spectrogram` then holds little more than one window.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shoal.errors import DataError
from shoal.tasks.media.opening import Unusable
from shoal.tasks.model_files import JsonSettings

Floats = NDArray[np.float32]

_DEFAULTS = {
    "sampling_rate": 16000,
    "feature_size": 80,
    "n_fft": 400,
    "hop_length": 160,
    "chunk_length": 30,
}
_HIGHEST_HERTZ = 8000
_SILENCE = 1e-10
# Powers of ten below the peak that are told apart.
_RANGE = 8
# Slaney's scale is linear up to here, and logarithmic above.
_KNEE_HERTZ, _KNEE_MEL, _MELS_A_LOG = 1000, 15, 27 / np.log(6.4)
# So many frames stay in a core's cache.
_BLOCK_FRAMES = 256


@dataclass(frozen=True)
class Extent:
    """A recording's number of `frames`, with any padding, and the `peak` power in any band."""

    frames: int
    peak: float


@dataclass(frozen=True)
class Features:
    """Frames of `span` samples start every `hop`. The model takes `seconds` of them at once."""

    rate: int
    bands: int
    span: int
    hop: int
    seconds: int
    padding: float = 0.0

    @classmethod
    def read(cls, settings: JsonSettings) -> Self:
        """From a preprocessor_config.json. Its dither is left out, as it is only noise."""
        rate, bands, span, hop, seconds = (
            settings.get(key, int) or usual for key, usual in _DEFAULTS.items()
        )
        if min(rate, bands, hop, seconds) < 1 or not hop <= span < rate * seconds:
            raise DataError(
                f"the sizes in {settings.path} make no spectrogram",
                hint="correct the file, or fetch it again",
            )
        return cls(rate, bands, span, hop, seconds, settings.get("padding_value", int | float) or 0)

    @property
    def window_frames(self) -> int:
        return self.seconds * self.rate // self.hop

    def measure(self, sound: Iterable[Floats]) -> Extent:
        frames, peak = 0, _SILENCE
        for block in self.powers(sound):
            if not np.isfinite(highest := block.max()):
                raise Unusable("a broken recording (some samples are infinite or not numbers)")
            frames, peak = frames + block.shape[1], max(peak, float(highest))
        return Extent(frames, peak)

    def powers(self, sound: Iterable[Floats]) -> Iterator[Floats]:
        """Blocks of [bands, frames]. There is a frame centred on the start of each whole hop."""
        half, held, is_first = self.span // 2, np.empty(0, np.float32), True
        # The very last frame is dropped, so a frame waits until there is another after it.
        needed = self.span + _BLOCK_FRAMES * self.hop
        for piece in self._padded(sound):
            held = np.concatenate([held, piece])
            if is_first and len(held) > half:
                held, is_first = np.pad(held, (half, 0), "reflect"), False
            while len(held) >= needed:
                yield self._block(held[:needed])
                held = held[_BLOCK_FRAMES * self.hop :]
        held = np.pad(held, (0, half), "reflect")
        if len(held) >= self.span + self.hop:
            yield self._block(held)

    def _padded(self, sound: Iterable[Floats]) -> Iterator[Floats]:
        missing = self.seconds * self.rate
        for piece in sound:
            missing -= len(piece)
            yield piece
        yield np.full(max(missing, 0), self.padding, np.float32)

    def _block(self, samples: Floats) -> Floats:
        frames = sliding_window_view(samples, self.span)[:: self.hop][:-1]
        mel = np.zeros((self.bands, len(frames)), np.float32)
        if not samples.any():  # As is most of a short recording's window.
            return mel
        with np.errstate(over="ignore", invalid="ignore"):
            spectrum = np.fft.rfft(frames * self._taper)
            power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
            # A product of matrices would wake NumPy's threads, which then spin against the model's.
            for band, (bins, weights) in zip(mel, self._filters, strict=True):
                np.einsum("b,bf->f", weights, power[bins], out=band)
        return mel

    @cached_property
    def _taper(self) -> Floats:
        return np.hanning(self.span + 1)[:-1].astype(np.float32)

    @cached_property
    def _filters(self) -> list[tuple[slice, Floats]]:
        """For each band, its bins and their weights: a triangle of area 1."""
        top = _KNEE_MEL + np.log(_HIGHEST_HERTZ / _KNEE_HERTZ) * _MELS_A_LOG
        mels = np.linspace(0, top, self.bands + 2)
        scale = np.where(
            mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp((mels - _KNEE_MEL) / _MELS_A_LOG)
        )
        edges = _KNEE_HERTZ * scale
        hertz = np.linspace(0, self.rate // 2, self.span // 2 + 1)
        filters = []
        for low, centre, high in sliding_window_view(edges, 3):
            bins = slice(*hertz.searchsorted([low, high]))
            weights = np.interp(hertz[bins], [low, centre, high], [0, 2 / (high - low), 0])
            filters.append((bins, weights.astype(np.float32)))
        return filters


class Spectrogram:
    """Windows of a recording that has been measured. None may start before the last one did."""

    def __init__(self, features: Features, sound: Iterable[Floats], extent: Extent) -> None:
        self._blocks, self._extent = features.powers(sound), extent
        self._shape = features.bands, features.window_frames
        self._start, self._held = 0, np.empty((features.bands, 0), np.float32)

    def window(self, start: int) -> Floats:
        """[bands, frames], with zeros past the recording's end."""
        stop = min(start + self._shape[1], self._extent.frames)
        blocks, reached = [self._held], self._start + self._held.shape[1]
        floor = max(self._extent.peak / 10**_RANGE, _SILENCE)
        while reached < stop:
            if (block := next(self._blocks, None)) is None:
                raise Unusable("it changed while it was read")
            blocks.append((np.log10(np.maximum(block, floor)) + 4) / 4)
            reached += block.shape[1]
        self._held, self._start = np.concatenate(blocks, 1)[:, start - self._start :], start
        window = np.zeros(self._shape, np.float32)
        window[:, : stop - start] = self._held[:, : stop - start]
        return window
