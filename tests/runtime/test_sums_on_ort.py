"""Sums that ONNX Runtime runs: long ones do not drift, and those of int64 are exact."""

import numpy as np
import onnx
import onnxruntime
import pytest
from encoders import encoder

import shoal
from shoal.analysis.workarounds.summing import inexact_sums

N = 200_000
TENTH = float(np.float32(0.1))
WEIGHTS = "int64[1] first = {0}, int64[1] last = {-1}, int64 i0 = {0}, float[1] one = {1}"


def in_branch(inputs, nodes, opset=18):
    """An If that reads a sequence stays on ONNX Runtime."""
    return onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": {opset}]>
        g ({inputs}, bool go) => (y) <{WEIGHTS}> {{
            list = SequenceConstruct(x)
            y = If<then_branch = a() => (inner) {{ {nodes.replace("y =", "inner =")} }},
                else_branch = b() => (other) {{ other = SequenceAt(list, i0) }}>(go) }}""")


def answers(model, tmp_path, **feed):
    session = shoal.InferenceSession(model.SerializeToString(), threads=1, cache_dir=tmp_path)
    feed |= {"go": np.array(True)} if model.graph.input[-1].name == "go" else {}
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feed.items()}
    return session.run(None, feed)[0], session.run_with_ort_values(None, values)[0].numpy()


# Of `x`, which is n × 4 tenths.
LONG = {
    "y = ReduceSum(x, first)": lambda n: n * TENTH,
    "y = ReduceMean(x)": lambda n: TENTH,
    "y = ReduceL2(x, first)": lambda n: n**0.5 * TENTH,
    "c = CumSum(x, i0) y = Gather(c, last)": lambda n: n * TENTH,
    "y = LpNormalization<axis = 0, p = 1>(x)": lambda n: 1 / n,
    "c = Gather<axis = 1>(x, i0) y = MatMul(c, x)": lambda n: n * TENTH**2,
    "c = Gather<axis = 1>(x, first) y = Gemm<transA = 1>(c, x, one)": lambda n: n * TENTH**2 + 1,
    'c = Gather<axis = 1>(x, i0) y = Einsum<equation = "i,i...">(c, x)': lambda n: n * TENTH**2,
    "t = Transpose(x) u = Unsqueeze(t, first) y = GlobalAveragePool(u)": lambda n: TENTH,
}


@pytest.mark.parametrize("length", [N, "n"])
@pytest.mark.parametrize("nodes", LONG)
def test_long_sums_in_a_branch(tmp_path, nodes, length):
    model = in_branch(f"float[{length}, 4] x", nodes)
    for n in (N, 5) if length == "n" else (N,):
        for y in answers(model, tmp_path, x=np.full((n, 4), 0.1, np.float32)):
            np.testing.assert_allclose(y, LONG[nodes](n), rtol=1e-6)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
def test_a_long_softmax(tmp_path, operator, opset):
    x = np.full((1, 5 * N), -2.3, np.float32)
    x[0, 0] = 0
    expected = np.exp(x.astype(float)) / np.exp(x.astype(float)).sum()
    for y in answers(in_branch("float[1, n] x", f"y = {operator}(x)", opset), tmp_path, x=x):
        np.testing.assert_allclose(y if operator == "Softmax" else np.exp(y), expected, rtol=1e-5)


@pytest.mark.parametrize("beside", ["y = Identity(s)", "y = MatMul(s, w)"])
def test_a_long_sum_before_a_node_without_a_kernel(tmp_path, beside):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        g (float[n, 4] x) => (y) <{WEIGHTS}, float big = {{20000}}> {{
            t = ReduceSum(x, first) d = Div(t, big) s = Asinh(d) {beside} }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(4, 64, dtype="f"), "w"))
    for y in answers(model, tmp_path, x=np.full((N, 4), 0.1, np.float32)):
        np.testing.assert_allclose(y[:, :4], np.arcsinh(1), rtol=1e-6)


def test_only_constant_weights_are_added_in_blocks():
    model = in_branch("float[1, 50000] x", "y = MatMul(x, w)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((50_000, 2), "f"), "w"))
    assert not inexact_sums(model)
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, (50_000, 2)))
    assert inexact_sums(model)


def test_ordinary_models_are_left_as_they_are():
    assert not inexact_sums(encoder())
    assert not inexact_sums(in_branch("float[n, 768] x", "y = ReduceSum(x, last)"))
    assert not inexact_sums(in_branch("int64[n] x", "s = Shape(x) y = ReduceProd(s)"))


def toward_zero(total, count):
    return np.sign(total) * (abs(total) // count)


INTEGERS = {
    "ReduceSum": lambda x, **how: x.sum(**how),
    "ReduceL1": lambda x, **how: abs(x).sum(**how),
    "ReduceMean": lambda x, **how: toward_zero(t := x.sum(**how), x.size // t.size),
    "ReduceSumSquare": lambda x, **how: (x * x).sum(**how),
    "ReduceProd": lambda x, **how: x.prod(**how),
}


@pytest.mark.parametrize(("opset", "axis"), [(11, 0), (13, -1), (18, 0), (18, None)])
@pytest.mark.parametrize("operator", INTEGERS)
def test_reductions_of_int64(tmp_path, operator, opset, axis):
    bound = {"ReduceSumSquare": 2**29, "ReduceProd": 2**31}.get(operator, 2**60)
    x = np.random.default_rng(0).integers(-bound, bound, (2, 2))
    if operator == "ReduceProd" and axis is None:
        x[0] = -1, 1
    if axis is None or opset >= (13 if operator == "ReduceSum" else 18):
        nodes = f"y = {operator}(x{'' if axis is None else ', last' if axis else ', first'})"
    else:
        nodes = f"y = {operator}<axes = [{axis}]>(x)"
    for values in (x, x % 7 - 4):
        expected = INTEGERS[operator](values.astype(object), axis=axis, keepdims=True)
        for y in answers(in_branch("int64[n, 2] x", nodes, opset), tmp_path, x=values):
            assert y.tolist() == expected.tolist()


def test_powers_of_int64(tmp_path):
    x, z = np.array([3, -3, 2**31 + 1, 7, -1, 0, 2]), np.array([39, 39, 2, 0, 1001, 5, -1])
    for y in answers(in_branch("int64[n] x, int64[n] z", "y = Pow(x, z)"), tmp_path, x=x, z=z):
        assert y.tolist() == [3**39, -(3**39), (2**31 + 1) ** 2, 1, -1, 0, 0]
