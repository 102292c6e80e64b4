"""ONNX Runtime's optimiser changes these models in some version. Within shoal it must not."""

import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from encoders import encoder
from plan.support import assert_same, unoptimised

import shoal
from shoal.analysis.check import faults
from shoal.analysis.workarounds.rewrites import ALWAYS_OFF, to_turn_off
from shoal.backends.ort import OrtSession, OrtSettings
from shoal.model.reading.source import ModelSource

CONSTANTS = """
    float one = {1}, float two = {2}, float four = {4}, float half = {0.5}, float tiny = {1e-30},
    float fine = {0.05}, float minus = {-0.05}, float nan = {nan}, double least = {1e-60},
    float[3] g = {1, 2, 3}, float[1] g1 = {2}, float[3, 3] w = {1, 2, 3, 4, 5, 6, 7, 8, 10},
    float[1, 1] ones = {1}, float[1, 1, 1, 1] k = {0.37}, float[3] scales = {0.01, 0.02, 0.04},
    int8[3, 3] bytes = {1, 20, 3, 40, 5, 60, 7, 8, 10}, int8[3, 3] large = {127, 127, 127, 127,
    127, 127, 127, 127, 127}, uint8 mid = {128}, uint8 low = {0}, int8 none = {0},
    int8[3] nones = {0, 0, 0}, int32[3] bias = {100, -200, 50}, int64 i0 = {0}, int64 i1 = {1},
    int64 i3 = {3}, int64 back = {-2}, int64[1] rest = {-1}, int64[1] first = {0},
    int64[8] frame = {0, 0, 1, 1, 0, 0, 1, 1}, bool yes = {1}
"""
X, IMAGE, INTEGERS = "float[3, 3] x", "float[1, 1, 4, 4] x", "int64[3] x, int64[3] z"
RECIPROCAL = "r = Div(i1, x) y = Mul(r, z)"
QUANTISED = "q = QuantizeLinear(x, fine, mid) d = DequantizeLinear(q, fine, mid)"


def norm(keep=1, power="two", centre="Sub(x, m)", add="Add(v, half)", divide="Div(c, s)"):
    mean = f"ReduceMean<axes = [-1], keepdims = {keep}>"
    return f"""m = {mean}(x) c = {centre} p = Pow(c, {power}) v = {mean}(p) e = {add} s = Sqrt(e)
        n = {divide} t = Mul(n, g) y = Add(t, g)"""


def branch(nodes):
    return f"""y = If<then_branch = a() => (inner) {{ {nodes.replace("y =", "inner =")} }},
        else_branch = b() => (other) {{ other = Shrink(x) }}>(go)"""


