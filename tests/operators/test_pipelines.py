"""scikit-learn's pipelines as skl2onnx writes them, wholly on kernels and against the original."""

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn import (
    compose,
    decomposition,
    ensemble,
    impute,
    linear_model,
    multiclass,
    naive_bayes,
    preprocessing,
    svm,
)
from sklearn.pipeline import make_pipeline

import shoal

RANDOM = np.random.default_rng(0)
NUMBERS = RANDOM.standard_normal((120, 4)).astype(np.float32)
CLASSES = np.array(["low", "mid", "höch"])[(NUMBERS[:, :2] > 0).sum(1)]
TABLE = pd.DataFrame(
    {
        "age": np.where(NUMBERS[:, 3] > 1, np.nan, NUMBERS[:, 0]).astype(np.float32),
        "city": RANDOM.choice(["rome", "köln", "東京", ""], 120),
        "plan": RANDOM.choice([f"a rather long plan {i}" for i in range(9)], 120),
        "visits": RANDOM.integers(0, 5, 120) * 1000,
    }
)


def encoded(encoder, model, columns=("city", "plan", "visits")):
    numbers = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    parts = (numbers, ["age"]), (encoder, list(columns))
    return TABLE, [compose.make_column_transformer(*parts, sparse_threshold=0), model]


def logistic():
    return linear_model.LogisticRegression()


def forest():
    return ensemble.RandomForestClassifier(5, max_depth=4, random_state=0)


PIPELINES = {
    "one-hot": encoded(preprocessing.OneHotEncoder(drop="first"), logistic()),
    "forest over doubles": (NUMBERS.astype(float), [preprocessing.StandardScaler(), forest()]),
}
MORE = {
    "ordinal": encoded(preprocessing.OrdinalEncoder(), forest()),
    "imputed text": encoded(
        make_pipeline(
            impute.SimpleImputer(strategy="constant", fill_value="none", missing_values=""),
            preprocessing.OneHotEncoder(handle_unknown="ignore"),
        ),
        logistic(),
        ("city", "plan"),
    ),
    "bins": (NUMBERS, [preprocessing.KBinsDiscretizer(3, encode="onehot-dense"), logistic()]),
    "polynomial": (NUMBERS, [preprocessing.PolynomialFeatures(2), logistic()]),
    "bayes": (NUMBERS, [preprocessing.Binarizer(), naive_bayes.BernoulliNB()]),
    "one or the rest": (
        NUMBERS,
        [decomposition.PCA(3), multiclass.OneVsRestClassifier(logistic())],
    ),
    "svm": (NUMBERS, [preprocessing.Normalizer(), svm.SVC()]),
}


@pytest.mark.parametrize(
    "name", [*PIPELINES, *(pytest.param(x, marks=pytest.mark.long) for x in MORE)]
)
def test_a_pipeline_predicts_as_it_does_in_scikit_learn(name):
    rows, steps = (PIPELINES | MORE)[name]
    pipeline = make_pipeline(*steps).fit(rows, CLASSES)
    session = shoal.InferenceSession(to_onnx(pipeline, rows[:1], target_opset=18))
    feed = {"X": rows} if rows is not TABLE else {x: TABLE[[x]].to_numpy() for x in TABLE}
    labels, scores = session.run(None, feed)
    assert "ONNX Runtime" not in session.explain()
    assert "are independent" in session.explain()
    assert labels.tolist() == pipeline.predict(rows).tolist()
    if hasattr(pipeline, "predict_proba"):
        assert list(scores[0]) == pipeline.classes_.tolist()
        given = [list(row.values()) for row in scores]
        np.testing.assert_allclose(given, pipeline.predict_proba(rows), atol=1e-5)
