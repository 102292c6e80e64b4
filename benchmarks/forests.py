"""Forests for the benchmarks, trained on made-up rows and kept in the build folder."""

from collections.abc import Callable

import numpy as np
import onnx

from benchmarks.common import BUILD

FEATURES = 28
_TRAINING_ROWS = 50_000


def rows(count: int, seed: int, missing: float = 0.0) -> np.ndarray:
    random = np.random.default_rng(seed)
    x = random.standard_normal((count, FEATURES), np.float32)
    x[random.random(x.shape, np.float32) < missing] = np.nan
    return x


def _signal(x: np.ndarray) -> np.ndarray:
    x = np.nan_to_num(x)
    noise = np.random.default_rng(2).standard_normal(len(x))
    return x[:, 0] * x[:, 1] + np.sin(x[:, 2:]).sum(axis=1) + noise


def boosted(*, zipmap: bool) -> onnx.ModelProto:
    """LightGBM, two classes, 500 trees of 31 leaves."""

    def train() -> onnx.ModelProto:
        import lightgbm
        import onnxmltools
        from onnxmltools.convert.common.data_types import FloatTensorType

        x = rows(_TRAINING_ROWS, seed=0, missing=0.05)
        model = lightgbm.LGBMClassifier(n_estimators=500, num_leaves=31, verbose=-1)
        model.fit(x, (_signal(x) > 0).astype(int))
        types = [("x", FloatTensorType([None, FEATURES]))]
        return onnxmltools.convert_lightgbm(model, initial_types=types, zipmap=zipmap)

    return _kept("lightgbm-zipmap" if zipmap else "lightgbm", train)


def bagged() -> onnx.ModelProto:
    """A random forest, three classes, 100 trees of depth 16."""

    def train() -> onnx.ModelProto:
        import skl2onnx
        from skl2onnx.common.data_types import FloatTensorType
        from sklearn.ensemble import RandomForestClassifier

        x = rows(_TRAINING_ROWS, seed=0)
        model = RandomForestClassifier(100, max_depth=16, random_state=0, n_jobs=-1)
        model.fit(x, np.digitize(_signal(x), [-1.5, 1.5]))
        types = [("x", FloatTensorType([None, FEATURES]))]
        return skl2onnx.convert_sklearn(model, initial_types=types, options={"zipmap": False})

    return _kept("random-forest", train)


def _kept(name: str, train: Callable[[], onnx.ModelProto]) -> onnx.ModelProto:
    path = BUILD / "models" / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(train(), path.with_suffix(".partial"), format="protobuf")
        path.with_suffix(".partial").replace(path)
    return onnx.load(path)
