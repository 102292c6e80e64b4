import numpy as np
import pytest
from encoders import SPELLINGS, Builder, encoder, on_ort
from inspection.models import layer
from onnx import TensorProto, helper
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVR

from shoal.analysis.inference import analyse
from shoal.inspection.counting import count_arithmetic
from shoal.inspection.wording import formula

ORT = "com.microsoft"
ONE, ZERO = np.float32(1), np.uint8(0)


def arithmetic(model):
    return count_arithmetic(model, analyse(model).values)


def formulas(model):
    found = arithmetic(model)
    assert found.uncounted == []
    return {kind: formula(terms) for kind, terms in found.counts.items()}


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def quantised(weights):
    return [ONE, ZERO, weights.astype(np.uint8), ONE, ZERO, ONE, ZERO]


@pytest.mark.parametrize(
    ("operator", "x", "others", "attributes"),
    [
        ("MatMul", ones(2, 3, 5), [ones(5, 7)], {}),
        ("MatMul", ones(2, 1, 3, 5), [ones(4, 5, 7)], {}),
        ("MatMul", ones(2, 5), [ones(5)], {}),
        ("Gemm", ones(2, 5), [ones(7, 5)], {"transB": 1}),
        ("Gemm", ones(2, 6), [ones(2, 7)], {"transA": 1}),
        ("Einsum", ones(2, 3, 5), [ones(5, 7)], {"equation": "...k, kn -> ...n"}),
        ("Einsum", ones(2, 3, 5), [ones(3, 5, 7)], {"equation": "bij,ijk"}),
        ("MatMulInteger", ones(2, 5, dtype=np.uint8), [ones(5, 7, dtype=np.uint8)], {}),
        ("QLinearMatMul", ones(2, 5, dtype=np.uint8), quantised(ones(5, 7)), {}),
        ("Conv", ones(2, 4, 9, 9), [ones(6, 2, 3, 3)], {"group": 2, "strides": [2, 2]}),
        ("ConvTranspose", ones(2, 4, 5), [ones(4, 3, 3)], {"group": 2, "strides": [2]}),
        ("ConvInteger", ones(2, 2, 5, dtype=np.uint8), [ones(3, 2, 3, dtype=np.uint8)], {}),
        ("QLinearConv", ones(2, 2, 5, dtype=np.uint8), quantised(ones(3, 2, 3)), {}),
        ("FusedMatMul", ones(2, 5, 3), [ones(5, 7)], {"domain": ORT, "transA": 1}),
    ],
)
def test_each_multiply_add_of_ones_adds_one_to_the_result(operator, x, others, attributes):
    b = Builder()
    name = b.input("x", x.shape, helper.np_dtype_to_tensor_dtype(x.dtype))
    model = b.model(y=getattr(b, operator)(name, *others, **attributes))
    model.opset_import.add(domain=ORT, version=1)
    total = int(on_ort(model, {"x": x})[0].sum())
    assert list(formulas(model).values()) == [f"{total // len(x):,}"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_encoder(spelling):
    # Each of two layers has four square projections and two of twice the size.
    dense, scores = f"{2 * 8 * 24 * 24:,}·length", f"{2 * 2 * 24}·length²"
    whole = {"matrix products": f"{dense} + {scores}"}
    apart = {"matrix products": dense, "attention": scores}
    assert formulas(encoder(spelling)) == (apart if spelling == "attention" else whole)


def test_attention_over_a_past_with_shared_heads():
    b = Builder(23)
    q, k = b.input("q", ["n", 4, "new", 8]), b.input("k", ["n", 2, "new", 8])
    past = b.input("past", ["n", 2, "old", 8])
    model = b.model(y=b.Attention(q, k, k, "", past, past))
    model.graph.node[0].output.extend(["keys", "values"])
    assert formulas(model) == {"attention": "64·new² + 64·new·old"}


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda b, x: b.MultiHeadAttention(x, x, x, num_heads=2, domain=ORT), "16·t²"),
        (
            lambda b, x: b.Attention(x, ones(8, 24), ones(24), num_heads=2, domain=ORT),
            "192·t + 16·t²",
        ),
    ],
)
def test_onnx_runtimes_attention(build, expected):
    b = Builder()
    model = b.model(y=build(b, b.input("x", ["n", "t", 8])))
    model.opset_import.add(domain=ORT, version=1)
    assert formulas(model) == {"attention": expected}


