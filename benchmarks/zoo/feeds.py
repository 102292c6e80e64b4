"""Makes the zoo's feeds, and so its models: `python -m benchmarks.zoo.feeds [MODEL...]`.

Piper speaks for the models of speech, and a decoder's cache is what its own prompt left.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_image
from tokenizers import Tokenizer

from benchmarks.zoo import Feed, build, cases_of, feed_path, model_of, read_feed
from benchmarks.zoo.pipelines import customers, digits, prose

# The pangram of the fox and the dog, and a second clause, as espeak-ng transcribes them.
PHONEMES = (
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ, "
    "ænd ðˈɛn ɪt ɹˈʌnz bˈæk ˌɪntʊ ðə fˈɔːɹɪst."
)
RATE = 16_000
# How many tokens are in the cache, and how many are new.
_TOKENS = {"prompt": (0, 64), "step": (128, 1)}


def feed(case: str) -> Feed:
    build.file(f"{model_of(case)}.onnx")
    build.made(feed_path(case), lambda path: np.savez(path, **_make(case)))
    return read_feed(case)


def _make(case: str) -> Feed:
    model, _, kind = case.partition(":")
    if kind in _TOKENS:
        return _decoder(model, *_TOKENS[kind])
    if model in ("sk_mlp", "sk_onehot"):
        return (digits if model == "sk_mlp" else customers)(1 if kind == "row" else 1000)
    return _MAKERS[model]()


def _session(model: str) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(build.file(f"{model}.onnx"))


def _taken_by(session: onnxruntime.InferenceSession, offered: Feed) -> Feed:
    return {each.name: offered[each.name] for each in session.get_inputs()}


def _tokenizer(model: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(build.folder(model.split("_")[0]) / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _texts(model: str, rows: int = 8, tokens: int = 64, pad: int = 0) -> Feed:
    tokenizer = _tokenizer(model)
    tokenizer.enable_truncation(tokens)
    tokenizer.enable_padding(pad_id=pad)
    encodings = tokenizer.encode_batch(prose()[:rows])
    ids = np.array([each.ids for each in encodings])
    mask = np.array([each.attention_mask for each in encodings])
    offered = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return _taken_by(_session(model), offered)


def _decoder(model: str, cached: int, new: int) -> Feed:
    ids = np.array([_tokenizer(model).encode(" ".join(prose()[:20])).ids])
    family, _, part = model.partition("_")
    has_encoder = part.startswith("dec")
    first = _session(f"{family}_dec" if has_encoder else model)
    known = {
        each.name: np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32)
        for each in first.get_inputs()
        if each.name.startswith("past")
    }
    if has_encoder:
        source = feed(f"{family}_enc")
        known["encoder_hidden_states"] = _session(f"{family}_enc").run(None, source)[0]
        known |= {f"encoder_{name}": x for name, x in source.items()}

    def tokens(start: int, stop: int) -> Feed:
        return {
            "input_ids": ids[:, start:stop],
            "attention_mask": np.ones((1, stop), np.int64),
            "position_ids": np.arange(start, stop)[None],
            "cache_position": np.arange(start, stop),
            "use_cache_branch": np.array([start > 0]),
        }

    if cached:
        results = first.run(None, _taken_by(first, known | tokens(0, cached)))
        for output, result in zip(first.get_outputs(), results, strict=True):
            known[output.name.replace("present", "past_key_values")] = result
    return _taken_by(_session(model), known | tokens(cached, cached + new))


def _piper() -> Feed:
    numbers = json.loads(build.file("piper.json").read_bytes())["phoneme_id_map"]
    ids = [number for sound in f"{'_'.join('^' + PHONEMES)}_$" for number in numbers[sound]]
    without_noise = np.array([0, 1, 0], np.float32)
    return {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": without_noise,
    }


def _kokoro() -> Feed:
    """The voice is random, as the model's own are separate downloads."""
    numbers = json.loads(build.file("kokoro.json").read_bytes())["model"]["vocab"]
    ids = [numbers[sound] for sound in PHONEMES[:27] if sound in numbers]
    voice = np.random.default_rng(0).standard_normal((1, 256), np.float32) * 0.1
    return {"input_ids": np.array([[0, *ids, 0]]), "style": voice, "speed": np.ones(1, np.float32)}


def speech(samples: int) -> np.ndarray:
    """Piper's sentence, resampled from 22,050 Hz, as often as it takes."""
    spoken = _session("piper").run(None, feed("piper"))[0].ravel()
    times = np.arange(0, len(spoken), 22_050 / RATE)
    return np.resize(np.interp(times, np.arange(len(spoken)), spoken), samples).astype(np.float32)


def _one_chunk() -> Feed:
    chunk = speech(RATE)[None, RATE // 2 :][:, :576]
    return {"input": chunk, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(RATE)}


def _half_a_minute() -> Feed:
    chunks, state = speech(938 * 576).reshape(-1, 576), np.zeros((1, 1, 128), np.float32)
    return {"input": chunks, "h": state, "c": state}


def _spectrogram() -> Feed:
    from transformers import WhisperFeatureExtractor

    return dict(
        WhisperFeatureExtractor()(speech(10 * RATE), sampling_rate=RATE, return_tensors="np")
    )


def _standardised() -> Feed:
    sound = speech(5 * RATE)[None]
    return {"input_values": (sound - sound.mean()) / sound.std()}


def _pixels(images: list[Image.Image], mean: object, deviation: object) -> np.ndarray:
    scaled = (np.stack(images) / 255 - mean) / deviation
    return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2), np.float32)


def _photo(name: str, size: tuple[int, int]) -> Feed:
    photo = Image.fromarray(load_sample_image("china.jpg")).resize(size)
    return {name: _pixels([photo], (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}


def _pages(count: int, width: int, height: int) -> Feed:
    pages = [Image.new("RGB", (width, height), "white") for _ in range(count)]
    for number, page in enumerate(pages):
        for top, line in zip(range(6, height, 48), prose()[number:], strict=False):
            ImageDraw.Draw(page).text((6, top), line[:90], fill="black", font_size=28)
    return {"x": _pixels(pages, 0.5, 0.5)}


def _ends_of_a_file() -> Feed:
    content = Path(json.__file__).read_bytes().strip()
    return {"bytes": np.array([[*content[:1024], *content[-1024:]]], np.int32)}


_MAKERS: dict[str, Callable[[], Feed]] = {
    **{model: partial(_texts, model) for model in ("minilm12", "minilm12_fused")},
    **{model: partial(_texts, model, pad=1) for model in ("mpnet", "mpnet_int8", "roberta")},
    "t5_enc": partial(_texts, "t5_enc", rows=1, tokens=128),
    "whisper_enc": _spectrogram,
    "silero": _one_chunk,
    "silero_fw": _half_a_minute,
    "lstm": lambda: {"ids": np.random.default_rng(0).integers(20_000, size=(8, 64))},
    "wav2vec2": _standardised,
    "piper": _piper,
    "kokoro": _kokoro,
    "ocr_cls": partial(_pages, 6, 192, 48),
    "ocr_det": partial(_pages, 1, 960, 736),
    "ocr_rec": partial(_pages, 6, 320, 48),
    "unet": partial(_photo, "image", (256, 256)),
    "detr": partial(_photo, "pixel_values", (640, 480)),
    "magika": _ends_of_a_file,
    "sk_tfidf": lambda: {"text": np.array(prose()[:100]).reshape(-1, 1)},
}

if __name__ == "__main__":
    for each in cases_of(sys.argv[1:]):
        feed(each)
