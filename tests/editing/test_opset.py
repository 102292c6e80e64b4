import numpy as np
import onnx
import pytest
from editing.models import normal, operators, parse
from encoders import assert_close, encoder, on_ort, tokens

# Field 1000, which no version of ONNX defines, holding the number 7.
UNKNOWN = b"\xc0\x3e\x07"


def versions(importer):
    return [entry.version for entry in importer.opset_import if not entry.domain]


def decorated():
    model = parse(
        """g(float[1,3,4] x) => (float[1,3,4] y) {
            [soft] s = Softmax<axis=1>(x)
            [call] f = local.Centre(s)
            [choice] c = If(yes) <
                then_branch = a() => (float[1,3,4] p) { u = Unsqueeze<axes=[0]>(f)
                                                        p = Squeeze<axes=[0]>(u) },
                else_branch = b() => (float[1,3,4] q) { q = Neg(f) }>
            [last] y = Add(c, sparse) }
        <domain: "local", opset_import: ["": 11]>
        Centre(v) => (w) { m = ReduceMean<axes=[2]>(v) w = Sub(v, m) }""",
        opset=11,
        ir=11,
        yes=True,
        unused=(2,),
    )
    graph, from_array = model.graph, onnx.numpy_helper.from_array
    values, indices = from_array(np.float32([5]), "sparse"), from_array(np.int64([2]))
    graph.sparse_initializer.add(values=values, indices=indices, dims=[4])
    kind = graph.input[0].type
    kind.denotation, kind.tensor_type.shape.dim[1].denotation = "AUDIO", "DATA_CHANNEL"
    model.configuration.add(name="pair", num_devices=2)
    placed = graph.node[0].device_configurations.add(configuration_id="pair", pipeline_stage=1)
    placed.sharding_spec.add(tensor_name="x", device=[0, 1])
    for part in (model, graph, *graph.node, graph.input[0], *graph.initializer, *model.functions):
        part.doc_string = "said"
        part.metadata_props.add(key="k", value="v")
        part.MergeFromString(UNKNOWN)
    return model


@pytest.mark.parametrize(
    "flags", [["--opset", "21"], ["--dim", "x:0=n"], ["--denote", "y=AUDIO"], ["--dim", "x:0=2"]]
)
def test_what_is_not_touched_is_kept(edited, flags):
    old = decorated()
    new = edited(old, *flags)
    graph, nodes = new.graph, {node.name: node for node in new.graph.node}
    originals = [nodes[node.name] for node in old.graph.node]
    for part in (new, graph, *originals, graph.input[0], *graph.initializer, *new.functions):
        assert (part.doc_string, part.metadata_props[0].value) == ("said", "v")
        assert part.SerializeToString().endswith(UNKNOWN)
    for field in ("initializer", "sparse_initializer"):
        assert getattr(graph, field) == getattr(old.graph, field)
    kind = graph.input[0].type
    assert (kind.denotation, kind.tensor_type.shape.dim[1].denotation) == ("AUDIO", "DATA_CHANNEL")
    assert new.configuration == old.configuration
    assert nodes["soft"].device_configurations[0].pipeline_stage == 1
    sharded = [n for n in graph.node for c in n.device_configurations if c.sharding_spec]
    assert sharded
    assert all("x" in node.input for node in sharded)


def test_subgraphs_and_functions_are_converted(edited):
    old, feed = decorated(), {"x": normal(1, 3, 4)}
    new = edited(old, "--opset", "21")
    assert versions(new) == versions(new.functions[0]) == [21]
    assert operators(new.functions[0]) == ["Constant", "ReduceMean", "Sub"]
    assert_close(on_ort(new, feed)[0], on_ort(old, feed)[0])


