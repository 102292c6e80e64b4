import itertools
import math
import warnings

import numpy as np
import onnx
import pytest
from encoders import SPELLINGS, Builder, encoder, on_ort
from hypothesis import given, settings
from hypothesis import strategies as st
from model.building import findings, only_fault, parse
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, pipeline, preprocessing, svm

from shoal.analysis.inference import analyse
from shoal.base import sizes
from shoal.model.inference.dimensions import published

FUNCTIONS = {"floor": math.floor, "Max": max, "Min": min}


def value_of(size, symbols):
    return eval(size, FUNCTIONS | symbols) if isinstance(size, str) else size


def fits(value, array, symbols):
    """Whether all that is claimed of the value is true."""
    shape = array.shape if value.shape is None else value.written_shape
    claims = [
        *zip(shape, array.shape, strict=False),
        *zip(map(published, value.contents or ()), array.flat, strict=False),
    ]
    is_true = all(claim is None or value_of(claim, symbols) == real for claim, real in claims)
    return is_true and len(shape) == array.ndim


def assert_resolved_as_run(model, feed, **symbols):
    analysis = analyse(model)
    assert [fault for fault in analysis.faults if not fault.is_warning] == []
    names = [name for node in model.graph.node for name in node.output]
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for name, array in zip(names, on_ort(exposed, feed), strict=True):
        value = analysis.values[name]
        if isinstance(array, np.ndarray):
            assert None not in value.shape, name
            assert fits(value, array, symbols), (name, value, array.shape)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_encoder_is_resolved_and_left_unchanged(spelling):
    model = encoder(spelling)
    before, ones = model.SerializeToString(), np.ones((3, 7), np.int64)
    assert_resolved_as_run(model, {"ids": ones, "mask": ones}, batch=3, length=7)
    assert analyse(model).values["states"].written_shape == ("batch", "length", 24)
    assert model.SerializeToString() == before


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    "last",
    [
        linear_model.LogisticRegression(),
        linear_model.LinearRegression(),
        svm.SVC(),
        svm.SVR(),
        ensemble.RandomForestClassifier(2, random_state=0),
        ensemble.GradientBoostingRegressor(n_estimators=2),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_scikit_learn_pipeline_is_resolved(last, classes):
    x = np.random.default_rng(0).random((20, 3), np.float32)
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), preprocessing.Normalizer(), last)
    model = to_onnx(steps.fit(x, np.arange(20) % classes), x)
    first, second = model.graph.input[0].type.tensor_type.shape.dim
    first.dim_param = "n"
    assert_resolved_as_run(model, {"X": x}, n=20)
    second.dim_value = 2
    assert "the sizes 2 and 3 conflict" in findings(model)[0].cause


@pytest.mark.long
def test_no_node_test_of_onnx_gets_a_fault_or_a_wrong_shape():
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in load_model_tests(kind="node") if len(case.model.graph.node) < 9]
    for case in cases:
        model, symbols = onnx.ModelProto.FromString(case.model.SerializeToString()), {}
        inputs, outputs = case.data_sets[0]
        for i, (value, x) in enumerate(zip(model.graph.input, inputs, strict=False)):
            if i and isinstance(x, np.ndarray) and x.ndim <= 1 and x.dtype.kind in "if":
                model.graph.initializer.append(numpy_helper.from_array(x, value.name))
                continue
            for j, dim in enumerate(value.type.tensor_type.shape.dim):
                if dim.dim_value:
                    symbols[f"d{i}_{j}"], dim.dim_param = dim.dim_value, f"d{i}_{j}"
        analysis = analyse(model)
        assert all(fault.is_warning for fault in analysis.faults), case.name
        for value, x in zip(model.graph.output, outputs, strict=True):
            if isinstance(x, np.ndarray) and value.type.HasField("tensor_type"):
                assert fits(analysis.values[value.name], x, symbols), case.name


def test_symbolic_slices_and_pools_are_exact_at_every_size():
    b, ends = Builder(), (-(2**63), -4, -1, 0, 1, 3, 2**63 - 1)
    x = b.input("x", [1, 1, "n"])
    for start, end, step in itertools.product(ends, ends, (1, 2)):
        b.Slice(b.Slice(x, [start], [end], [2], [step]), [1], [-1], [2])
    padded = b.Pad(x, [0, 0, 1, 0, 0, 1])
    for kernel, stride, ceil in itertools.product((2, 3), (1, 2, 3), (0, 1)):
        for more in ({}, {"pads": [1, 1]}, {"auto_pad": "SAME_UPPER"})[: 3 - ceil]:
            b.AveragePool(padded, kernel_shape=[kernel], strides=[stride], ceil_mode=ceil, **more)
    for n in range(1, 9):
        assert_resolved_as_run(b.model(y=x), {"x": np.ones((1, 1, n), np.float32)}, n=n)


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_a_backward_slice_that_onnx_runtime_reads_its_own_way_is_no_fault(end):
    b, x = Builder(), np.ones((3, 4), np.float32)
    model = b.model(y=b.Reshape(b.Slice(b.input("x", x.shape), [-1], [end], [1], [-1]), [12]))
    assert on_ort(model, {"x": x})[0].shape == (12,)
    assert not analyse(model).faults


