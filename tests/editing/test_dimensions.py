import onnx
import pytest
from editing.models import normal, parse, shapes
from encoders import on_ort

NESTED = """g(float[n,4] x, seq(float[n,2]) items) => (float[n,4] y, float["2*n",4] twice, seq(float[n,2]) same)
<float[n,4] r> {
    r = Relu(x)
    y = If(yes) <
        then_branch = a() => (float[n,4] p) { p = Neg(r) },
        else_branch = b() => (float[n,4] q) { q = Abs(r) }>
    twice = Concat<axis=0>(x, x)
    same = Identity(items) }"""  # noqa: E501
PLAIN = "g(float[n,m] x) => (float[n,m] y) { y = Relu(x) }"


@pytest.mark.parametrize(
    ("request_", "size", "double"), [("n=3", 3, 6), ("x:0=3", 3, 6), ("n=rows", "rows", "2*rows")]
)
def test_a_name_changes_everywhere(edited, request_, size, double):
    new = edited(parse(NESTED, yes=True), "--dim", request_)
    wide, narrow = [size, 4], [size, 2]
    expected = {"x": wide, "r": wide, "y": wide, "items": narrow, "same": narrow}
    assert shapes(new.graph) == expected | {"twice": [double, 4]}
    assert shapes(new.graph.node[1].attribute[0].g) == {"p": wide}


def test_only_the_dimension_changes(edited):
    old = parse(NESTED, yes=True)
    old.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    assert edited(edited(old, "--dim", "n=k"), "--dim", "k=n") == old


def test_names_are_swapped_at_once(edited):
    new = edited(parse(PLAIN), "--dim", "n=m", "--dim", "m=n")
    assert shapes(new.graph)["y"] == ["m", "n"]


@pytest.mark.parametrize(("new", "size"), [("rows", "rows"), ("5", 5)])
def test_an_unknown_size_is_set_and_carried_to_the_outputs(edited, new, size):
    model = parse("g(float[?,4] x) => (float[?,4] y) { y = Relu(x) }")
    assert shapes(edited(model, "--dim", f"x:-2={new}").graph) == {"x": [size, 4], "y": [size, 4]}


def test_names_may_hold_colons_commas_and_equals_signs(edited):
    model = parse('g(float["a=b, c:1",?] "in:0=x") => (float[?,?] y) { y = Relu("in:0=x") }')
    new = edited(model, "--dim", "a=b, c:1=d=e", "--dim", "in:0=x:1=3")
    assert shapes(new.graph)["in:0=x"] == ["d=e", 3]


def test_a_label_that_only_contains_the_name_is_left_alone(edited):
    model = parse('g(float[n,"n of words"] x) => (float[n,"n of words"] y) { y = Relu(x) }')
    assert shapes(edited(model, "--dim", "n=k").graph)["y"] == ["k", "n of words"]


def test_an_image_of_any_size(edited):
    old = parse(
        "g(float[1,3,8,8] x) => (float[1,2,6,6] c, float[1,2,1,1] y)"
        "{ c = Conv(x, w) y = GlobalMaxPool(c) }",
        w=(2, 3, 3, 3),
    )
    new = edited(old, "--dim", "x:2=height", "--dim", "x:3=12")
    sizes = shapes(new.graph)
    assert (sizes["x"], sizes["y"], sizes["c"][3]) == ([1, 3, "height", 12], [1, 2, 1, 1], 10)
    assert "runs with height=9" in edited.said
    onnx.checker.check_model(new, full_check=True)
    assert on_ort(new, {"x": normal(1, 3, 20, 12)})[0].shape == (1, 2, 18, 10)


def test_a_size_that_the_weights_set_cannot_be_freed(refused):
    model = parse("g(float[n,4] x) => (float[n,2] y) { y = MatMul(x, w) }", w=(4, 2))
    assert "cannot free 'width'" in refused(model, "--dim", "x:1=width")


def test_a_size_that_would_turn_into_rows_cannot_be_freed(refused):
    model = parse("g(float[1,4] x) => (float[1,4] y) { y = Reshape(x, s) }", s=[-1, 4])
    assert "gets more rows" in refused(model, "--dim", "x:1=width")


def test_a_size_at_which_the_model_fails_is_refused(refused):
    model = parse("g(float[n,m] x) => (float[n,2] y) { y = MatMul(x, w) }", w=(4, 2))
    assert "MatMul" in refused(model, "--dim", "m=5")


def test_an_output_cannot_be_given_a_false_size(refused):
    model = parse("g(float[n,4] x) => (float[?,4] y) { y = Relu(x) }")
    assert "would be declared as 9, but has size" in refused(model, "--dim", "y:0=9")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dim", "batch=1"], "no dimension 'batch'"),
        (["--dim", "x:2=1"], "'x' has no axis 2"),
        (["--dim", "n=1", "--dim", "x:0=2"], "both 1 and 2"),
        (["--denote", "z=IMAGE"], "no input or output 'z'"),
        (["--denote", "k=DATA_TIME"], "no dimension 'k'"),
        (["--denote", "x=DATA_BATCH"], "has rank 2"),
        (["--replace-zipmap"], "has no ZipMap"),
        (["--opset", "999"], "choose from 7 to"),
    ],
)
def test_a_request_that_does_not_fit_the_model(refused, flags, words):
    assert words in refused(parse(PLAIN), *flags)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        *("--dim n", "--dim n=", "--dim =1", "--dim n=0", "--dim n=-1", "--dim n=1.5"),
        *("--denote x", "--denote x:0=BATCH", "--denote x=IMAGE,TEXT", "--opset 0"),
    ],
)
def test_wrong_usage(refused, flags):
    assert "shoal edit --help" in refused(parse(PLAIN), *flags.split(), status=2)


def denotations(value):
    return [value.type.denotation, *(d.denotation for d in value.type.tensor_type.shape.dim)]


def test_denotations_are_set_and_cleared(edited):
    flags = ["x=text", "rows=DATA_BATCH", "x:1=DATA_TIME"]
    new = edited(parse(PLAIN), "--dim", "n=rows", *(f"--denote={flag}" for flag in flags))
    assert denotations(new.graph.input[0]) == ["TEXT", "DATA_BATCH", "DATA_TIME"]
    assert denotations(new.graph.output[0]) == ["", "DATA_BATCH", ""]
    new = edited(new, "--denote", "x=", "--denote", "x=,DATA_FEATURE")
    assert denotations(new.graph.input[0]) == ["", "", "DATA_FEATURE"]


def test_a_fault_that_denotations_reveal_is_announced(edited):
    model = parse(
        "g(float[1,3,8,8] x) => (float[1,8,1,1] y)"
        "{ t = Transpose<perm=[0,2,1,3]>(x) y = GlobalMaxPool(t) }"
    )
    edited(model, "--denote", "x=DATA_BATCH,DATA_CHANNEL,DATA_FEATURE,DATA_FEATURE")
    assert "note: `shoal check` will now report" in edited.said
