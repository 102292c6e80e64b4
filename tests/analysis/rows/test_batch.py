"""Row independence, operator by operator. Every claim is also checked on ONNX Runtime."""

import numpy as np
import onnx
import pytest
from encoders import SPELLINGS, Builder, encoder, on_ort
from onnx import TensorProto, helper
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.svm import SVC

from shoal.analysis.rows import prove

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
MICROSOFT = {"domain": "com.microsoft"}
SAMPLE = np.random.default_rng(0).standard_normal((4, 4, 4)).astype(np.float32)


def build(make, batch="n", opset=20):
    """A model of x [batch, 4, 4], in which no axis stands out by its size."""
    b = Builder(opset)
    model = b.model(y=make(b, b.input("x", [batch, 4, 4])))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def outputs(b, op, inputs, count, **attributes):
    first = getattr(b, op)(*inputs, **attributes)
    b.nodes[-1].output.extend(f"{first}.{n}" for n in range(1, count))
    return list(b.nodes[-1].output)


def subgraph(b, inputs, make):
    """`inputs` are (name, element, shape), and `make` returns (name, element) for each output."""
    outer, b.nodes = b.nodes, []
    results = [helper.make_tensor_value_info(*each, None) for each in make()]
    nodes, b.nodes = b.nodes, outer
    given = [helper.make_tensor_value_info(*each) for each in inputs]
    return helper.make_graph(nodes, "inner", given, results)


def choice(b, condition, then, otherwise):
    first, second = (subgraph(b, [], lambda f=f: [(f(), FLOAT)]) for f in (then, otherwise))
    return b.If(condition, then_branch=first, else_branch=second)


def loop(b, x, step, turns=3, start=None):
    inputs = [("turn", INT64, []), ("go", BOOL, []), ("state", FLOAT, None)]
    body = subgraph(b, inputs, lambda: [(b.Identity("go"), BOOL), (step("state"), FLOAT)])
    return b.Loop(turns, True, start or x, body=body)


def scan(b, x, axis):
    def step():
        total = b.Add("sum", "piece")
        return [(total, FLOAT), (b.Neg(total), FLOAT)]

    body = subgraph(b, [("sum", FLOAT, None), ("piece", FLOAT, None)], step)
    axes = {"scan_input_axes": [axis], "scan_output_axes": [axis]}
    start = b.Gather(x, 0, axis=axis)
    return outputs(b, "Scan", [start, x], 2, body=body, num_scan_inputs=1, **axes)[1]


def recurrent(b, x, time_first=True, **attributes):
    steps = b.Transpose(x, perm=[1, 0, 2]) if time_first else x
    ways = 1 + ("direction" in attributes)
    weights = b.normal(ways, 16, 4), b.normal(ways, 16, 4)
    last = outputs(b, "LSTM", [steps, *weights], 2, hidden_size=4, **attributes)[1]
    return b.Transpose(last, perm=[1, 0, 2])


def rows(b, x):
    return b.Gather(b.Shape(x), 0)


def quantized(b, x):
    zero = np.uint8(128)
    small, weights = b.QuantizeLinear(x, 0.05, zero), np.arange(16, dtype=np.uint8).reshape(4, 4)
    product = b.QLinearMatMul(small, 0.05, zero, weights, 0.1, np.uint8(8), 0.1, zero)
    return b.DequantizeLinear(product, 0.1, zero)


INDEPENDENT = {
    "layers": lambda b, x: b.Gemm(b.Relu(b.Flatten(x)), b.normal(3, 16), b.normal(3), transB=1),
    "convolution": lambda b, x: b.GlobalAveragePool(
        b.MaxPool(b.Conv(x, b.normal(5, 4, 2)), kernel_shape=[2])
    ),
    "batch norm": lambda b, x: b.BatchNormalization(x, *[b.normal(4)] * 3, np.ones(4)),
    "resize": lambda b, x: b.Resize(x, "", [1.0, 1.0, 2.0]),
    "merged": lambda b, x: b.Reshape(b.Softmax(b.Reshape(x, [-1, 4])), [-1, 16]),
    "merged behind": lambda b, x: b.Transpose(
        b.Reshape(b.Tanh(b.Reshape(b.Transpose(x), [-1])), [16, -1])
    ),
    "gathered in order": lambda b, x: b.Gather(x, b.Range(0, rows(b, x), 1)),
    "class token": lambda b, x: b.Concat(
        b.Expand(b.normal(1, 1, 4), b.Concat(b.Shape(x, end=1), [1, 1], axis=0)), x, axis=1
    ),
    "tiled for each row": lambda b, x: b.Reshape(
        b.Add(
            b.Reshape(x, [-1, 4]), b.Tile(b.normal(4, 4), b.Concat(b.Shape(x, end=1), [1], axis=0))
        ),
        [-1, 16],
    ),
    "einsum": lambda b, x: b.Einsum(x, x, equation="...ik,...jk->...ij"),
    "top": lambda b, x: outputs(b, "TopK", [x, [2]], 2)[0],
    "recurrent": recurrent,
    "both ways": lambda b, x: recurrent(b, x, direction="bidirectional"),
    "quantized": quantized,
    "fused": lambda b, x: b.SkipLayerNormalization(
        b.FastGelu(b.FusedMatMul(x, x, transB=1, **MICROSOFT), **MICROSOFT),
        *(x, b.normal(4)),
        **MICROSOFT,
    ),
    "if": lambda b, x: choice(b, b.Less(b.Cos(1.0), 0.0), lambda: b.Neg(x), lambda: b.Abs(x)),
    "decided if": lambda b, x: choice(
        b, b.Equal(b.Gather(b.Shape(x), 1), 4), lambda: b.Neg(x), lambda: b.ReduceSum(x)
    ),
    "loop": lambda b, x: loop(b, x, lambda state: b.Tanh(b.MatMul(state, x))),
    "scan": lambda b, x: scan(b, x, axis=1),
}

