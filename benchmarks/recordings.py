"""Speech for benchmarks and tests: Piper reads sentences that are made from a few phrases."""

import random
import wave
from functools import partial
from pathlib import Path

from benchmarks.zoo import build

_WHEN = (
    *("Early on Monday morning", "After the storm had passed", "Later that year", "At midnight"),
    *("When the market opened", "During the long winter", "Just before dinner", "In the end"),
)
_WHO = (
    *("the old captain", "my younger sister", "a doctor from London", "the village teacher"),
    *("our new neighbor", "a tired engineer", "the mayor's daughter", "one of the students"),
)
_DID = (
    *("carried a heavy box", "sent three letters", "brought fresh bread and cheese"),
    *("took the missing papers", "drove a small red truck", "returned a book about birds"),
)
_WHERE = (
    *("to the railway station", "to a house by the river", "to the other side of town"),
    *("to the hospital on the hill", "to an office near the harbor", "to the public library"),
)
_WHY = (
    *("because nobody else would do it", "and then went straight home", "without saying a word"),
    *("although it was raining hard", "as everyone had expected", "but it was already too late"),
)


def spoken(seconds: int) -> Path:
    """A WAV file of whole sentences, with about this length."""
    return build.made(build.ZOO / f"speech_{seconds}.wav", partial(_speak, seconds))


def _speak(seconds: int, path: Path) -> None:
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(build.file("piper.onnx"), build.file("piper.json"))
    rate, pick = voice.config.sample_rate, random.Random(seconds).choice
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        while file.getnframes() < seconds * rate:
            sentence = "{}, {} {} {}, {}.".format(*map(pick, (_WHEN, _WHO, _DID, _WHERE, _WHY)))
            for piece in voice.synthesize(sentence, without_noise):
                file.writeframes(piece.audio_int16_bytes + bytes(2 * (rate // 3)))
