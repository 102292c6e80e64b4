"""The operators of classical pipelines, one at a time, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from plan.support import Case, assert_same, kinds, on_plan, plan_of, unoptimised

from shoal.errors import InputError
from shoal.runtime.engine import Engine

ML = {"domain": "ai.onnx.ml"}
ROWS = ({"n": 1}, {"n": 37})
ODD = [0, -0.0, 1, 1, 2, -3.5, np.inf, -np.inf, np.nan]


class Classical(Case):
    def model(self, **outputs):
        model = super().model(**outputs)
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 4))
        return model

    def floats(self, *shape):
        return self.random.standard_normal(shape).ravel().tolist()


@pytest.mark.parametrize(
    ("width", "dtype"), [(1, "float32"), (5, "float64"), (19, "float32"), (9, "int64")]
)
def test_positions_of_extremes_with_ties_and_nan(width, dtype):
    c = Classical()
    x = c.given("n", width, dtype=dtype, values=ODD if "float" in dtype else None)
    last = c.ArgMin(x, axis=-1, select_last_index=1, keepdims=0)
    c.check(c.ArgMax(x, axis=1), last, c.ArgMax(x, axis=0, select_last_index=1), at=ROWS)


def test_rows_are_normalised_and_those_of_zeros_stay():
    c = Classical()
    x = c.given("n", 2, values=[0, 0, 0, 1, -2, np.nan])
    norms = [c.Normalizer(x, norm=norm, **ML) for norm in ("MAX", "L1", "L2")]
    c.check(*norms, c.LpNormalization(x, p=1), c.Sign(x), c.ReduceProd(x, [1]), at=ROWS)


def test_columns_of_other_types_are_scaled_imputed_chosen_and_joined():
    c = Classical()
    whole, wide = c.given("n", 3, dtype="int64"), c.given("n", 3, dtype="float64")
    imputed = c.Imputer(whole, imputed_value_int64s=[7, 8, 9], replaced_value_int64=-1, **ML)
    scaled = [c.Scaler(x, offset=c.floats(3), scale=c.floats(3), **ML) for x in (imputed, wide)]
    chosen = c.ArrayFeatureExtractor(wide, c.given(4, dtype="int64", values=[0, 1, 2]), **ML)
    c.check(c.FeatureVectorizer(*scaled, inputdimensions=[3, 3], **ML), chosen, at=ROWS)


@pytest.mark.parametrize(
    ("scores", "transform"), [(1, "NONE"), (1, "LOGISTIC"), (2, "LOGISTIC"), (11, "SOFTMAX")]
)
def test_linear_models(scores, transform):
    c = Classical()
    x, given = c.given("n", 4), {"coefficients": c.floats(scores, 4), **ML}
    classes = c.several(
        "LinearClassifier",
        2,
        x,
        intercepts=c.floats(scores),
        classlabels_ints=range(50, 50 - max(2, scores), -1),
        post_transform=transform,
        **given,
    )
    c.check(*classes, c.LinearRegressor(x, targets=scores, **given), at=ROWS)


@pytest.mark.parametrize(
    ("kernel", "gamma", "members"),
    [
        ("RBF", 0.3, [2, 3, 1, 2]),
        ("RBF", 9, [3, 2]),
        pytest.param("LINEAR", 0, [3, 2], marks=pytest.mark.long),
        pytest.param("POLY", 0.3, [2, 1, 3], marks=pytest.mark.long),
        pytest.param("SIGMOID", 0.3, [1, 4], marks=pytest.mark.long),
    ],
)
def test_support_vector_machines(kernel, gamma, members):
    c, count, classes = Classical(), sum(members), len(members)
    x = c.given("n", 3, values=[*c.floats(20), np.inf] if kernel == "RBF" else None)
    given = {"kernel_type": kernel, "kernel_params": [gamma, 1.0, 3.0], **ML}
    given["support_vectors"] = c.floats(count, 3)
    outputs = c.several(
        "SVMClassifier",
        2,
        x,
        coefficients=c.floats(classes - 1, count),
        rho=c.floats(classes * (classes - 1) // 2),
        vectors_per_class=members,
        classlabels_ints=range(3, 3 + classes),
        **given,
    )
    value = c.SVMRegressor(x, coefficients=c.floats(count), rho=[0.5], n_supports=count, **given)
    c.check(*outputs, value, at=ROWS)


@pytest.mark.parametrize(
    "keys",
    [[3, 4, 5], [9, -2, 40], [2**63 - 1, 5, -(2**63), 10**12, 0], [0.5, np.nan, 0.0, -np.inf, 7.0]],
    ids=["consecutive", "table", "search", "floats"],
)
def test_labels_are_looked_up(keys):
    c, kind = Classical(), "int64" if isinstance(keys[0], int) else "float"
    x = c.given("n", 2, dtype=kind.replace("float", "float32"), values=[*keys, 1, -9, 6])
    given = {f"keys_{kind}s": keys, "values_floats": c.floats(len(keys)), "default_float": 9.0}
    c.check(c.LabelEncoder(x, **given, **ML), at=ROWS)


def test_a_nan_that_is_cast_is_not_taken_for_the_category_0():
    c = Classical()
    whole = c.Cast(c.given("n", 1), to=TensorProto.INT64)
    engine = Engine(c.giving(c.OneHotEncoder(whole, cats_int64s=[0, 2, -(2**63)], **ML)))
    (hot,) = on_plan(engine, {"x0": np.array([[np.nan], [0.5], [2], [1]], np.float32)})
    assert hot[:, 0].tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 0], [0, 0, 0]]


def test_one_hot_columns_that_meet_weights_are_never_made():
    c = Classical()
    first, second = (
        c.OneHotEncoder(c.given("n", 1, dtype="int64"), cats_int64s=range(-5, size), **ML)
        for size in (4, 300)
    )
    dropped = c.Gather(first, [1, 2, 2, 8], axis=-1)
    table = c.Concat(
        c.Reshape(c.Concat(dropped, second, axis=-1), [-1, 309]), c.given("n", 2), axis=1
    )
    engine = c.check(c.MatMul(table, c.normal(311, 20)), at=ROWS)
    (region,) = engine.plan.regions
    assert max(b.shape[-1] for b in region.buffers if b.kind != "constant") == 20


def test_a_one_hot_zero_times_an_infinite_weight_is_nan():
    c = Classical()
    hot = c.OneHotEncoder(c.given("n", dtype="int64", values=[0, 1]), cats_int64s=[0, 1], **ML)
    c.check(c.MatMul(hot, [[1.0], [np.inf]]), at=ROWS)


REFUSING = {
    "Unknown Category": lambda c, x: c.OneHotEncoder(x, cats_int64s=[1, 2], zeros=0, **ML),
    "is NaN": lambda c, x: c.Binarizer(c.Sqrt(x), threshold=1.2, **ML),
    "out of range": lambda c, x: c.ArrayFeatureExtractor(
        [5, 6, 7], c.Cast(c.Abs(x), to=TensorProto.INT64), **ML
    ),
}


@pytest.mark.parametrize("message", REFUSING)
def test_a_refused_value_gets_onnx_runtimes_error(message):
    c = Classical()
    model = c.giving(REFUSING[message](c, c.given("n", 1, values=[1, 2])))
    engine, feed = Engine(model), c.feed(n=11)
    for _ in range(3):  # The last is replayed.
        assert_same(engine.run(feed), unoptimised(model).run(None, feed))
    assert engine.plan.regions and not engine.report.calls.off_plan
    feed["x0"][9] = -3
    with pytest.raises(InputError, match=f"^the model failed on this feed: .*{message}"):
        engine.run(feed)


def test_doubles_keep_their_digits():
    c = Classical()
    x, w = c.given("n", 5, dtype="float64", values=c.floats(99)), c.given(5, 3, dtype="float64")
    scaled = c.Div(c.Sub(x, c.ReduceMean(x, [1])), c.Sqrt(c.ReduceSumSquare(x, [1])))
    model = c.giving(c.Softmax(c.MatMul(scaled, w)), c.Sigmoid(c.Log(c.Abs(c.Neg(x)))))
    feed = c.feed(n=37)
    for ours, theirs in zip(
        on_plan(Engine(model), feed), unoptimised(model).run(None, feed), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-13, strict=True)


@pytest.mark.parametrize("op_type", ["Tanh", "Erf", "LogSoftmax"])
def test_doubles_get_no_approximation_for_floats(op_type):
    c = Classical()
    assert not kinds(plan_of(c.giving(getattr(c, op_type)(c.given("n", 5, dtype="float64")))))