MIXING = {
    "ReduceMean": lambda b, x: b.Sub(x, b.ReduceMean(x, [0])),
    "Softmax": lambda b, x: b.Softmax(x, axis=0),
    "CumSum": lambda b, x: b.CumSum(x, 0),
    "Slice": lambda b, x: b.Slice(x, [-1], [-(2**62)], [0], [-1]),
    "Gather": lambda b, x: b.Gather(x, b.Neg(b.Range(0, rows(b, x), 1))),
    "Einsum": lambda b, x: b.Einsum(x, x, equation="aij,bij->a"),
    "MatMul": lambda b, x: b.MatMul(b.Flatten(x), b.Transpose(b.Flatten(x))),
    "LSTM": lambda b, x: recurrent(b, x, time_first=False),
    "DynamicQuantizeLinear": lambda b, x: outputs(b, "DynamicQuantizeLinear", [x], 3)[0],
    "MaxPool": lambda b, x: outputs(b, "MaxPool", [x], 2, kernel_shape=[2])[1],
    "RandomUniform": lambda b, x: b.Add(x, b.RandomUniform(shape=[4])),
    "Dropout": lambda b, x: b.Dropout(x, 0.5, True),
    "NonZero": lambda b, x: b.NonZero(x),
    "Mystery": lambda b, x: b.Mystery(x, domain="elsewhere"),
    "ReduceSum": lambda b, x: choice(
        b, b.Less(b.ReduceSum(x, keepdims=0), 0.0), lambda: b.Neg(x), lambda: b.Abs(x)
    ),
    "Loop": lambda b, x: loop(b, x, lambda state: b.Transpose(state, perm=[1, 0, 2])),
    "LogSoftmax": lambda b, x: loop(b, x, lambda state: b.LogSoftmax(state, axis=0)),
}