# The inputs, the nodes that give `y`, and perhaps the operator set and declared values.
CASES = {
    "norm without keepdims": (X, norm(keep=0)),
    "norm of fourth powers": (X, norm(power="four")),
    "norm of mean - x": (X, norm(centre="Sub(m, x)")),
    "norm upside down": (X, norm(divide="Div(s, c)")),
    "norm with epsilon first": (X, norm(add="Add(half, v)")),
    "norm of one column": ("float[3, 1] x", norm()),
    "RMS norm without keepdims": (X, norm(keep=0, centre="Abs(x)")),
    "norm in a branch": (f"{X}, bool go", branch(norm(keep=0))),
    "norm of a sum over two axes": (
        "float[2, 3, 3] x, float[2, 3, 3] z",
        "s = Add(x, z) y = LayerNormalization<axis = 1>(s, g, g)",
    ),
    "norm of a sum with one gain": (
        "float[2, 3, 3] x, float[2, 3, 3] z",
        "s = Add(x, z) y = LayerNormalization(s, g1, g1)",
    ),
    "integer reciprocal": (INTEGERS, RECIPROCAL),
    "reciprocal in a function": (INTEGERS, "y = local.Ratio(x, z)"),
    "reciprocal of a folded 1": (INTEGERS, "o = Abs(i1) r = Div(o, x) y = Mul(r, z)"),
    "reciprocal out of a folded If": (
        INTEGERS,
        """r = If<then_branch = a() => (int64[3] p) { p = Div(i1, x) },
        else_branch = b() => (int64[3] q) { q = Abs(x) }>(yes) y = Mul(r, z)""",
    ),
    "reciprocal that adds an axis": ("float[3] x", "r = Div(ones, x) a = Abs(x) y = Mul(r, a)"),
    "transposed by a vector": (f"{X}, float[3] z", "t = Transpose(x) y = MatMul(t, z)"),
    "transpose that is none": (X, "t = Transpose<perm = [0, 1]>(x) y = Gemm(t, w, g)"),
    "scales against overflow": (
        X,
        "a = Div(x, tiny) b = Abs(a) c = Mul(b, tiny) y = MatMul(c, c)",
    ),
    "batch norm of a transposed product": (
        X,
        "p = MatMul(x, w) t = Transpose(p) n = BatchNormalization(t, g, g, g, g) y = Abs(n)",
    ),
    "tiny double": ("double[3] x", "a = Mul(x, least) b = Add(a, least) y = Div(b, least)"),
    "clip from NaN": (X, "r = Relu(x) c = Clip(r, nan, half) y = Neg(c)"),
    "zeros before a maximum": (
        IMAGE,
        "a = Sub(x, four) p = Pad(a, frame) y = MaxPool<kernel_shape = [3, 3]>(p)",
    ),
    "resize that keeps its ratio": (
        "float[1, 16, 4, 4] x",
        """s = Constant<value_ints = [16, 16, 1, 1]>() f = Expand(k, s) c = Conv(x, f)
        t = Constant<value_ints = [1, 16, 8, 12]>()
        y = Resize<mode = "linear", keep_aspect_ratio_policy = "not_larger">(c, , , t)""",
        18,
    ),
    "pad by axes between transposes": (
        "float[3, 3, 3] x",
        """t = Transpose<perm = [2, 0, 1]>(x) a = Constant<value_ints = [2, 1, 0]>()
        s = Constant<value_ints = [0, 1, 2, 0, 0, 0]>() p = Pad(t, s, one, a)
        y = Transpose<perm = [1, 2, 0]>(p)""",
        18,
    ),
    "tied hardmax between transposes": (
        "float[1, 2, 2] x",
        """a = Constant<value = float[1, 2, 2] {0, 1, 1, 0}>() o = Div(x, x) b = Mul(a, o)
        t = Transpose<perm = [0, 2, 1]>(b) h = Hardmax<axis = 1>(t)
        y = Transpose<perm = [0, 2, 1]>(h)""",
        11,
    ),
    "splits in two and in three": (
        "float[12] x",
        "a, b = Split(x) c, d, e = Split(x) y = Concat<axis = 0>(a, c)",
    ),
    "two draws": (
        "float[500] x",
        """p = Sigmoid(x) a = Bernoulli(p) b = Bernoulli(p) d = Sub(a, b) y = ReduceMax(d)""",
    ),
    "dropout in training": (X, "a = Abs(x) d = Dropout<seed = 1>(a, half, yes) y = Neg(d)"),
    "gather from the end": ("float[5] x, int64 z", "r = Range(back, z, i1) y = Gather(x, r)"),
    "two encoders": (
        "int64[3] x",
        """a = ai.onnx.ml.LabelEncoder<keys_int64s = [1, 2], values_int64s = [7, 8],
        default_tensor = int64[1] {4}>(x) y = ai.onnx.ml.LabelEncoder<keys_int64s = [7, 4],
        values_int64s = [5, 6], default_tensor = int64[1] {2}>(a)""",
    ),
    "one name for two sizes": (
        "float[n, 6] x, float[n, 4] shorter",
        """s = Shape(shorter) r = Gather(s, i0) u = Unsqueeze(r, first)
        t = Concat<axis = 0>(u, rest) y = Reshape(x, t)""",
    ),
    "stale size": ("float[n, 3] x", "a = Relu(x) y = Shape(a)", 17, ", float[1, 3] a"),
    "stale size of what data decide": (X, "a = NonZero(x) y = Shape(a)", 17, ", int64[2, 5] a"),
    "size that a loop changes": (
        "float[1] x",
        """z, y = Loop<body = b(int64 i, bool c, float[1] v) => (bool d, float[?] u, int64[1] s)
        { d = Identity(c) u = Concat<axis = 0>(v, v) s = Shape(v) }>(i3, yes, x)""",
    ),
    "two roundings": (
        X,
        """a = QuantizeLinear(x, half, mid) b = DequantizeLinear(a, half, mid)
        c = QuantizeLinear(b, fine, mid) y = DequantizeLinear(c, fine, mid)""",
    ),
    "negative scale": (X, "r = Relu(x) y = QuantizeLinear(r, minus, low)"),
    "float weights among bytes": (
        X,
        f"""{QUANTISED} v = Sqrt(w) p = Gemm(d, v) o = QuantizeLinear(p, fine, mid)
        y = DequantizeLinear(o, fine, mid)""",
    ),
    "scales along the sums": (
        X,
        f"{QUANTISED} v = DequantizeLinear<axis = 0>(bytes, scales, nones) y = MatMul(d, v)",
    ),
    "bias in another scale": (
        X,
        f"""{QUANTISED} v = DequantizeLinear(bytes, fine, none) b = DequantizeLinear(bias, fine)
        y = Gemm(d, v, b)""",
    ),
    "bytes that saturate": (
        X,
        f"{QUANTISED} v = DequantizeLinear(large, fine, none) y = MatMul(d, v)",
    ),
    "floats by quantised weights": (
        "float[3, 32] x",
        f"""b = Constant<value = int8[32, 1] {{{", ".join(map(str, range(32)))}}}>()
        v = DequantizeLinear(b, fine, none) y = MatMul(x, v)""",
    ),
    "average past the edge": (
        IMAGE,
        f"""{QUANTISED} p = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1,
        count_include_pad = 1>(d) y = QuantizeLinear(p, fine, mid)""",
    ),
}


