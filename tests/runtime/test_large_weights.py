"""A large model's matrices go from its file to the planner, without being parsed."""

import numpy as np
import onnx
import pytest
from plan.support import Case, assert_same, unoptimised

import shoal


@pytest.fixture(scope="module")
def case():
    """Matrices for kernels and for ONNX Runtime, and a large tensor that is no matrix."""
    case = Case()
    x = case.MatMul(case.given("rows", 2100), case.normal(2100, 2100))
    wide = case.Add(case.MatMul(x, case.normal(2100, 400)), case.Det(case.normal(400, 19, 19)))
    row = case.Constant(value=onnx.numpy_helper.from_array(np.arange(200_000, dtype="float32")))
    case.proto = case.giving(wide, case.Mul(case.given(200_000), row))
    return case


@pytest.mark.parametrize("external", [False, True])
def test_weights_reach_both_back_ends(case, tmp_path, external):
    path, feed = tmp_path / "model.onnx", case.feed(rows=2)
    copy = onnx.ModelProto.FromString(case.proto.SerializeToString())
    onnx.save(copy, path, save_as_external_data=external)
    session = shoal.InferenceSession(path)
    results, expected = session.run(None, feed), unoptimised(case.proto).run(None, feed)
    np.testing.assert_allclose(results[0], expected[0], atol=1e-4 * abs(expected[0]).max())
    assert_same(results[1:], expected[1:])
    assert "linear" in session.explain() and "Det" in session.explain()
    assert "left the plan" not in session.explain()


def test_a_damaged_matrix_is_named_as_in_a_small_model(case, tmp_path):
    copy = onnx.ModelProto.FromString(case.proto.SerializeToString())
    copy.graph.initializer[0].dims[0] += 1
    onnx.save(copy, tmp_path / "model.onnx")
    with pytest.raises(shoal.ShoalError, match="has 17,640,000 bytes, but its shape"):
        shoal.InferenceSession(tmp_path / "model.onnx")


@pytest.mark.parametrize(("ir_version", "as_inputs"), [(9, False), (9, True), (3, True)])
def test_the_signature_is_orts_own(case, ir_version, as_inputs):
    copy = onnx.ModelProto.FromString(case.proto.SerializeToString())
    copy.ir_version = ir_version
    for t in copy.graph.initializer if as_inputs else ():
        copy.graph.input.append(onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims))

    def signature(session):
        parts = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        return [[(arg.name, arg.type, arg.shape) for arg in part] for part in parts]

    ours = shoal.InferenceSession(copy.SerializeToString())
    assert signature(ours) == signature(unoptimised(copy))


@pytest.mark.parametrize("source", ["nowhere", None], ids=["unknown", "circular"])
def test_a_faulty_node_is_named_although_planning_has_begun(case, source):
    copy = onnx.ModelProto.FromString(case.proto.SerializeToString())
    node = copy.graph.node[0]
    node.name, node.input[0] = "first", source or node.output[0]
    with pytest.raises(shoal.ShoalError, match=r"cannot be run: .*first"):
        shoal.InferenceSession(copy.SerializeToString())
