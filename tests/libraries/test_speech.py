"""Transcripts, and each step on the way to them, are those of transformers."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from docs.pages import GUIDES, follow
from tasks.transcribe.sounds import encoded
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

import shoal
from benchmarks.recordings import spoken
from benchmarks.zoo import build
from shoal.tasks.transcribe.audio import Sound
from shoal.tasks.transcribe.features import Features, Spectrogram
from shoal.tasks.transcribe.languages import language_code
from shoal.tasks.transcribe.timestamps import Timestamps

WHISPER = build.EXPORTS["whisper"][0]
RATE, WINDOW = 16000, 480000


def speech(seconds):
    return np.concatenate(list(Sound(str(spoken(seconds)), RATE)))


def features_of(extractor, samples):
    whole = {"truncation": False, "padding": "longest"} if len(samples) > WINDOW else {}
    return extractor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features


@pytest.fixture(scope="module")
def library():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Tests run side by side, and its threads spin while they wait.
    yield (
        transformers.WhisperProcessor.from_pretrained(WHISPER),
        transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER),
    )
    torch.set_num_threads(threads)


def assert_agrees(library, folder, recordings, **options):
    processor, model = library
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    files = [encoded(samples, codec="pcm_f32le") for samples in recordings]
    ours = shoal.load(folder, threads=1, **options)(files)
    for samples, text, segments in zip(recordings, ours["text"], ours["segments"], strict=True):
        features = features_of(processor.feature_extractor, samples)
        timed = {"return_timestamps": True} if len(samples) > WINDOW else {}
        theirs = model.generate(features, return_segments=True, **timed, **options)
        assert text == processor.decode(theirs["sequences"][0], skip_special_tokens=True).strip()
        if not (timed or model.generation_config.return_timestamps):
            assert segments == [{"start": 0, "end": round(len(samples) / RATE, 3), "text": text}]
            continue
        assert segments == [
            {
                **{key: pytest.approx(float(each[key])) for key in ("start", "end")},
                "text": processor.decode(each["tokens"], skip_special_tokens=True).strip(),
            }
            for each in theirs["segments"][0]
        ]
    return ours


def test_short_and_long_recordings_in_a_detected_language(library):
    short, long = speech(4), speech(65)
    long[: 20 * RATE] *= 0.01  # Its features then depend on a peak in a later window.
    recordings = [short, long, short[::-1].copy()[: 2 * RATE], np.zeros(RATE, np.float32)]
    ours = assert_agrees(library, build.folder("whisper"), recordings)
    assert "public library" in ours["text"][0]
    assert ours["segments"][1][-1]["end"] > 65
    processor, model = library
    first = [features_of(processor.feature_extractor, each)[..., :3000] for each in recordings]
    languages = processor.tokenizer.convert_ids_to_tokens(model.detect_language(torch.cat(first)))
    assert [f"<|{code}|>" for code in ours["language"]] == languages


@pytest.mark.parametrize(
    ("settings", "options", "language"),
    [
        ({"max_length": 40}, {"language": "de"}, "de"),
        ({"language": "french", "task": "translate", "return_timestamps": True}, {}, "fr"),
        ({"forced_decoder_ids": [[1, 50363]], "is_multilingual": False}, {}, "en"),
        ({"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}, {"language": "English"}, "en"),
    ],
)
def test_the_models_settings_are_followed(library, tmp_path, settings, options, language):
    for file in build.folder("whisper").iterdir():
        if file.name == "generation_config.json":
            (tmp_path / file.name).write_text(json.dumps(json.loads(file.read_text()) | settings))
        else:
            (tmp_path / file.name).symlink_to(file)
    assert assert_agrees(library, tmp_path, [speech(4)], **options)["language"] == [language]


@pytest.mark.parametrize("bands", [80, 128])
@pytest.mark.parametrize("length", [1, RATE, WINDOW, WINDOW + 159, WINDOW + 160, 2 * WINDOW + 777])
def test_features(bands, length):
    samples, features = speech(65)[:length], Features(RATE, bands, 400, 160, 30)
    [theirs] = features_of(transformers.WhisperFeatureExtractor(bands), samples).numpy()
    pieces = np.split(samples, [7, 150, 9000, 400000])
    extent = features.measure(pieces)
    assert extent.frames == theirs.shape[1]
    spectrogram = Spectrogram(features, pieces, extent)
    for start in range(0, extent.frames, 2222):
        expected = np.pad(theirs[:, start:], [(0, 0), (0, 3000)])[:, :3000]
        np.testing.assert_allclose(spectrogram.window(start), expected, atol=1e-4)


def test_timestamps_on_random_scores():
    first, end, random = 20, 15, np.random.default_rng(0)
    settings = {"no_timestamps_token_id": 19, "eos_token_id": end, "max_initial_timestamp_index": 3}
    rule = transformers.WhisperTimeStampLogitsProcessor(SimpleNamespace(**settings), begin_index=1)
    split = transformers.WhisperForConditionalGeneration._retrieve_segment
    ours = Timestamps(first, end, 3)
    for _ in range(300):
        tokens = []
        while len(tokens) < 14:
            scores = random.normal(0, 4, first + 21).astype(np.float32)
            token = int(rule(torch.tensor([[0, *tokens]]), torch.tensor(scores[None])).argmax())
            assert ours.choose(tokens, scores) == token
            if token == end:
                break
            tokens.append(token)
        arguments = [None], torch.zeros(1), first, [60], 1, 0.5, 2, 0, 0, False, torch.zeros(1, 1)
        segments, frames = split(torch.tensor(tokens), *arguments)
        passages, resumed = ours.passages(tokens)
        assert frames == 2 * (resumed or 30)
        assert [(x.start, x.end or 30, [t for t in x.tokens if t < first]) for x in passages] == [
            (x["start"], x["end"], x["tokens"][x["tokens"] < first].tolist()) for x in segments
        ]


def test_names_of_languages():
    assert {name: language_code(name) for name in TO_LANGUAGE_CODE} == TO_LANGUAGE_CODE


def test_the_guide_shows_what_its_examples_print(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "whisper-tiny").symlink_to(build.folder("whisper"))
    (tmp_path / "calls").mkdir()
    (tmp_path / "calls" / "monday.mp3").write_bytes(encoded(speech(4), "mp3"))
    (tmp_path / "calls" / "tuesday.wav").write_bytes(spoken(4).read_bytes()[:100_000])
    follow(GUIDES / "transcribe.md", capsys)
