import numpy as np
import onnx
import pytest
from encoders import on_ort
from model.building import findings, only_fault, parse
from onnx import TensorProto, helper

from shoal.analysis.inference import analyse
from shoal.model.graph import opsets

SOFTMAX = "(float[2, 3, 4] x) => (y) { y = Softmax(x) }"


def branch(then, otherwise="b = Neg(x)"):
    return (
        f"y = If(c) <then_branch = t () => (a) {{ {then} }}, "
        f"else_branch = e () => (b) {{ {otherwise} }}>"
    )


def body(nodes, **more):
    return parse(f"(float[n, 4] x, bool c) => (y) {{ {nodes} }}", **more)


@pytest.mark.parametrize(
    ("nodes", "operator", "words"),
    [
        ("y = Add(x, z)", "Add", "input 'z' is undefined"),
        ("z = Neg(x)", "", "output 'y' is undefined"),
        ("z = Add(x, y) y = Neg(z)", "Add", "a cycle, through 'z' and 'y'"),
        (branch("a = Neg(y)"), "If", "a cycle"),
        ("y = Neg(x) y = Abs(x)", "Abs", "'y' is a duplicate"),
        ("[same] z = Neg(x) [same] y = Abs(z)", "Abs", "two nodes are named 'same'"),
        ("y = Add(x)", "Add", "has 1 input, but Add in version 18"),
        ('y = Add(x, "")', "Add", "'B' is left out"),
        ("y, z = Neg(x)", "Neg", "has 2 outputs"),
        ("y = ReduceMean<axes = [1]>(x)", "ReduceMean", "no attribute 'axes'"),
        ("y = Concat(x)", "Concat", "'axis' is missing"),
        ("y = Softmax<axis = 1.0>(x)", "Softmax", "is FLOAT, but must be INT"),
        ("y = Softmax<axis = 2>(x)", "Softmax", "axis 2 is out of range"),
        ('y = DepthToSpace<blocksize = 2, mode = "UP">(x)', "DepthToSpace", "cannot be 'UP'"),
        ("y = Cast<to = 77>(x)", "Cast", "no type"),
        ("y = Not(x)", "Not", "'x' is tensor(float), but the input 'X' must be tensor(bool)"),
        ("i = Size(x) z = Add(x, i) y = Not(z)", "Add", "tensor(float) and tensor(int64)"),
        (branch("a = Shape(x)"), "If", "both branches"),
        (branch("a = Neg(z)"), "Neg", "(in the then_branch of node 'y')"),
        (branch("").replace("(a)", "(x)"), "", "straight from outside"),
        (branch("a = Frob(x)"), "Frob", "unknown operator"),
        ("y = Upsample(x, x)", "Upsample", "deprecated in version 18"),
    ],
)
def test_a_fault_is_found_once(nodes, operator, words):
    fault = only_fault(body(nodes))
    assert fault.operator == operator
    assert words in fault.cause


def test_nodes_out_of_order_are_inferred_and_only_warned_of():
    model = body("y = Neg(z) z = Transpose(x)")
    assert "topological order" in only_fault(model, is_warning=True).cause
    assert analyse(model).values["y"].written_shape == (4, "n")


@pytest.mark.parametrize(
    ("node", "where", "remedy"),
    [
        ("Gelu(x)", "version 18 of the domain 'ai.onnx'", "version 20 or later"),
        ("Rellu(x)", "version 18 of the domain 'ai.onnx'", "if Relu was meant"),
        ("Scaler(x)", "version 18 of the domain 'ai.onnx'", "domain 'ai.onnx.ml'"),
        ("acme.Frob(x)", "version 7 of the domain 'acme'", "register_custom_ops_library"),
    ],
)
def test_an_unknown_operator_names_its_domain_its_version_and_the_fix(node, where, remedy):
    fault = only_fault(body(f"y = {node}", opsets='"" : 18, "acme" : 7'))
    assert where in fault.cause
    assert remedy in fault.remedy


def test_operators_of_onnx_runtime_are_known():
    nodes = """g = Constant<value = float[4] {1, 1, 1, 1}>()
        z = LayerNormalization(x, g)  y = com.microsoft.BiasGelu(z, g)"""
    model = body(nodes, opsets='"" : 11, "com.microsoft" : 1')
    assert findings(model) == []
    assert analyse(model).values["y"].written_shape == ("n", 4)


