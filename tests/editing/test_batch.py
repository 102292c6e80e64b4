import numpy as np
import onnx
import pytest
from editing.models import normal, operators, parse, shapes
from encoders import assert_close, encoder, on_ort, tokens
from onnx import numpy_helper


def assert_rows_kept(old, new, fixed, feed, axes=None):
    """Every row of the feed gets what the original gives a batch that is full of that row."""
    axes = axes or {}
    together = on_ort(new, feed)
    rows = next(x.shape[axes.get(name, 0)] for name, x in feed.items())
    for row in range(rows):
        alone = on_ort(old, {k: x.take([row] * fixed, axes.get(k, 0)) for k, x in feed.items()})
        for value, actual, expected in zip(new.graph.output, together, alone, strict=True):
            axis = axes.get(value.name, 0)
            assert_close(np.split(actual, rows, axis)[row], np.split(expected, fixed, axis)[0])


def baked(b):
    """Bodies from x [b, 4, 6] to y, each with its output's shape and its constants."""
    same = np.repeat(normal(1, 1, 6), b, 0)
    return {
        "flatten": ("y = Reshape(x, s)", [b, 24], {"s": [b, 24]}),
        "flatten with -1": ("y = Reshape(x, s)", [b, 24], {"s": [b, -1]}),
        "allowzero": ("y = Reshape<allowzero=1>(x, s)", [b, 24], {"s": [b, -1]}),
        "tokens as rows": ("y = Reshape(x, s)", [4 * b, 6], {"s": [4 * b, 6]}),
        "merged heads": (
            """h = Reshape(x, split) t = Transpose<perm=[0,2,1,3]>(h) q = Reshape(t, merge)
            k = Transpose<perm=[0,2,1]>(q) a = MatMul(q, k) p = Softmax(a) y = Reshape(p, back)""",
            [b, 2, 4, 4],
            {"split": [b, 4, 2, 3], "merge": [2 * b, 4, 3], "back": [b, 2, 4, 4]},
        ),
        "time first": (
            """t = Transpose<perm=[1,0,2]>(x) f = Reshape(t, flat) g = Gemm(f, w)
            u = Reshape(g, back) y = Transpose<perm=[1,0,2]>(u)""",
            [b, 4, 6],
            {"flat": [4 * b, 6], "w": (6, 6), "back": [4, b, 6]},
        ),
        "a first guess that fails later": (
            """t = Transpose<perm=[1,0,2]>(x) f = Reshape(t, flat) g = Mul(f, w)
            u = Reshape(g, back) y = Transpose<perm=[1,0,2]>(u)""",
            [b, 4, 6],
            {"flat": [4 * b, 2, 3], "w": (2, 3), "back": [4, b, 6]},
        ),
        "a target shared with a weight": (
            "f = Reshape(x, s) c = Reshape(w, s) y = Add(f, c)",
            [b, 24],
            {"s": [b, 24], "w": np.tile(normal(24), b)},
        ),
        "class token": (
            "c = Expand(token, s) y = Concat<axis=1>(c, x)",
            [b, 5, 6],
            {"token": (1, 1, 6), "s": [b, 1, 6]},
        ),
        "folded token": ("y = Concat<axis=1>(c, x, c)", [b, 6, 6], {"c": same}),
        "zeros": ("z = ConstantOfShape(s) y = Concat<axis=2>(x, z)", [b, 4, 8], {"s": [b, 4, 2]}),
        "tile": (
            "c = Tile(token, s) y = Concat<axis=1>(x, c)",
            [b, 6, 6],
            {"token": (1, 1, 6), "s": [b, 2, 1]},
        ),
        "expand": ("m = ReduceMax<axes=[1]>(x) y = Expand(m, s)", [b, 3, 6], {"s": [b, 3, 6]}),
        "resize": ("y = Resize(x, , , s)", [b, 4, 12], {"s": [b, 4, 12]}),
        "bias for each head": (
            "h = Reshape(x, s) a = Add(h, bias) y = Reshape(a, back)",
            [b, 24],
            {"s": [4 * b, 6], "bias": np.tile(normal(4, 6), (b, 1)), "back": [b, 24]},
        ),
        "slice of every axis": (
            "y = Slice(x, starts, ends)",
            [b, 1, 6],
            {"starts": [0, 0, 0], "ends": [b, 1, 6]},
        ),
        "row numbers": (
            "y = GatherND(x, i)",
            [b, 2, 6],
            {"i": [[[row, 3], [row, 1]] for row in range(b)]},
        ),
        "flat row numbers": (
            "f = Flatten<axis=2>(x) y = Gather(f, i)",
            [b, 2, 6],
            {"i": [[4 * row + 3, 4 * row] for row in range(b)]},
        ),
        "initial state": (
            """t = Transpose<perm=[1,0,2]>(x) all, last = LSTM<hidden_size=3>(t, w, r, , , h, h)
            y = Transpose<perm=[1,0,2]>(last)""",
            [b, 1, 3],
            {"w": (1, 12, 6), "r": (1, 12, 3), "h": np.repeat(normal(1, 1, 3), b, 1)},
        ),
    }


