"""The zoo's scikit-learn pipelines, and the data that they are fitted to."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import pandas as pd
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.zoo import Feed

_LEVELS = {"c0": 3, "c1": 5, "c2": 8, "c3": 20, "c4": 50, "c5": 100}
_NUMBERS = [f"x{i}" for i in range(8)]


def prose() -> list[str]:
    """The longer paragraphs of Python's language reference, without its code and tables."""
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    kept = (p for p in paragraphs if len(p) > 120 and not ("=" in p or "--" in p))
    return list(dict.fromkeys(kept))


def customers(rows: int) -> Feed:
    random, table = np.random.default_rng(rows), {}
    for name, levels in _LEVELS.items():
        table[name] = np.array([[f"v{level}"] for level in random.integers(levels, size=rows)])
    return table | {name: random.standard_normal((rows, 1), np.float32) for name in _NUMBERS}


def digits(rows: int) -> Feed:
    return {"x": load_digits().data[:rows].astype(np.float32)}


def perceptron(path: Path) -> None:
    pixels, labels = load_digits(return_X_y=True)
    network = MLPClassifier((256, 128), max_iter=30, random_state=0)
    pipeline = make_pipeline(StandardScaler(), network).fit(pixels.astype(np.float32), labels)
    _save(pipeline, path, {"x": FloatTensorType([None, 64])})


def one_hot(path: Path) -> None:
    table = pd.DataFrame({name: column[:, 0] for name, column in customers(5000).items()})
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), list(_LEVELS)), (StandardScaler(), _NUMBERS)
    )
    leaves = (table["x0"] + (table["c0"] == "v1") > 0.3).astype(int)
    pipeline = make_pipeline(columns, LogisticRegression()).fit(table, leaves)
    words = {name: StringTensorType([None, 1]) for name in _LEVELS}
    _save(pipeline, path, words | {name: FloatTensorType([None, 1]) for name in _NUMBERS})


def tfidf(path: Path) -> None:
    texts = prose()
    quarters = np.arange(len(texts)) * 4 // len(texts)
    pipeline = make_pipeline(TfidfVectorizer(max_features=5000), LogisticRegression())
    _save(pipeline.fit(texts, quarters), path, {"text": StringTensorType([None, 1])})


def _save(pipeline: Pipeline, path: Path, inputs: dict[str, Any]) -> None:
    """Without ZipMap, as making its dicts would take all the time."""
    options = {id(pipeline[-1]): {"zipmap": False}, TfidfVectorizer: {"locale": "C"}}
    model = to_onnx(pipeline, initial_types=list(inputs.items()), options=options, target_opset=18)
    path.write_bytes(model.SerializeToString())