@pytest.mark.parametrize(("operator", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_whose_batch_is_the_second_axis(operator, gates):
    b = Builder()
    x, w, r = b.input("x", ["steps", "n", 3]), ones(2, gates * 5, 3), ones(2, gates * 5, 5)
    model = b.model(y=getattr(b, operator)(x, w, r, hidden_size=5, direction="bidirectional"))
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_BATCH"
    assert formulas(model) == {"recurrent layers": f"{2 * gates * 5 * (3 + 5)}·steps"}


def test_classical_models():
    x = np.random.default_rng(0).random((60, 5), np.float32)
    labels = (x.sum(axis=1) * 2).astype(int) % 3
    forest = RandomForestClassifier(4, random_state=0).fit(x, labels)
    depths = sum(tree.get_depth() for tree in forest.estimators_)
    assert formulas(to_onnx(forest, x)) == {"trees": str(depths)}
    assert formulas(to_onnx(LogisticRegression().fit(x, labels), x)) == {"matrix products": "15"}
    machine = SVR().fit(x, labels)
    assert formulas(to_onnx(machine, x)) == {"matrix products": str(len(machine.support_) * 6)}


@pytest.mark.parametrize("last_is_leaf", [1, 0], ids=["sound", "circular"])
def test_indexed_trees(last_is_leaf):
    b = Builder()
    y = b.TreeEnsemble(
        b.input("x", ["n", 2]),
        domain="ai.onnx.ml",
        tree_roots=[0, 1],
        nodes_truenodeids=[0, 2, 1],
        nodes_trueleafs=[1, 0, last_is_leaf],
        nodes_falsenodeids=[0, 0, 0],
        nodes_falseleafs=[1, 1, 1],
    )
    assert formulas(b.model(y=y)) == {"trees": "3"}


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (["batch size", "past + 1", 16], "128·(past + 1)"),
        ([None, None, 16], "128·x[1]"),
        ([-1, "2", 16], "128·2"),
        ([4, 3, 16], "384"),
    ],
)
def test_any_batch_and_any_names(shape, expected):
    assert formulas(layer(shape)) == {"matrix products": expected}


def test_work_on_weights_alone_is_left_out():
    b = Builder()
    merged = b.MatMul(ones(16, 100), ones(100, 8))
    assert formulas(b.model(y=b.MatMul(b.input("x", ["n", 16]), merged))) == {
        "matrix products": "128"
    }


def test_what_is_not_counted_is_named():
    b = Builder()
    x = b.input("x", ["n", 4])
    result = helper.make_tensor_value_info("z", TensorProto.FLOAT, None)
    branch = helper.make_graph([helper.make_node("MatMul", [x, x], ["z"])], "b", [], [result])
    model = b.model(
        blind=b.MatMul(b.Frob(x, domain="acme"), ones(4, 4)),
        chosen=b.If(np.bool_(True), then_branch=branch, else_branch=branch),
        triple=b.Einsum(x, ones(4, 4), ones(4, 4), equation="ab,bc,cd->ad"),
    )
    found = arithmetic(model)
    assert found.counts == {}
    assert {left.operator: left.reason for left in found.uncounted} == {
        "Frob": "shoal has no count for it",
        "MatMul": "its sizes are not known",
        "If": "how often its subgraphs run depends on the data",
        "Einsum": "shoal has no count for this form of it",
    }