@pytest.mark.parametrize("fixed", [1, 2])
@pytest.mark.parametrize("case", baked(1))
def test_constants_that_bake_in_the_batch_are_repaired(edited, case, fixed):
    body, sizes, weights = baked(fixed)[case]
    old = parse(f"g(float[{fixed},4,6] x) => (float{sizes} y) {{ {body} }}", **weights)
    old = onnx.shape_inference.infer_shapes(old)
    new = edited(old, "--dim", "x:0=batch")
    onnx.checker.check_model(new, full_check=True)
    assert shapes(new.graph)["y"] == ["batch" if sizes[0] == fixed else "4*batch", *sizes[1:]]
    assert ("repaired the constants of" in edited.said) == ((case, fixed) != ("expand", 1))
    assert_rows_kept(old, new, fixed, {"x": normal(6, 4, 6)})


@pytest.mark.parametrize("fixed", [1, 2])
@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        ("y = Softmax<axis=0>(x)", "Softmax"),
        ("m = ReduceMean<axes=[0]>(x) y = Sub(x, m)", "ReduceMean"),
        ("t = Transpose(x) g = MatMul(x, t) y = MatMul(g, x)", "MatMul"),
        ("a = Constant<value_int=0>() y = CumSum(x, a)", "CumSum"),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "DynamicQuantize"),
        ("i = Constant<value_ints=[0]>() f = Gather(x, i) y = Sub(x, f)", "Gather"),
        ("n = Size(x) f = Cast<to=1>(n) y = Div(x, f)", "Div"),
    ],
)
def test_rows_that_would_mix_are_refused(refused, body, culprit, fixed):
    model = parse(f"g(float[{fixed},4] x) => (float[{fixed},4] y) {{ {body} }}")
    said = refused(model, "--dim", "x:0=batch")
    assert "rows would mix" in said
    assert f"({culprit}" in said


def test_mixing_that_no_made_up_row_shows_is_refused_by_the_proof(refused):
    model = parse(
        """g(float[1,4] x) => (float[1,4] y) {
            rare = Greater(x, limit) s = Softmax<axis=0>(x) y = Where(rare, s, x) }""",
        limit=np.float32(100),
    )
    assert "mix" in refused(model, "--dim", "x:0=batch")
    hidden = parse(
        """g(float[1,4] x) => (float[1,4] y) {
            over = Sub(x, limit) r = Relu(over) a = Constant<value_int=0>() c = CumSum(r, a)
            y = Add(x, c) }""",
        limit=np.float32(100),
    )
    assert "rows may mix in output 'y'" in refused(hidden, "--dim", "x:0=batch")


def test_a_constant_that_differs_between_rows_is_refused(refused):
    model = parse("g(float[2,4] x) => (float[2,4] y) { y = Add(x, w) }", w=(2, 4))
    assert "(Add) needs a batch of 2" in refused(model, "--dim", "x:0=batch")


def test_a_private_constant_is_changed_in_place_and_a_shared_one_is_kept(edited):
    old = parse(
        """g(float[1,6] x) => (float[1,6] y, float[1,2,3] z) {
            a = Reshape(x, shared) z = Reshape(w, shared) y = Reshape(a, own) }""",
        shared=[1, 2, 3],
        own=[1, 6],
        w=(6,),
    )
    new = edited(old, "--dim", "x:0=n")
    values = {t.name: numpy_helper.to_array(t).tolist() for t in new.graph.initializer}
    assert (values["shared"], values["own"]) == ([1, 2, 3], [-1, 6])
    assert (shapes(new.graph)["y"], shapes(new.graph)["z"]) == (["n", 6], [1, 2, 3])


def test_other_inputs_follow_unless_told_to_stay(edited):
    model = parse(
        "g(float[1,4] a, float[1,4] b, float[1] t) => (float[1,4] y){ s = Add(a, b) y = Mul(s, t) }"
    )
    new = edited(model, "--dim", "a:0=n", "--dim", "t:0=1")
    assert shapes(new.graph) == {"a": ["n", 4], "b": ["n", 4], "t": [1], "y": ["n", 4]}