@pytest.mark.parametrize(
    ("spelling", "target"), [("decomposed", 23), ("layers", 11), ("attention", 17)]
)
def test_an_encoder_goes_up_and_down(edited, spelling, target):
    old = encoder(spelling, layers=1)
    new = edited(old, "--opset", str(target))
    assert versions(new) == [target]
    assert_close(on_ort(new, tokens(3, 6))[0], on_ort(old, tokens(3, 6))[0])


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Softmax<axis=1>(x)", {}),
        ("y = Reshape<allowzero=1>(x, s)", {"s": [2, 3, -1, 2]}),
        ("s = Shape<start=1>(x) y = ConstantOfShape(s)", {}),
        ("z, y = Split<axis=3, num_outputs=2>(x)", {}),
        ("y = ReduceSum(x, axes)", {"axes": [1]}),
        ("y = Resize(x, , , sizes)", {"sizes": [2, 3, 8, 10]}),
        ("y = RMSNormalization(x, gain)", {"gain": (5,)}),
        ("y = LayerNormalization(x, gain)", {"gain": (5,)}),
        ("a = Gelu(x) b = HardSwish(a) y = Mish(b)", {}),
        ("c = Constant<value_int=2>() f = CastLike(c, x) y = Mul(x, f)", {}),
    ],
)
def test_going_down(edited, body, weights):
    old = parse(f"g(float[2,3,4,5] x) => (float[] y) {{ {body} }}", opset=23, ir=11, **weights)
    new, feed = edited(old, "--opset", "11"), {"x": normal(2, 3, 4, 5)}
    assert_close(on_ort(new, feed)[0], on_ort(old, feed)[0])
    read = {name for node in new.graph.node for name in node.input}
    assert {tensor.name for tensor in new.graph.initializer} <= read


def test_grid_sample_takes_its_old_spelling(edited):
    text = 'g(float[1,1,4,4] x) => (float[1,1,2,2] y) { y = GridSample<mode="linear">(x, grid) }'
    new = edited(parse(text, opset=20, ir=9, grid=(1, 2, 2, 2)), "--opset", "16")
    assert new.graph.node[0].attribute[0].s == b"bilinear"


def test_an_operator_that_the_older_set_lacks_is_named(refused):
    said = refused(parse("g(int32[3] x) => (int32[3] y) { y = BitwiseNot(x) }", 18), "--opset=13")
    assert "node 'y' (BitwiseNot)" in said
    assert "as far as operator set 18" in said


def test_a_conversion_that_changes_the_result_is_refused(refused):
    model = parse(
        "g(float[1,1,6,6] x) => (float[1,1,1,1] y) { y = RoiAlign(x, box, image) }",
        box=np.float32([[1, 1, 4, 4]]),
        image=[0],
    )
    assert "would change output 'y'" in refused(model, "--opset", "13")


def test_attributes_that_come_from_a_function(edited, refused):
    text = """g(float[2,3] x) => (float[2,3] y) { y = local.F<a=0>(x) }
        <domain: "local", opset_import: ["": 11]> F<a>(v) => (w) { w = %s<axis: int = @a>(v) }"""
    new = edited(parse(text % "LpNormalization", 11), "--opset", "22")
    assert new.functions[0].node[0].attribute[0].ref_attr_name == "a"
    assert "come from its function" in refused(parse(text % "Softmax", 11), "--opset", "13")


def test_the_ir_version_rises_and_duplicate_imports_follow(edited):
    old = parse("g(float[2] x) => (float[2] y) { y = Relu(x) }", opset=9, ir=4)
    old.opset_import.add(domain="", version=9)
    new = edited(old, "--opset", "21")
    assert (new.ir_version, versions(new)) == (10, [21, 21])
    assert "IR version 4 to 10" in edited.said


def test_the_newest_set_and_back(edited):
    newest = onnx.defs.onnx_opset_version()
    new = edited(parse("g(float[2] x) => (float[2] y) { y = Relu(x) }"), f"--opset={newest}")
    assert versions(new) == [newest]
    assert versions(edited(new, "--opset=17")) == [17]


def test_random_outputs_are_compared_by_shape(edited):
    edited(parse("g(float[2] x) => (float[2] y) { y = RandomNormalLike(x) }"), "--opset=22")
    assert "values are random" in edited.said
