"""Linear models and support vector machines."""

from shoal.model.costs import PRODUCTS, Operands, Products
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.operators.classical.features import (
    LABELS,
    classified,
    feature_rows,
    predictor_axes,
    row_count,
)
from shoal.operators.registry import ML, counts, define, infers_shapes

_MODELS = ("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor")


@infers_shapes("LinearClassifier", domain=ML)
def _linear_classifier_shapes(call: ShapeCall) -> list[Fact]:
    sets, labels = call.length("intercepts"), max(map(call.length, LABELS))
    scores = 2 if sets == 1 and labels == 2 else sets
    return classified(call, row_count(call, "coefficients", sets), scores)


@infers_shapes("LinearRegressor", domain=ML)
def _linear_regressor_shapes(call: ShapeCall) -> Fact:
    targets = call.integer("targets", 1)
    return Fact((row_count(call, "coefficients", targets), targets))


@infers_shapes("SVMClassifier", domain=ML)
def _svm_classifier_shapes(call: ShapeCall) -> list[Fact]:
    scores = max(map(call.length, LABELS))
    vectors = sum(call.integers("vectors_per_class") or ())
    if vectors and not call.length("prob_a"):
        scores = max(2, scores * (scores - 1) // 2)
    return classified(call, row_count(call, "support_vectors", vectors), scores)


@infers_shapes("SVMRegressor", domain=ML)
def _svm_regressor_shapes(call: ShapeCall) -> Fact:
    return Fact((row_count(call, "support_vectors", call.integer("n_supports")), 1))


@counts(*_MODELS, domain=ML, work=PRODUCTS)
def _linear_model_cost(x: Operands) -> Products:
    yield *x[0][:-1], len(x.attribute("coefficients").floats)
    yield *x[0][:-1], len(x.attribute("support_vectors").floats)


define(*_MODELS, domain=ML, denotations=predictor_axes, rows=feature_rows)