def test_an_input_that_is_already_free_joins_the_batch(edited):
    model = parse("g(float[1,4] a, float[n,4] b) => (float[n,4] y) { y = Add(a, b) }")
    assert shapes(edited(model, "--dim", "a:0=n").graph)["a"] == ["n", 4]


def test_unequal_sizes_cannot_share_a_name(refused):
    model = parse("g(float[1,4] a, float[2,4] b) => (float[2,4] y) { y = Add(a, b) }")
    assert "only equal sizes" in refused(model, "--dim", "a:0=n", "--dim", "b:0=n")


def test_the_batch_may_lie_on_another_axis(edited):
    old = parse(
        """g(float[1,5,6] x, float[1,1,3] h) => (float[1,1,3] y) {
            t = Transpose<perm=[1,0,2]>(x) all, y = GRU<hidden_size=3>(t, w, r, , , h) }""",
        w=(1, 9, 6),
        r=(1, 9, 3),
    )
    new = edited(old, "--dim", "x:0=n", "--dim", "h:1=n")
    assert shapes(new.graph) == {"x": ["n", 5, 6], "h": [1, "n", 3], "y": [1, "n", 3]}
    feed = {"x": normal(4, 5, 6), "h": normal(1, 4, 3)}
    assert_rows_kept(old, new, 1, feed, {"h": 1, "y": 1})


def test_a_first_axis_that_is_denoted_as_time_may_mix(edited):
    model = parse("g(float[5,4] x) => (float[5,4] y) { y = Softmax<axis=0>(x) }")
    new = edited(model, "--dim", "x:0=steps", "--denote", "x:0=DATA_TIME")
    assert shapes(new.graph)["y"] == ["steps", 4]


def test_one_fixed_batch_becomes_another(edited):
    old = parse("g(float[1,2,3] x) => (float[1,6] y) { y = Reshape(x, s) }", s=[1, 6])
    new = edited(old, "--dim", "x:0=8")
    assert shapes(new.graph) == {"x": [8, 2, 3], "y": [8, 6]}
    assert_rows_kept(old, new, 1, {"x": normal(8, 2, 3)})


def test_computed_targets_beside_an_open_length(edited):
    old = parse(
        """g(float[2,length,6] x) => (float[2,length,6] y) {
            n = Shape<start=1,end=2>(x) s = Concat<axis=0>(two, n, heads) h = Reshape(x, s)
            rows = Mul(n, two) flat = Concat<axis=0>(rows, six) f = Reshape(h, flat)
            back = Concat<axis=0>(two, n, six) y = Reshape(f, back) }""",
        two=[2],
        heads=[2, 3],
        six=[6],
    )
    assert_rows_kept(old, edited(old, "--dim", "x:0=n"), 2, {"x": normal(3, 4, 6)})


def test_reshapes_in_functions_and_branches(edited):
    old = parse(
        """g(float[1,2,3] x) => (float[1,6] y, float[1,6] z) {
            y = local.Flat(x)
            z = If(yes) <
                then_branch = a() => (float[1,6] p) { p = Reshape(x, s) },
                else_branch = b() => (float[1,6] q) { q = Flatten(x) }> }
        <domain: "local", opset_import: ["": 17]>
        Flat(v) => (w) { t = Constant<value_ints=[1,-1]>() w = Reshape(v, t) }""",
        s=[1, 6],
        yes=True,
    )
    new = edited(old, "--dim", "x:0=n")
    assert operators(new.graph) == ["Flat", "If"]
    assert shapes(new.graph.node[1].attribute[1].g)["q"] == ["n", 6]
    assert_rows_kept(old, new, 1, {"x": normal(4, 2, 3)})


def test_nodes_out_of_order(edited):
    old = parse("g(float[1,2,3] x) => (float[1,6] y) { y = Relu(f) f = Reshape(x, s) }", s=[1, 6])
    assert_rows_kept(old, edited(old, "--dim", "x:0=n"), 1, {"x": normal(4, 2, 3)})


def test_an_encoder_is_fixed_and_freed_again(edited):
    old = encoder(layers=1)
    fixed = edited(old, "--dim", "batch=2")
    new = edited(fixed, "--dim", "ids:0=rows")
    assert shapes(new.graph)["mask"] == ["rows", "length"]
    assert_close(on_ort(new, tokens(5, 9))[0], on_ort(old, tokens(5, 9))[0])
