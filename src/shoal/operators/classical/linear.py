"""Linear models."""

import numpy as np

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.model.costs import PRODUCTS, Operands, Products
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.operators.classical.features import (
    LABELS,
    affine,
    best_label,
    class_labels,
    classified,
    feature_matrix,
    feature_rows,
    floats,
    label_strings,
    predictor_axes,
    row_count,
    transformed,
    two_classes,
)
from shoal.operators.registry import ML, Trait, counts, define, infers_shapes, lowers

_MODELS = ("LinearClassifier", "LinearRegressor")


@lowers("LinearRegressor", domain=ML, versions=(1,))
def linear_regressor(g: Graph, call: Call) -> Node:
    targets, offsets = call.attribute("targets", 1), floats(call, "intercepts")
    weights = floats(call, "coefficients").reshape(targets, -1)
    y = affine(
        g, feature_matrix(g, call[0]), weights, offsets if len(offsets) else np.zeros(targets)
    )
    transform = _transform(call)
    require(targets > 1 or transform == "NONE", "a transform of one target")
    return transformed(g, y, transform)


@lowers("LinearClassifier", domain=ML, versions=(1,))
def linear_classifier(g: Graph, call: Call) -> list[Node]:
    call.attribute("multi_class")  # It only says how the model was trained.
    labels, offsets, transform = class_labels(call), floats(call, "intercepts"), _transform(call)
    weights = floats(call, "coefficients").reshape(len(offsets), -1)
    scores = affine(g, feature_matrix(g, call[0]), weights, offsets)
    if len(offsets) == len(labels) > 1:
        return [best_label(g, scores, labels), transformed(g, scores, transform)]
    require(len(offsets) == 1 and len(labels) == 2, "not one score for each class")
    require(transform in ("NONE", "LOGISTIC"), f"{transform} of one score")
    return two_classes(g, scores, labels, transform, 0, float(transform == "NONE"))


def _transform(call: Call) -> str:
    """ONNX Runtime's other two are approximate, and no exporter writes them."""
    transform: str = call.attribute("post_transform", "NONE")
    require(transform in ("NONE", "LOGISTIC", "SOFTMAX"), f"the transform {transform}")
    return transform


@infers_shapes("LinearClassifier", domain=ML)
def _linear_classifier_shapes(call: ShapeCall) -> list[Fact]:
    sets, labels = call.length("intercepts"), max(map(call.length, LABELS))
    scores = 2 if sets == 1 and labels == 2 else sets
    return classified(call, row_count(call, "coefficients", sets), scores)


@infers_shapes("LinearRegressor", domain=ML)
def _linear_regressor_shapes(call: ShapeCall) -> Fact:
    targets = call.integer("targets", 1)
    return Fact((row_count(call, "coefficients", targets), targets))


@counts(*_MODELS, domain=ML, work=PRODUCTS)
def _linear_model_cost(x: Operands) -> Products:
    yield *x[0][:-1], len(x.attribute("coefficients").floats)


define(*_MODELS, domain=ML, denotations=predictor_axes, rows=feature_rows)


define(*_MODELS, domain=ML, traits=Trait.HEAVY)
define("LinearClassifier", domain=ML, strings=label_strings)