def case(inputs, nodes, opset=17, declared=""):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": {opset}, "ai.onnx.ml": 4, "local": 1]>
        test ({inputs}) => (y) <{CONSTANTS}{declared}> {{ {nodes} }}
        <domain: "local", opset_import: ["": {opset}]>
        Ratio (x, z) => (y) {{ i1 = Constant<value = int64 {{1}}>() {RECIPROCAL} }}""")
    if "local." not in nodes:  # Any function changes the order in which it inlines and merges.
        del model.functions[:]
    random, feed = np.random.default_rng(0), {}
    for value in model.graph.input:
        tensor, rows = value.type.tensor_type, 3 if value.name == "shorter" else 2
        shape = [dim.dim_value or rows for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.kind == "f":
            feed[value.name] = random.standard_normal(shape).astype(dtype)
        else:
            numbers = [1, 2, 5] if value.name == "x" else [10] * 3 if shape else 2
            feed[value.name] = np.array(numbers).astype(dtype)
    return model, feed


def through_ort_values(session, feed):
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feed.items()}
    return [x.numpy() for x in session.run_with_ort_values(["y"], values)]


def through_binding(session, feed):
    binding = session.io_binding()
    for name, x in feed.items():
        binding.bind_cpu_input(name, x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def through_callback(session, feed):
    results, done = [], threading.Event()
    session.run_async(["y"], feed, lambda found, *_: (results.extend(found), done.set()), None)
    assert done.wait(30)
    return results


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_that_of_the_model_as_it_is_written(name):
    model, feed = case(*CASES[name])
    expected, session = unoptimised(model).run(None, feed), shoal.InferenceSession(model, threads=1)
    assert_same(through_ort_values(session, feed), expected, "ONNX Runtime's")
    if "dropout" not in name:  # Its second draw is another.
        assert_same(session.run(None, feed), expected, "shoal's")


@pytest.mark.parametrize("call", [through_ort_values, through_binding, through_callback])
@pytest.mark.parametrize("profiled", [False, True])
def test_the_users_options_add_to_what_is_off(call, profiled, tmp_path):
    (model, feed), options = case(INTEGERS, RECIPROCAL), shoal.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = profiled, str(tmp_path / "profile")
    session = shoal.InferenceSession(
        model, options, threads=2, disabled_optimizers=["ConvBNFusion"]
    )
    assert call(session, feed)[0].tolist() == session.run(None, feed)[0].tolist() == [10, 0, 0]


def test_what_the_options_turn_off_stays_off(tmp_path):
    options = shoal.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    options.add_session_config_entry("optimization.disable_specified_optimizers", "ConstantFolding")
    shoal.InferenceSession(case(X, "a = Sqrt(w) y = Add(x, a)")[0], options)
    assert "Sqrt" in {node.op_type for node in onnx.load(tmp_path / "saved.onnx").graph.node}


def test_a_region_beside_kernels_is_safe_when_cold_and_when_warm(tmp_path):
    weights = f", float[3000, 3] tall = {{{', '.join('123456' * 1500)}}}"
    nodes = f"x = MatMul(z, tall) {branch(norm(keep=0))}"
    model, feed = case("float[3, 3000] z, bool go", nodes, declared=weights)
    for _ in range(2):
        session = shoal.InferenceSession(model, cache_dir=tmp_path)
        assert len(session._engine.plan.regions) == 2
        assert_same(session.run(None, feed), unoptimised(model).run(None, feed))


def test_a_soft_mask_is_not_rounded():
    def linear(name, x):
        return f"{name}1 = MatMul({x}, w) {name}2 = Add({name}1, g)"

    def heads(name, order):
        return f"""{linear(name, "n")} {name}3 = Reshape({name}2, split)
            {name} = Transpose<perm = {order}>({name}3)"""

    nodes = f"""n = LayerNormalization(x, g, g) split = Constant<value_ints = [0, 0, 3, 1]>()
        {heads("q", [0, 2, 1, 3])} {heads("j", [0, 2, 3, 1])} {heads("v", [0, 2, 1, 3])}
        m1 = Unsqueeze<axes = [1]>(mask) m2 = Unsqueeze<axes = [2]>(m1) m3 = Cast<to = 1>(m2)
        m4 = Sub(one, m3) far = Constant<value_float = -10000.0>() m = Mul(m4, far)
        s1 = MatMul(q, j) s2 = Div(s1, one) s3 = Add(s2, m) s = Softmax<axis = 3>(s3)
        a1 = MatMul(s, v) a2 = Transpose<perm = [0, 2, 1, 3]>(a1)
        join = Constant<value_ints = [0, 0, 3]>() a = Reshape(a2, join) {linear("o", "a")}
        t = Add(o2, n) y = LayerNormalization(t, g, g)"""
    model, feed = case("float[b, l, 3] x, float[b, l] mask", nodes, 12)
    feed["mask"] = np.array([[1, 0.9999], [0.9999, 1]], np.float32)
    session = OrtSession(model.SerializeToString, "attention", OrtSettings(1))
    assert_same(session.run(["y"], feed), unoptimised(model).run(None, feed))


def test_a_feed_that_only_a_fused_node_refuses_runs_as_written():
    model, _ = case("float[n, m] x", norm())
    session = OrtSession(model.SerializeToString, "norm", OrtSettings(1))
    for columns in (1, 3, 1):
        feed = {"x": np.arange(2 * columns, dtype=np.float32).reshape(2, columns)}
        assert_same(session.run(["y"], feed), unoptimised(model).run(None, feed))


@pytest.mark.parametrize("spelling", ["decomposed", "layers"])
def test_an_ordinary_model_keeps_the_rewrites_that_matter(spelling):
    assert set(to_turn_off(encoder(spelling))) == ALWAYS_OFF


def test_an_ordinary_norm_is_still_fused(tmp_path):
    options = shoal.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    shoal.InferenceSession(case(X, norm())[0], options)
    assert [x.op_type for x in onnx.load(tmp_path / "saved.onnx").graph.node] == [
        "LayerNormalization"
    ]


@pytest.mark.parametrize(
    ("inputs", "nodes", "warned"),
    [(X, norm(keep=0), ["n"]), (INTEGERS, RECIPROCAL, ["y"]), (X, norm(), [])],
)
def test_check_warns_where_ort_would_differ(inputs, nodes, warned):
    found = faults(ModelSource(case(inputs, nodes)[0]))
    assert [x.node for x in found if "optimiser" in x.cause and x.is_warning] == warned
