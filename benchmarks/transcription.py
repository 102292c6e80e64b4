"""Whisper-tiny beside faster-whisper, from files to text. It needs the extra `libraries`.

Both have the same weights, compute in float32, detect the language and decode greedily with
timestamps. Neither is given the last window's text, retries a window or skips silence.
"""

import statistics
import sys
import time
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel

import shoal
from benchmarks.common import THREADS, Gain, heading
from benchmarks.recordings import spoken
from benchmarks.zoo import build

SECONDS, ROUNDS = 300, 5
# The two resample differently, and may part ways at a near tie.
LEAST_AGREEMENT = 0.95
_GREEDY = {
    "beam_size": 1,
    "temperature": 0,
    "condition_on_previous_text": False,
    "no_speech_threshold": None,
}


def _convert(path: Path) -> None:
    files = ["tokenizer.json", "preprocessor_config.json"]
    converter = TransformersConverter(build.EXPORTS["whisper"][0], copy_files=files)
    converter.convert(str(path), quantization="float32")


def _peer() -> Callable[[Path], str]:
    folder = build.made(build.ZOO / "folders" / "whisper_ctranslate2", _convert)
    model = WhisperModel(str(folder), "cpu", compute_type="float32", cpu_threads=THREADS)

    def transcribe(path: Path) -> str:
        segments, _ = model.transcribe(str(path), **_GREEDY)
        return "".join(segment.text for segment in segments)

    return transcribe


def _ours() -> Callable[[Path], str]:
    model = shoal.load(build.folder("whisper"), threads=THREADS)
    return lambda path: model([path])["text"][0]


def _seconds(run: Callable[[], object]) -> float:
    time.sleep(0.2)  # For the other's threads to stop spinning.
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    heading(f"Whisper-tiny on {SECONDS} s of speech")
    runs = [partial(transcribe, spoken(SECONDS)) for transcribe in (_ours(), _peer())]
    words = [run().split() for run in runs]
    agreement = SequenceMatcher(None, *words, autojunk=False).ratio()
    if agreement < LEAST_AGREEMENT:
        sys.exit(f"only {agreement:.0%} of the words agree with faster-whisper's")
    ours, theirs = zip(*([_seconds(run) for run in runs] for _ in range(ROUNDS)), strict=True)
    print(f"{'':16}{'seconds':>8}{'words':>8}")
    for name, seconds, own in zip(("shoal", "faster-whisper"), (ours, theirs), words, strict=True):
        print(f"{name:16}{statistics.median(seconds):8.2f}{len(own):8}")
    print(f"gain {Gain.over(ours, theirs)}; {agreement:.1%} of the words agree")


if __name__ == "__main__":
    main()
