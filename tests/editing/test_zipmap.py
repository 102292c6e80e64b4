import json

import numpy as np
import onnx
import pytest
from editing.models import normal, operators, parse, shapes
from encoders import on_ort


def classifier(labels, rows="?", after=""):
    kind, attribute = ("string", "strings") if isinstance(labels[0], str) else ("int64", "int64s")
    return parse(
        f"""g(float[{rows},3] x) => (seq(map({kind}, float)) p) {{
            s = Softmax(x)
            p = ai.onnx.ml.ZipMap<classlabels_{attribute}={json.dumps(labels)}>(s)
            {after} }}"""
    )


@pytest.mark.parametrize("labels", [["no", "maybe", "yes"], [7, -1, 3]])
def test_maps_become_columns_in_the_order_of_the_labels(edited, labels):
    old, feed = classifier(labels), {"x": normal(4, 3)}
    new = edited(old, "--replace-zipmap")
    onnx.checker.check_model(new, full_check=True)
    assert "ZipMap" not in operators(new.graph)
    assert shapes(new.graph)["p"] == [None, 3]
    assert {x.key: json.loads(x.value) for x in new.metadata_props} == {"p.labels": labels}
    assert ", ".join(map(repr, labels)) in edited.said
    expected = [[row[label] for label in labels] for row in on_ort(old, feed)[0]]
    np.testing.assert_array_equal(on_ort(new, feed)[0], expected)


def test_with_other_edits(edited):
    new = edited(classifier([0, 1, 2], 1), "--replace-zipmap", "--dim=x:0=n", "--opset=21")
    assert shapes(new.graph) == {"x": ["n", 3], "p": ["n", 3]}


def test_a_batch_is_freed_through_a_zipmap(edited):
    new = edited(classifier([0, 1, 2], 1), "--dim=x:0=n")
    assert len(on_ort(new, {"x": normal(4, 3)})[0]) == 4


def test_maps_that_a_node_reads_are_refused(refused):
    model = classifier([0, 1, 2], after="n = SequenceLength(p)")
    assert "(SequenceLength) reads its maps" in refused(model, "--replace-zipmap")


def test_a_scikit_learn_pipeline_with_strings(edited):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    rows = np.array([["red", "small"], ["blue", "large"], ["red", "large"]] * 2)
    pipeline = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(rows, [*"abcabc"])
    new = edited(to_onnx(pipeline, rows, target_opset=17), "--replace-zipmap")
    scores = on_ort(new, {"X": rows.astype(object)})[1]
    np.testing.assert_allclose(scores, pipeline.predict_proba(rows), rtol=1e-5)