@pytest.mark.parametrize(
    ("written", "differs", "warns"),
    [
        ('"ai.onnx" : 13', False, False),
        ('"" : 13, "" : 13', False, False),
        ('"" : 11, "ai.onnx" : 13', False, True),
        ('"" : 13, "" : 11', True, True),
    ],
)
def test_the_highest_of_duplicate_imports_counts(written, differs, warns):
    model, feed = parse(SOFTMAX, written), {"x": np.ones((2, 3, 4), np.float32)}
    found = findings(model)
    assert [f.is_warning for f in found] == [True] * warns
    assert any("another answer" in f.cause for f in found) == differs
    assert opsets.imports(model) == {"": 13}
    assert (on_ort(model, feed)[0].max() != 0.25) == differs
    assert opsets.normalise(model) == differs
    assert on_ort(model, feed)[0].max() == 0.25


def test_the_default_domain_has_two_spellings():
    model = parse(SOFTMAX)
    model.graph.node[0].domain = "ai.onnx"
    assert findings(model) == []
    opsets.normalise(model)
    assert model.graph.node[0].domain == ""


def test_missing_and_impossible_imports():
    scaler = "(float[n, 4] x) => (y) { y = ai.onnx.ml.Normalizer(x) }"
    assert "domain 'ai.onnx.ml'" in only_fault(parse(scaler, '"" : 18')).cause
    assert "default" in only_fault(parse(scaler, '"ai.onnx.ml" : 1'), is_warning=True).cause
    assert "domain 'ai.onnx'" in only_fault(parse(SOFTMAX, '"ai.onnx.ml" : 1')).cause
    assert "version 99" in only_fault(parse(SOFTMAX, '"" : 99')).cause


def test_a_model_from_before_imports_has_the_first_operator_set():
    model = parse(SOFTMAX)
    model.ClearField("opset_import")
    model.ir_version = 2
    assert (opsets.imports(model), findings(model)) == ({"": 1}, [])


def with_function(nodes, version=18, call="y = f.F<a = 0>(x)"):
    function = f'<domain: "f", opset_import: ["" : {version}]> F <a> (v) => (w) {{ {nodes} }}'
    return body(call, opsets='"" : 18, "f" : 1', functions=function)


def test_a_function_is_inferred_for_each_call():
    calls = "z = f.F<a = 0>(x) y = f.F<a = 1>(z)"
    model = with_function("w = Concat<axis: int = @a>(v, v)", call=calls)
    assert (analyse(model).values["y"].written_shape, findings(model)) == (("2*n", 8), [])


def test_a_function_binds_by_its_own_imports():
    assert findings(with_function("w = Softmax(v)", 13)) == []
    assert (
        "ONNX Runtime takes the model's"
        in only_fault(with_function("w = Softmax(v)", 11), True).cause
    )
    cause = only_fault(with_function("w = Mish(v)", 13)).cause
    assert "version 13" in cause
    assert "in the function 'F'" in cause


FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, [])


def passing_on(kind):
    model = parse("(float[1] x) => (x) { }")
    model.graph.input[0].type.CopyFrom(kind)
    return model


def test_nested_types_are_spelled_as_onnx_runtime_spells_them():
    inner = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.UINT8, FLOATS))
    model = passing_on(helper.make_optional_type_proto(inner))
    assert analyse(model).values["x"].type == "optional(seq(map(uint8,tensor(float))))"
    assert findings(model) == []


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"key_type": TensorProto.FLOAT, "value_type": FLOATS}, "an integer type or a string"),
        ({"key_type": TensorProto.BOOL, "value_type": FLOATS}, "bool keys"),
        ({"value_type": FLOATS}, "no key type"),
        ({"key_type": TensorProto.STRING}, "no value type"),
    ],
)
def test_a_map_needs_a_proper_key_and_a_value(entry, words):
    kind = onnx.TypeProto(map_type=entry)
    for declared in (kind, helper.make_sequence_type_proto(kind)):
        assert words in only_fault(passing_on(declared)).cause


def test_a_wrong_declared_type_is_a_fault_and_a_wrong_shape_a_warning():
    assert "tensor(int64)" in only_fault(parse("(float[2] x) => (int64[2] y) { y = Neg(x) }")).cause
    for shapes in ("(float[n] x) => (float[1] y)", "(float[2] x) => (float[2, 1] y)"):
        assert "is declared as" in only_fault(parse(shapes + "{ y = Neg(x) }"), True).cause