STEPS = {
    "add": (lambda x, y, k: x + y * k, lambda x, y, k: x + y * k),
    "subtract": (lambda x, y, k: x - y - k, lambda x, y, k: x - y - k),
    "multiply": (lambda x, y, k: x * y, lambda x, y, k: x * y),
    "floor": (lambda x, y, k: sizes.floor(sizes.fraction(x, k)), lambda x, y, k: x // k),
    "ceiling": (lambda x, y, k: sizes.ceiling(sizes.fraction(x, k)), lambda x, y, k: -(-x // k)),
    "least": (lambda x, y, k: sizes.least(x, y + k), lambda x, y, k: min(x, y + k)),
    "greatest": (lambda x, y, k: sizes.greatest(x, k), lambda x, y, k: max(x, k)),
}


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(1, 5)), max_size=6
    ),
    st.integers(1, 9),
    st.integers(1, 9),
)
@pytest.mark.long
def test_arithmetic_on_sizes_agrees_with_arithmetic_on_numbers(steps, a, b):
    symbolic, numeric = [sizes.symbol(name, low=1) for name in "ab"], [a, b]
    for name, other, k in steps:
        for step, values in zip(STEPS[name], (symbolic, numeric), strict=True):
            values.append(step(values[-1], values[other % len(values)], k))
    assert value_of(published(symbolic[-1]), {"a": a, "b": b}) in (numeric[-1], None)


def test_shape_arithmetic_is_followed():
    model = parse("""(float[n, t, 6] x) => (y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] rest = {-1}> {
        s = Shape(x)  n = Gather(s, zero)  t = Slice(s, one, two)  rows = Mul(n, t)
        target = Concat<axis = 0>(rows, two, rest)  flat = Reshape(x, target)
        half = Div(t, two)  wanted = Concat<axis = 0>(half, rest, rest, rest)
        kept = Equal(wanted, rest)  stretch = Where(kept, one, wanted)
        y = Expand(flat, stretch) }""")
    values = analyse(model).values
    assert tuple(map(published, values["target"].contents)) == ("n*t", 2, -1)
    assert values["y"].written_shape == ("floor(t/2)", "n*t", 2, 3)


def test_two_names_broadcast_to_the_greater_and_data_gives_an_unknown():
    model = parse("(float[a] x, float[b] z) => (y, i) { y = Add(x, z) i = NonZero(y) }")
    values = analyse(model).values
    assert (values["y"].written_shape, values["i"].written_shape) == (("Max(a, b)",), (1, None))


@pytest.mark.parametrize(
    "name", ["batch size", "?", "p2o.Dim.0", "n + 1", "exit()", "size0", "_d0"]
)
def test_a_name_is_only_a_label(name):
    b = Builder()
    x = b.input("x", [name, -1, 4])
    model = b.model(y=b.Flatten(x), z=b.Concat(x, x, axis=0), w=b.Flatten(x, axis=2))
    values = analyse(model).values
    assert (values["y"].written_shape, values["w"].written_shape) == ((name, None), (None, 4))
    assert values["z"].written_shape[0] in (f"2*{name}", f"2*({name})")


CONFLICTS = {
    "Add": (lambda b, x: b.Add(x, b.normal(5)), "4 and 5"),
    "MatMul": (lambda b, x: b.Add(b.MatMul(x, b.normal(8, 4)), b.normal(8)), "4 and 8"),
    "Gemm": (lambda b, x: b.Gemm(b.Flatten(x), b.normal(2, 13), transB=1), "12 and 13"),
    "Concat": (lambda b, x: b.Concat(x, b.normal(1, 2, 4), axis=0), "3 and 2"),
    "Conv": (lambda b, x: b.Conv(x, b.normal(2, 1, 1)), "3 and 1"),
    "Reshape": (lambda b, x: b.Reshape(x, [0, 5, -1]), "12*n and 5*n"),
    "Squeeze": (lambda b, x: b.Squeeze(x, [1]), "3 and 1"),
    "Expand": (lambda b, x: b.Expand(x, [2, 4]), "3 and 2"),
    "LayerNormalization": (lambda b, x: b.LayerNormalization(x, b.normal(6)), "6 and 4"),
    "Einsum": (lambda b, x: b.Einsum(x, b.normal(5), equation="...j,j->..."), "4 and 5"),
}


