"""Files as people have them give all of their sound, or a reason why not."""

import gc
import io
import os
import tracemalloc
import wave

import av.filter
import numpy as np
import pytest
from tasks.transcribe.sounds import CODECS, encoded, tone

from shoal.tasks.media.opening import Unusable
from shoal.tasks.transcribe.audio import Sound
from shoal.tasks.transcribe.features import Features, Spectrogram

NOISY = tone(3, 48000) + np.random.default_rng(0).normal(0, 0.05, 3 * 48000)
WHISPER = Features(16000, 80, 400, 160, 30)


def samples(file):
    return np.concatenate(list(Sound(file, 16000)))


def assert_tone(found, seconds, level=0.4):
    assert len(found) / 16000 == pytest.approx(seconds, abs=0.08)
    spectrum = np.abs(np.fft.rfft(found[4000:12000])) / 4000
    assert (2 * spectrum.argmax(), spectrum.max()) == (440, pytest.approx(level, rel=0.07))


@pytest.mark.parametrize(
    ("kind", "codec", "rate", "channels"),
    [
        ("wav", "pcm_u8", 11025, 1),
        ("wav", "pcm_mulaw", 8000, 2),
        ("wav", "pcm_s24le", 96000, 8),
        ("wav", "pcm_f64le", 16000, 3),
        ("flac", None, 44100, 6),
        ("mp3", None, 22050, 2),
        ("ogg", None, 48000, 1),
        ("ogg", "vorbis", 44100, 2),
        ("m4a", None, 32000, 2),
        ("webm", "libopus", 48000, 1),
        ("aiff", "pcm_s16be", 44100, 1),
    ],
)
def test_channels_are_averaged_at_the_models_rate(kind, codec, rate, channels):
    sound = np.zeros((2 * rate, channels))
    sound[:, -1] = tone(2, rate)
    assert_tone(samples(encoded(sound, kind, rate, codec=codec)), 2, 0.4 / channels)


def test_samples_at_the_models_rate_are_unchanged():
    assert np.array_equal(samples(encoded(tone(9), codec="pcm_f32le")), tone(9))


def test_what_the_rate_cannot_hold_is_filtered_out():
    assert np.abs(samples(encoded(tone(1, 48000, 12000), rate=48000))[100:-100]).max() < 1e-3


@pytest.mark.parametrize("kind", ["mp3", "flac", "m4a"])
def test_cover_art_and_a_tag_at_the_end_are_passed_over(kind):
    content = encoded(tone(2), kind, cover=np.zeros((8, 8, 3), np.uint8))
    assert_tone(samples(content + b"TAG" + bytes(125)), 2)


def test_joined_files_are_read_to_the_end():
    stereo = np.stack([tone(2, 44100)] * 2, 1)
    both = samples(encoded(tone(1, 32000), "mp3", 32000) + encoded(stereo, "mp3", 44100))
    assert_tone(both[-32000:], 2)
    assert len(both) >= 3 * 16000


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_from_a_pipe_states_no_size(size):
    head, mark, rest = encoded(tone(1)).partition(b"data")
    assert_tone(samples(head + mark + size.to_bytes(4, "little") + rest[4:]), 1)


@pytest.mark.parametrize("kind", CODECS)
@pytest.mark.parametrize("share", [0.001, 0.5, 0.85])
def test_a_file_that_is_cut_short_is_refused(kind, share):
    content = encoded(NOISY, kind, 48000)
    with pytest.raises(Unusable):
        samples(content[: int(len(content) * share)])


@pytest.mark.parametrize("kind", ["flac", "mp3", "ogg", "m4a"])
def test_a_file_with_a_hole_is_refused(kind):
    content = bytearray(encoded(NOISY, kind, 48000))
    third = len(content) // 3
    content[third : 2 * third] = bytes(third)
    with pytest.raises(Unusable, match=r"broken|damaged"):
        samples(bytes(content))


def silence(rate, frames):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(bytes(2 * frames))
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "an empty file"),
        (b"some words\n" * 99, "not a whole recording"),
        (silence(8000, 0), "no sound|not a whole"),
        (silence(2, 8000), "2 samples a second"),
        (encoded(tone(1)) * 2, "its header counts"),
        (encoded(np.full(99, np.nan), codec="pcm_f32le"), "not numbers"),
    ],
    ids=range(6),
)
def test_reasons(content, words):
    with pytest.raises(Unusable, match=words):
        WHISPER.measure(Sound(content, 16000))


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_leads_to_no_other_file(playlist, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(encoded(tone(1)))
    (tmp_path / "list.m3u8").write_text(playlist)
    os.mkfifo("pipe.wav")
    for file in (playlist.encode(), "list.m3u8", "concat:other.wav|other.wav", "pipe.wav"):
        with pytest.raises(Unusable):
            samples(file)


def test_resamplers_do_not_pile_up():
    content = encoded(tone(0.01, 8000), rate=8000)
    gc.disable()
    try:
        for _ in range(70):
            samples(content)
        assert sum(type(each) is av.filter.Graph for each in gc.get_objects()) <= 32
    finally:
        gc.enable()


def test_memory_does_not_grow_with_the_length():
    def peak(seconds):
        sound = Sound(silence(16000, seconds * 16000), 16000)
        tracemalloc.start()
        extent = WHISPER.measure(sound)
        spectrogram = Spectrogram(WHISPER, sound, extent)
        for start in range(0, extent.frames, 2900):
            assert spectrogram.window(start)[0, 0] == pytest.approx(-1.5)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(300) < 1.2 * peak(70)
