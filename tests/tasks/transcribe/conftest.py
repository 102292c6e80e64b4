import json
import logging
from pathlib import Path

import onnx
import pytest
from runtime.decoding import tiny
from tasks.transcribe.sounds import chirp, encoded

_WORDS = [f"w{n}" for n in range(22)]
_SPECIAL = ("endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps")
_ENCODER = """<ir_version: 10, opset_import: ["": 18]>
encoder (float[batch, 32, 40] input_features) => (float[batch, 40, 32] last_hidden_state) {
    last_hidden_state = Transpose<perm = [0, 2, 1]>(input_features)
}"""
_FILES = {
    "config.json": {"num_mel_bins": 32, "max_target_positions": 24},
    "preprocessor_config.json": {"feature_size": 32, "chunk_length": 1, "hop_length": 400},
    "generation_config.json": {
        "eos_token_id": 22,
        "decoder_start_token_id": 23,
        "lang_to_id": {"<|en|>": 24, "<|de|>": 25},
        "task_to_id": {"translate": 26, "transcribe": 27},
        "no_timestamps_token_id": 28,
        "forced_decoder_ids": [[1, None], [2, 27]],
        "suppress_tokens": [3, 23, 24, 25, 26, 27],
        "max_initial_timestamp_index": 2,
    },
}


def write_whisper(folder):
    """A random one, with windows of a second."""
    folder = tiny.with_encoder(folder)
    onnx.save(onnx.parser.parse_model(_ENCODER), folder / "encoder_model.onnx")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": at, "content": f"<|{name}|>", "special": True, **flags}
        for at, name in enumerate(_SPECIAL, len(_WORDS))
    ]
    words = {"type": "BPE", "vocab": {word: at for at, word in enumerate(_WORDS)}, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": added, "model": words}
    for name, content in (_FILES | {"tokenizer.json": tokenizer}).items():
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.fixture
def model(tmp_path, monkeypatch, caplog):
    """A Whisper in the working directory, and three recordings."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "shoal")
    folder = write_whisper(tmp_path / "tiny")
    Path("calls").mkdir()
    for name, seconds in (("1.wav", 0.5), ("2.flac", 4), ("10.mp3", 2)):
        Path("calls", name).write_bytes(encoded(chirp(seconds), name.partition(".")[2]))
    return folder
