"""Each operator's modes, aggregates and transforms, on the kernels and on the slow back ends."""

import numpy as np
import pytest
from model.trees import forests
from model.trees.forests import AGGREGATES, TRANSFORMS, Leaf, Split
from onnx import TensorProto

import shoal
from shoal.analysis.check import faults
from shoal.model.reading.source import ModelSource
from shoal.runtime.engine import Engine


def check(model, x, expected, labels=None):
    engine = Engine(model)
    assert len(engine.plan.regions) == 1
    fallback = engine.fallback.session.run(engine.info.boundary.names, {"x": x})
    for *label, scores in (
        engine.run({"x": x}),
        engine.info.edges.from_core(engine.info.boundary.names, fallback, dicts=True),
    ):
        np.testing.assert_allclose(scores, expected, rtol=2e-5, atol=2e-6)
        assert [each.tolist() for each in label] == ([] if labels is None else [list(labels)])


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.long
def test_regressors(aggregate, transform):
    random = np.random.default_rng([AGGREGATES.index(aggregate), TRANSFORMS.index(transform)])
    x, targets = forests.rows(random, 300), int(random.choice([1, 3]))
    # Half of them have nothing that ONNX Runtime gets wrong, which tests that claim too.
    modes = range(random.choice([5, 6]))
    trees = [forests.grow(random, n, modes, targets, (0, 3), np.float64) for n in (0, 9, 20, 5)]
    base = np.float32(random.random(targets) / 4) * (transform != "SOFTMAX_ZERO")
    model = forests.older_model(
        trees,
        "TreeEnsembleRegressor",
        n_targets=targets,
        aggregate_function=aggregate,
        post_transform=transform,
        base_values=base.tolist(),
    )
    check(
        model, x, forests.transformed(forests.scores(trees, x, targets, aggregate, base), transform)
    )

    trees = [
        forests.grow(random, n, range(random.choice([5, 7])), targets, (1, 2)) for n in (1, 9, 20)
    ]
    model = forests.newer_model(
        trees,
        n_targets=targets,
        aggregate_function=AGGREGATES.index(aggregate),
        post_transform=TRANSFORMS.index(transform),
    )
    check(model, x, forests.transformed(forests.scores(trees, x, targets, aggregate), transform))


@pytest.mark.parametrize("element", [TensorProto.FLOAT, TensorProto.DOUBLE])
@pytest.mark.parametrize("labels", [[7], [7, 3], ["no", "yes"], [5, 1, 2], ["a", "b", "c", "d"]])
def test_classifiers_with_a_score_for_each_class(labels, element):
    random = np.random.default_rng(len(labels))
    x = forests.rows(random, 300, np.float32 if element == TensorProto.FLOAT else np.float64)
    trees = [forests.grow(random, 12, range(5), len(labels), (0, 3)) for _ in range(3)]
    kind = "classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"
    model = forests.older_model(
        trees, "TreeEnsembleClassifier", element, post_transform="SOFTMAX", **{kind: labels}
    )
    scores = forests.scores(trees, x, len(labels))
    check(model, x, forests.transformed(scores, "SOFTMAX"), np.take(labels, scores.argmax(1)))


@pytest.mark.parametrize(
    ("weights", "voted", "transform", "scores", "labels"),
    [
        ((0.25, 0.75), 0, "NONE", [[0.75, 0.25], [0.25, 0.75]], [4, 9]),
        ((0.25, 0.5), 0, "SOFTMAX", [[0.75, 0.25], [0.5, 0.5]], [4, 4]),
        ((-0.25, 0.25), 0, "NONE", [[0.25, -0.25], [-0.25, 0.25]], [4, 9]),
        ((-1.0, 0.25), 0, "LOGISTIC", [[1, -1], [-0.25, 0.25]], [4, 9]),
        ((1.0, 0.25), 0, "LOGISTIC", [[-1, 1], [-0.25, 0.25]], [9, 9]),
        ((-1.0, 0.25), 1, "LOGISTIC", [[1, -1], [-0.25, 0.25]], [4, 9]),
        ((2**-20, 0.75), 0, "PROBIT", [[1 - 2**-20, 2**-20], [0.25, 0.75]], [4, 9]),
    ],
)
def test_two_classes_that_share_one_score(weights, voted, transform, scores, labels):
    tree = Split(0, 0, 0.0, False, tuple(Leaf([(voted, weight)]) for weight in weights))
    model = forests.older_model(
        [tree], "TreeEnsembleClassifier", classlabels_int64s=[4, 9], post_transform=transform
    )
    x = np.float32([[0] * 5, [1] * 5])
    check(
        model,
        x,
        forests.transformed(np.array(scores), transform.replace("SOFTMAX", "NONE")),
        labels,
    )


def test_a_class_without_a_vote_can_win():
    tree = Split(0, 0, 0.0, False, (Leaf([(0, -1.0), (2, -2.0)]), Leaf([(1, 1.0)])))
    model = forests.older_model([tree], "TreeEnsembleClassifier", classlabels_int64s=[0, 1, 2])
    check(model, np.zeros((1, 5), np.float32), [[-1, 0, -2]], [1])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("nodes_truenodeids", [5, 0, 0]),
        ("nodes_truenodeids", [99, 0, 0]),
        ("nodes_featureids", [5, 0, 0]),
        ("nodes_featureids", [-1, 0, 0]),
        ("nodes_featureids", [0]),
        ("target_ids", [0, 3]),
    ],
)
def test_a_damaged_forest_is_an_error(name, values):
    tree = Split(5, 0, 0.0, False, (Leaf([(0, 1.0)]), Leaf([(0, 2.0)])))
    model = forests.older_model([tree], "TreeEnsembleRegressor", n_targets=1)
    (attribute,) = (a for a in model.graph.node[0].attribute if a.name == name)
    attribute.ints[:] = values
    assert not all(fault.is_warning for fault in faults(ModelSource(model)))
    with pytest.raises(shoal.ShoalError):
        shoal.InferenceSession(model).run(None, {"x": np.zeros((1, 5), np.float32)})
