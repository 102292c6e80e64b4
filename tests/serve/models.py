"""A folder for each kind of tiny model."""

from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
from cli import tiny
from tasks.generate import models as decoders
from tasks.images import pictures
from tasks.text.models import write_config, write_modules
from tasks.text.test_classify import HEAD, write_classifier
from tasks.transcribe.conftest import write_whisper

_GRAPHS = {
    "churn": """(float[n, 3] x) => (float[n] risk) <float[3] w = {1, 10, 100}> {
        risk = MatMul(x, w)
    }""",
    "centred": """(float[n, 2] x) => (float[n, 2] y) <int64[1] rows = {0}> {
        mean = ReduceMean(x, rows)
        y = Sub(x, mean)
    }""",
    "lookup": """(int64[n] id) => (float[n] value) <float[3] values = {0.5, 1.5, 2.5}> {
        value = Gather(values, id)
    }""",
    "echo": """(string[n] s, bool[n] b, float16[n, k] h, uint8 u)
        => (string[n] s2, bool[n] b2, float16[n, k] h2, uint8 u2) {
        s2 = Identity(s)
        b2 = Not(b)
        h2 = Identity(h)
        u2 = Identity(u)
    }""",
    "zipped": """(float[n, 2] x) => (seq(map(int64, float)) chances) {
        p = Softmax(x)
        chances = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 7]>(p)
    }""",
}
NAMES = ["embedder", "reranker", "writer", "reciter", "whisper", "seer", *_GRAPHS]


def write_models(folder):
    """Gives the path of each, by its name."""
    for name, write in (
        ("embedder", _embedder),
        ("reranker", _reranker),
        ("writer", _writer),
        ("reciter", lambda: _writer(decoders.reciting("hére!"))),
        ("seer", _seer),
    ):
        (folder / name).mkdir()
        with chdir(folder / name):
            write()
    write_whisper(folder / "whisper")
    head = '<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 3]> tiny '
    for name, graph in _GRAPHS.items():
        onnx.save(onnx.parser.parse_model(head + graph), folder / f"{name}.onnx")
    return {name: folder / (f"{name}.onnx" if name in _GRAPHS else name) for name in NAMES}


def vector(text):
    mean = tiny.token_vectors(text, limit=6).mean(axis=0)
    return mean / np.linalg.norm(mean)


def _embedder():
    tiny.write_encoder("model.onnx")
    tiny.write_tokenizer(Path("tokenizer.json"))
    write_modules("Normalize")


def _reranker():
    tiny.write_tokenizer(Path("tokenizer.json"))
    write_classifier(1)
    write_config(HEAD, ["x"], sentence_transformers={}, max_position_embeddings=12)


def _writer(following=decoders.RAMBLING):
    decoders.write_decoder(following)
    decoders.write_tokenizer()
    decoders.write_settings()
    decoders.write_json("config.json", architectures=["TinyForCausalLM"], n_positions=4096)
    settings = {"eos_token": decoders.SPECIAL[0], "chat_template": decoders.CHAT}
    decoders.write_json("tokenizer_config.json", **settings)


def _seer():
    pictures.write_classifier()
    pictures.write_json("preprocessor_config.json", pictures.VIT)
