"""Libraries that make ONNX Runtime's sessions themselves give the same results on shoal."""

from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import shoal
from benchmarks.zoo import build
from shoal.session import journal

pytestmark = pytest.mark.filterwarnings("error:shoal leaves")
TEXTS = ["A shoal of fish turns as one.", "Prices fell.", "What is the tallest mountain on Mars?"]


@pytest.fixture
def both(monkeypatch):
    """Gives a program's result on ONNX Runtime, and then its result on generated kernels."""

    def run(program, models=1):
        expected, sessions = program(), defaultdict(list)
        monkeypatch.setattr(journal, "_sessions", sessions)
        shoal.patch()
        try:
            found = program()
        finally:
            shoal.unpatch()
        assert len(sessions) == models, journal.lines()
        for (calls,) in sessions.values():
            assert "kernels" in calls.place and calls.planned, journal.lines()
            assert not calls.off_plan, journal.lines()
        return expected, found

    return run


def assert_near(expected, found, bound=1e-4):
    expected, found = np.asarray(expected), np.asarray(found)
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) <= bound * np.linalg.norm(expected)


def test_fastembed(both, tmp_path):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source = ModelSource(hf=build.EXPORTS["minilm"][0])
    TextEmbedding.add_custom_model("local", PoolingType.MEAN, True, source, 384, "model.onnx")
    load = partial(TextEmbedding, "local", tmp_path, specific_model_path=build.folder("minilm"))
    assert_near(*both(lambda: list(load().embed(TEXTS))))


def test_sentence_transformers(both):
    from sentence_transformers import SentenceTransformer

    load = partial(SentenceTransformer, str(build.folder("minilm")), backend="onnx")
    assert_near(*both(lambda: load().encode(TEXTS)))


def test_optimum_with_bound_buffers(both):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    folder = build.folder("minilm")
    inputs = AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    load = partial(ORTModelForFeatureExtraction.from_pretrained, folder, use_io_binding=True)
    assert_near(*both(lambda: load()(**inputs).last_hidden_state))


def test_optimum_generates_the_same_text(both):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    folder = build.folder("distilgpt2")
    inputs = AutoTokenizer.from_pretrained(folder)(TEXTS[0], return_tensors="pt")

    def generate():
        model, texts = ORTModelForCausalLM.from_pretrained(folder), []
        for model.use_io_binding in (False, True):
            texts.append(model.generate(**inputs, max_new_tokens=5, do_sample=False).tolist())
        return texts

    expected, found = both(generate)
    assert found == expected


def test_magika(both):
    from magika import Magika

    files = [Path(__file__), Path(__file__).parents[2] / "README.md"]
    expected, found = both(lambda: Magika().identify_paths(files))
    assert [x.output.label for x in found] == [x.output.label for x in expected]
    assert_near([x.score for x in expected], [x.score for x in found])


def test_rapidocr(both):
    from PIL import Image, ImageDraw
    from rapidocr_onnxruntime import RapidOCR

    page = Image.new("RGB", (480, 160), "white")
    ImageDraw.Draw(page).multiline_text(
        (20, 20), "Invoice 2041\nTotal 98.50", "black", font_size=40
    )
    expected, found = both(lambda: RapidOCR(det_limit_side_len=160)(np.array(page))[0], models=3)
    assert len(expected) == 2
    assert [line[:2] for line in found] == [line[:2] for line in expected]
    assert_near([line[2] for line in expected], [line[2] for line in found])


def test_piper(both):
    from piper import PiperVoice, SynthesisConfig

    load = partial(PiperVoice.load, build.file("piper.onnx"), build.file("piper.json"))
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    assert_near(*both(lambda: next(load().synthesize(TEXTS[1], without_noise)).audio_float_array))
