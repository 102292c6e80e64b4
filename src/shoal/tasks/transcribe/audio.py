"""Decodes a recording with FFmpeg, a piece at a time, to one channel at the model's rate."""

import gc
import math
from collections.abc import Iterator
from itertools import count, groupby
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from shoal.tasks.media.opening import Unusable, checked_size, open_file
from shoal.tasks.transcribe.truncation import check_ending, stated_mp3_frames

Samples = NDArray[np.float32]

# FFmpeg knows hundreds, among them playlists and scripts that would have it open other files.
_FORMATS = "wav,flac,mp3,ogg,mov,aac,aiff,amr,matroska"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
# These state their length. For others, FFmpeg may guess it from the first bit rate.
_STATE_LENGTH = {"flac", "ogg", "mov", "aiff", "matroska"}
# Encoders add and drop a few frames at the ends.
_SLACK_SECONDS = 0.25
# Joining MP3 files leaves their tags among the sound.
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICS")
# A damaged header must not stretch a small file into days of sound.
_LEAST_RATE = 1000
_PIECE_SAMPLES = 1 << 14
# PyAV's resampler holds about a megabyte in a cycle, which Python takes for a few small objects.
_RESAMPLERS_A_COLLECTION = 32
_resamplers = count(1)


class Sound:
    """Iterating gives all of a recording's samples, or raises `Unusable`, perhaps only at the end.

    Afterwards, `samples` has their number, and `tracks` that of the file's tracks of sound.
    """

    def __init__(self, file: str | bytes, rate: int, most_seconds: float = math.inf) -> None:
        self._file, self._rate, self._most_seconds = file, rate, most_seconds
        self.samples = self.tracks = 0
        self._reached = 0.0

    def __iter__(self) -> Iterator[Samples]:
        with open_file(self._file) as file:
            try:
                yield from self._pieces(file)
            except (av.FFmpegError, OSError, ValueError) as error:
                reason = getattr(error, "strerror", None) or error
                raise Unusable(f"a broken recording ({reason})") from None

    def _pieces(self, file: BinaryIO) -> Iterator[Samples]:
        check_ending(file, checked_size(file))
        file.seek(0)
        with _open(file) as container:
            self.samples, self.tracks = 0, len(container.streams.audio)
            if not self.tracks:
                raise Unusable("a file with no sound in it")
            # Cover art is a stream too.
            stream = container.streams.best("audio")
            if not isinstance(stream, av.AudioStream) or not stream.codec_context:
                raise Unusable("sound in an encoding that shoal does not read")
            for piece in _resampled(self._frames(container, stream), self._rate):
                self.samples += len(piece)
                if self.samples > self._most_seconds * self._rate:
                    raise Unusable(f"longer than the limit of {self._most_seconds:,.0f} s")
                yield piece
            stated, found = _stated_seconds(file, container, stream), self.samples / self._rate
            if container.format.name.startswith("mov"):  # A film's sound may have gaps.
                found = max(found, self._reached)
        if found < stated - _SLACK_SECONDS:
            raise Unusable(f"cut short or damaged: it has {found:.1f} s of its {stated:.1f} s")
        if not self.samples:
            raise Unusable("a file with no sound in it")

    def _frames(self, container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
        codec, last = stream.codec_context, None
        codec.thread_count = 1
        if codec.name == "flac":
            codec.options = {"err_detect": "crccheck+explode"}
        for packet in container.demux(stream):
            last = packet if packet.size else last
            try:
                yield from codec.decode(packet)
            except av.InvalidDataError:
                if container.format.name != "mp3" or not bytes(packet).startswith(_TAGS):
                    raise
        if last and last.pts and stream.time_base:
            self._reached = float((last.pts + (last.duration or 0)) * stream.time_base)


def _open(file: BinaryIO) -> InputContainer:
    try:
        return av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore")
    except av.FFmpegError:
        raise Unusable("not a whole recording in a format that shoal reads") from None


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[Samples]:
    """Channels are averaged. Their number and the rate may change, where files were joined."""
    for (own_rate, *_), alike in groupby(frames, _form):
        if own_rate < _LEAST_RATE:
            raise Unusable(f"a broken recording (it has {own_rate} samples a second)")
        if next(_resamplers) % _RESAMPLERS_A_COLLECTION == 0:
            gc.collect()
        resampler = av.AudioResampler("flt", rate=rate, threads=1)
        for piece in _gathered(alike):
            for frame in filter(None, resampler.resample(piece)):
                channels = frame.layout.nb_channels
                [samples] = frame.to_ndarray()
                with np.errstate(over="ignore", invalid="ignore"):
                    total = np.add.reduce([samples[at::channels] for at in range(channels)])
                yield total / channels


def _form(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _gathered(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame | None]:
    """Fewer and longer frames, and then None, which makes a resampler give what it has left."""
    waiting = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        waiting.write(frame)
        if waiting.samples >= _PIECE_SAMPLES:
            yield waiting.read()
    if waiting.samples:
        yield waiting.read()
    yield None


def _stated_seconds(file: BinaryIO, container: InputContainer, stream: av.AudioStream) -> float:
    """0 if the file does not say."""
    kind = container.format.name.partition(",")[0]
    if kind == "mp3":
        return stated_mp3_frames(file) * stream.frame_size / stream.rate
    if kind not in _STATE_LENGTH:
        return 0
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    # Matroska states when its longest stream ends.
    if len(container.streams) != 1:
        return 0
    return ((container.duration or 0) - (container.start_time or 0)) / av.time_base
