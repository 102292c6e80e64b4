"""Recordings for tests, in the formats that people have."""

import io

import av
import numpy as np

CODECS = {
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "ogg": ("ogg", "libopus"),
    "m4a": ("mp4", "aac"),
}


def tone(seconds, rate=16000, hertz=440.0):
    return (0.4 * np.sin(2 * np.pi * hertz * np.arange(seconds * rate) / rate)).astype(np.float32)


def chirp(seconds):
    times = np.arange(seconds * 16000) / 16000
    return 0.4 * np.sin(2 * np.pi * (200 * seconds + 600 * times) * times)


def encoded(samples, kind="wav", rate=16000, *, codec=None, cover=None, tracks=1, **options):
    """`samples` is [time] or [time, channels]. `options` are the container's."""
    samples = np.ascontiguousarray(samples.reshape(len(samples), -1), np.float32)
    layout = {1: "mono", 2: "stereo"}.get(samples.shape[1], f"{samples.shape[1]}c")
    container, usual = CODECS.get(kind, (kind, None))
    with av.open(file := io.BytesIO(), "w", container, container_options=options) as output:
        streams = [
            output.add_stream(codec or usual, rate, {"strict": "-2"}, layout=layout)
            for _ in range(tracks)
        ]
        if cover is not None:
            art = output.add_stream("png", width=len(cover), height=len(cover), pix_fmt="rgb24")
            art.disposition = av.stream.Disposition.attached_pic
            output.mux([*art.encode(av.VideoFrame.from_ndarray(cover, "rgb24")), *art.encode()])
        for stream in streams:
            for start in range(0, len(samples), 4096):
                piece = samples[start : start + 4096].reshape(1, -1)
                frame = av.AudioFrame.from_ndarray(piece, "flt", layout)
                frame.sample_rate, frame.pts = rate, start
                output.mux(stream.encode(frame))
            output.mux(stream.encode())
    return file.getvalue()