def assert_alone_is_the_same(model, x, name="x"):
    together = on_ort(model, {name: x})
    for row in range(len(x)):
        for alone, among in zip(on_ort(model, {name: x[row : row + 1]}), together, strict=True):
            expected = among[row] if isinstance(among[row], dict) else among[row].tolist()
            np.testing.assert_equal(len(alone), 1)
            if isinstance(expected, dict):
                assert alone[0] == pytest.approx(expected, abs=1e-5)
            else:
                np.testing.assert_allclose(alone[0], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", INDEPENDENT)
def test_rows_that_stay_apart(case):
    model = build(INDEPENDENT[case])
    assert prove(model)["y"].mixes_rows is None
    assert prove(build(INDEPENDENT[case], batch=4))["y"].mixes_rows is None
    assert_alone_is_the_same(model, SAMPLE[:3])


@pytest.mark.parametrize("batch", ["n", 4])
@pytest.mark.parametrize("operator", MIXING)
def test_the_node_that_mixes_rows_is_named(operator, batch):
    reason = prove(build(MIXING[operator], batch))["y"].mixes_rows
    assert any(f"the {op} node" in reason for op in {operator, operator.replace("Gather", "Range")})


@pytest.mark.parametrize(
    ("make", "batch", "reason"),
    [
        (lambda b, x: b.Div(x, b.Cast(rows(b, x), to=FLOAT)), "n", "size of the batch"),
        (lambda b, x: loop(b, x, b.Tanh, turns=rows(b, x)), "n", "size of the batch"),
        (lambda b, x: b.Add(x, b.normal(4, 1, 1)), 4, "another part of 'w0'"),
        (lambda b, x: b.Concat(x, np.zeros((1, 1, 4)), axis=1), "n", "Concat"),
        (lambda b, x: b.Transpose(x), 4, "first axis"),
        (lambda b, x: b.Reshape(x, [-1, 4]), "n", "first axis"),
        (lambda b, x: b.Reshape(b.Transpose(x), [4, -1]), 4, "first axis"),
        (lambda b, x: b.Squeeze(x), "n", "Squeeze"),
        (lambda b, x: scan(b, x, axis=0), "n", "rearranges the rows"),
        # Alike for all rows in the first turn, but not in the second.
        (
            lambda b, x: b.Add(
                x, loop(b, x, lambda s: b.CumSum(s, 0), start=b.constant(np.ones((4, 4, 4))))
            ),
            4,
            "another part",
        ),
    ],
)
def test_the_batch_may_not_show_in_other_ways(make, batch, reason):
    assert reason in prove(build(make, batch))["y"].mixes_rows


def test_a_constant_of_a_fixed_batch_may_repeat_for_each_row():
    model = build(lambda b, x: b.Add(x, b.Exp(np.tile(b.normal(1, 4, 1), (4, 1, 1)))), batch=4)
    assert prove(model)["y"].mixes_rows is None


def test_a_batch_of_one_has_nothing_to_mix_with():
    assert prove(build(MIXING["Softmax"], batch=1))["y"].mixes_rows is None


def test_each_output_has_its_own_proof():
    b = Builder()
    x = b.input("x", [None, 4])
    proofs = prove(b.model(own=b.Add(x, b.input("z", ["other name", 4])), all=b.Softmax(x, axis=0)))
    assert [proof.mixes_rows is None for proof in proofs.values()] == [True, False]


def test_the_default_axis_of_softmax_follows_the_operator_set():
    def make(b, x):
        return b.Transpose(b.Softmax(b.Transpose(x, perm=[1, 0, 2])), perm=[1, 0, 2])

    assert prove(build(make, opset=13))["y"].mixes_rows is None
    assert "Softmax" in prove(build(make, opset=12))["y"].mixes_rows


def test_declared_shapes_are_not_believed():
    model = build(lambda b, x: b.Mystery(x, domain="elsewhere"))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", FLOAT, ["n", 4, 4]))
    assert "Mystery" in prove(model)["y"].mixes_rows


@pytest.mark.parametrize(("axis", "is_proven"), [(1, True), (0, False)])
def test_local_functions_are_followed(axis, is_proven):
    inner = helper.make_node("Softmax", ["a"], ["b"])
    inner.attribute.append(helper.make_attribute_ref("axis", onnx.AttributeProto.INT))
    inner.attribute[0].ref_attr_name = "along"
    model = build(lambda b, x: b.Share(x, along=axis, domain="local"))
    model.functions.append(
        helper.make_function("local", "Share", "a", "b", [inner], model.opset_import, ["along"])
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    assert (prove(model)["y"].mixes_rows is None) == is_proven


def test_nodes_may_come_in_any_order_and_the_model_is_left_alone():
    model = build(INDEPENDENT["loop"])
    model.graph.node.reverse()
    before = model.SerializeToString()
    assert prove(model)["y"].mixes_rows is None
    assert model.SerializeToString() == before


def test_a_node_that_is_not_valid_proves_nothing():
    for make in (lambda b, x: b.Shape(x, start="one"), lambda b, x: b.Transpose(x, perm="all")):
        assert " node " in prove(build(make))["y"].mixes_rows


def test_a_cycle_proves_nothing():
    model = build(lambda b, x: b.Add(x, "y"))
    assert "cycle" in prove(model)["y"].mixes_rows


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_encoders_mix_rows_only_when_quantized_dynamically(spelling):
    def requantize(b, x):
        return b.DequantizeLinear(*outputs(b, "DynamicQuantizeLinear", [x], 3))

    assert prove(encoder(spelling))["states"].mixes_rows is None
    assert "one scale" in prove(encoder(spelling, between=requantize))["states"].mixes_rows


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "last",
    [
        RandomForestClassifier(3, random_state=0),
        GradientBoostingRegressor(n_estimators=3),
        LogisticRegression(),
        MLPClassifier([3], max_iter=2, random_state=0),
        SVC(),
        KNeighborsRegressor(2),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_scikit_learn_pipelines(last):
    x = SAMPLE.reshape(16, 4)
    pipeline = make_pipeline(SimpleImputer(), StandardScaler(), Normalizer(), last)
    model = to_onnx(pipeline.fit(x, np.arange(16) % 3), x[:1])
    assert {proof.mixes_rows for proof in prove(model).values()} == {None}
    assert_alone_is_the_same(model, x[:3], "X")


def test_a_text_pipeline_ignores_the_tokenizer_s_filler():
    texts = np.array(["one fish", "two fish red fish", "blue"], object)
    pipeline = make_pipeline(TfidfVectorizer(lowercase=False), LogisticRegression())
    types = [("X", StringTensorType([None]))]
    model = to_onnx(pipeline.fit(texts, [0, 1, 0]), initial_types=types)
    assert {proof.mixes_rows for proof in prove(model).values()} == {None}
    assert_alone_is_the_same(model, texts, "X")


@pytest.mark.parametrize(
    ("make", "is_proven"),
    [
        (lambda b, x: b.RegexFullMatch(b.StringConcat(x, x), pattern="a+"), True),
        (lambda b, x: b.StringNormalizer(x, case_change_action="LOWER"), True),
        (lambda b, x: b.StringNormalizer(x, stopwords=["a"]), False),
        (lambda b, x: outputs(b, "StringSplit", [x], 2)[0], False),
        (lambda b, x: outputs(b, "StringSplit", [x], 2)[1], True),
    ],
)
def test_strings(make, is_proven):
    b = Builder()
    model = b.model(y=make(b, b.input("x", ["n"], TensorProto.STRING)))
    assert (prove(model)["y"].mixes_rows is None) == is_proven