@pytest.mark.parametrize("operator", CONFLICTS)
def test_a_conflict_names_the_node_and_both_sizes_and_does_not_cascade(operator):
    b, (make, both) = Builder(), CONFLICTS[operator]
    y = make(b, b.input("x", ["n", 3, 4]))
    next(node for node in b.nodes if node.op_type == operator).name = "culprit"
    fault = only_fault(b.model(y=b.Add(b.Relu(y), y)))
    assert (fault.node, fault.operator) == ("culprit", operator)
    assert f"the sizes {both} conflict" in fault.cause


def test_conflicts_one_after_another_are_all_found():
    b = Builder()
    y = b.MatMul(b.MatMul(b.input("x", ["n", 4]), b.normal(5, 6)), b.normal(7, 2))
    assert [f.operator for f in findings(b.model(y=b.Add(y, b.normal(3))))] == [
        "MatMul",
        "MatMul",
        "Add",
    ]


def test_a_name_stands_for_one_size():
    b = Builder()
    x = b.input("x", [2, "k"])
    model = b.model(y=b.MatMul(x, b.normal(3, 1)), z=b.MatMul(x, b.normal(4, 1)))
    assert "'k' must be 4 here, but 3 at node" in only_fault(model).cause


def test_a_batch_size_that_is_baked_in_is_a_warning():
    b = Builder()
    fault = only_fault(b.model(y=b.Reshape(b.input("x", ["n", 2, 2]), [1, 4])), is_warning=True)
    assert "only where 'n' is 1" in fault.cause


@pytest.mark.parametrize(("size", "shape"), [(1, ("n",)), (3, ("n", 3)), ("k", None)])
def test_a_branch_that_cannot_be_taken_does_not_count(size, shape):
    model = parse(f"""(float[n, {size}] x) => (y) <int64[1] one = {{1}}> {{
        s = Shape<start = 1>(x)  c = Equal(s, one)
        y = If(c) <then_branch = t () => (a) {{ a = Squeeze(x, one) }},
                   else_branch = e () => (b) {{ b = Identity(x) }}> }}""")
    assert (analyse(model).values["y"].written_shape, findings(model)) == (shape, [])


def test_a_loop_keeps_only_the_sizes_that_its_body_keeps():
    model = parse("""(float[n, 2] x, int64 m) => (y) {
        y, kept, rows = Loop(m, "", x, x) <body = b (int64 i, bool c, u, v) => (d, p, q, row) {
            d = Identity(c)  p = Concat<axis = 0>(u, x)  q = Neg(v)  row = Gather(x, i) }>
        last, sums = Scan(x, x) <num_scan_inputs = 1, body = s (a, r) => (e, f) {
            e = Add(a, r)  f = ReduceSum<keepdims = 0>(e) }> }""")
    values = analyse(model).values
    shapes = [values[name].written_shape for name in ("y", "kept", "rows", "last", "sums")]
    assert shapes == [(None, 2), ("n", 2), (None, 2), ("n", 2), ("n",)]


def test_sequences_optionals_and_maps_are_followed():
    model = parse("""(float[n, 3] x, map(string, float[]) d, int64 i) => (y) {
        s = SplitToSequence<axis = 1, keepdims = 0>(x)  o = Optional(s)  t = OptionalGetElement(o)
        y = SequenceAt(t, i)
        v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(d)
        z = ai.onnx.ml.ZipMap<classlabels_strings = ["p", "q"]>(v) }""")
    values = analyse(model).values
    assert [(values[name].type, values[name].written_shape) for name in "oyvz"] == [
        ("optional(seq(tensor(float)))", None),
        ("tensor(float)", ("n",)),
        ("tensor(float)", (1, 2)),
        ("seq(map(string,tensor(float)))", None),
    ]


@pytest.mark.parametrize(
    "step",
    [
        lambda b, x: b.Gather(x, x),
        lambda b, x: b.Slice(x, [2], [-3], [0], [2]),
        lambda b, x: b.ConstantOfShape(b.Add(b.Mul(b.Shape(x), b.Shape(x)), [1])),
    ],
    ids=["rank", "nesting", "degree"],
)
def test_what_grows_at_every_node_ends_as_unknown(step):
    b = Builder()
    x = b.input("x", ["n", "m"], TensorProto.INT64)
    for _ in range(100):
        x = step(b, x)
    assert (analyse(b.model(y=x)).values["y"].written_shape or [None])[0] is None
