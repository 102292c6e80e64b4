"""Models that ONNX Runtime refuses, or gets wrong."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from encoders import Builder, assert_close, encoder, on_ort, tokens
from onnx import TensorProto, helper

import shoal
from shoal.runtime.engine import Engine

ORT = "ONNX Runtime"


def backends(session):
    lines = (line for line in session.explain().splitlines() if line.startswith(("region", "the ")))
    return [line.partition(": ")[2] for line in lines]


def test_only_the_refused_node_leaves_ort_even_between_compiled_regions():
    def through_bfloat16(b, x):
        narrow = b.Cast(b.Asinh(x), to=TensorProto.BFLOAT16)
        return b.Cast(b.Cos(narrow), to=TensorProto.FLOAT)

    model = encoder("attention", layers=1, between=through_bfloat16)
    (states,) = on_ort(
        encoder("attention", layers=1, between=lambda b, x: b.Asinh(x)), tokens(2, 5)
    )
    expected = np.cos(states.astype(ml_dtypes.bfloat16)).astype(np.float32)
    for _ in ("cold", "warm"):
        session = shoal.InferenceSession(model)
        assert backends(session) == ["generated CPU kernels", ORT, "reference evaluator", ORT]
        np.testing.assert_allclose(session.run(None, tokens(2, 5))[0], expected, atol=2**-7)
    assert [(arg.name, arg.type, arg.shape) for arg in session.get_inputs()] == [
        (name, "tensor(int64)", ["batch", "length"]) for name in ("ids", "mask")
    ]
    with pytest.raises(shoal.ShoalError, match="as it stands"):
        session.get_input_memory_infos()


def test_an_operator_set_newer_than_orts_needs_no_slow_back_end():
    b = Builder(onnx.defs.onnx_opset_version())
    model = b.model(y=b.Asinh(b.input("x", ["n"])))
    model.ir_version = onnx.IR_VERSION
    session = shoal.InferenceSession(model)
    assert backends(session) == ["ONNX Runtime"]
    assert session.run(None, {"x": [1, 3]})[0] == pytest.approx(np.arcsinh([1, 3]))


def test_of_duplicate_imports_the_highest_counts():
    b = Builder(13)
    model = b.model(y=b.Asinh(b.Softmax(b.input("x", ["n", 2, 2]))))
    model.opset_import.append(helper.make_opsetid("", 11))
    feed = {"x": np.zeros((1, 2, 2), np.float32)}
    assert on_ort(model, feed)[0].max() == pytest.approx(np.arcsinh(0.25))
    assert shoal.InferenceSession(model).run(None, feed)[0].max() == pytest.approx(np.arcsinh(0.5))


@pytest.mark.parametrize("length", [7, "n"])
@pytest.mark.parametrize(("counts", "last"), [(0, 7), (1, 3.5)])
def test_a_dilated_average_counts_what_ceil_mode_adds_as_onnx_does(length, counts, last):
    b, window = Builder(22), {"kernel_shape": [2], "dilations": [2], "strides": [3], "pads": [0, 1]}
    y = b.AveragePool(b.input("x", [1, 1, length]), ceil_mode=1, count_include_pad=counts, **window)
    x = np.arange(1, 8, dtype=np.float32)[None, None]
    (y,) = shoal.InferenceSession(b.model(y=y)).run(None, {"x": x})
    assert y.tolist() == [[[2, 5, last]]]


def test_a_departure_inside_a_branch_is_corrected():
    pool = helper.make_node(
        "AveragePool", ["x"], ["pooled"], kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER"
    )
    output = helper.make_tensor_value_info("pooled", TensorProto.FLOAT, None)
    branch = helper.make_graph([pool], "branch", [], [output])
    b = Builder(22)
    b.input("x", [1, 1, "n"])
    session = shoal.InferenceSession(b.model(y=b.If(True, then_branch=branch, else_branch=branch)))
    assert "pads a dilated window wrongly" in session.explain()
    assert session.run(None, {"x": [[[1, 2, 5, 8]]]})[0].tolist() == [[[2, 3, 5, 5]]]


def test_narrow_types_are_checked_and_exchanged():
    b = Builder(23)
    x = b.input("x", ["n"], TensorProto.FLOAT8E4M3FN)
    model = b.model(
        y=b.Cast(b.Shrink(b.Cast(x, to=TensorProto.FLOAT), bias=0.5), to=TensorProto.BFLOAT16)
    )
    session = shoal.InferenceSession(model)
    assert backends(session) == ["reference evaluator", "ONNX Runtime", "reference evaluator"]
    (y,) = session.run(None, {"x": np.array([1, 3], ml_dtypes.float8_e4m3fn)})
    assert (y.dtype, y.tolist()) == (ml_dtypes.bfloat16, [0.5, 2.5])
    with pytest.raises(shoal.ShoalError, match="takes float8_e4m3fn"):
        session.run(None, {"x": np.ones(2, np.uint8)})


def test_the_tensors_of_a_sequence_are_checked_too():
    b = Builder()
    b.inputs.append(helper.make_tensor_sequence_value_info("x", TensorProto.FLOAT, None))
    session = shoal.InferenceSession(b.model(y=b.ConcatFromSequence("x", axis=0)))
    assert session.run(None, {"x": [np.ones(1, ">f4"), [2, 3]]})[0].tolist() == [1, 2, 3]
    with pytest.raises(shoal.ShoalError, match="float64"):
        session.run(None, {"x": [np.ones(1)]})


def test_an_unknown_operator_is_named_with_its_domain_and_version():
    b = Builder()
    model = b.model(y=b.Frobnicate(b.input("x", [1]), domain="org.example"))
    model.opset_import.append(helper.make_opsetid("org.example", 7))
    with pytest.raises(shoal.ShoalError, match=r"(?s)Frobnicate.*org\.example.*hint: ") as caught:
        shoal.InferenceSession(model)
    assert "7" in caught.value.message


def test_an_invalid_model_does_not_slip_through_to_the_reference_evaluator():
    b = Builder()
    model = b.model(y=b.Add(b.input("x", [2]), b.input("i", [2], TensorProto.INT64)))
    with pytest.raises(shoal.ShoalError, match="Add"):
        shoal.InferenceSession(model)


@pytest.mark.long
def test_a_model_above_two_gigabytes(tmp_path):
    rows, width = 2**19 + 9, 1024
    with (tmp_path / "table").open("wb") as file:  # Sparse, but for its last row.
        file.seek((rows - 1) * width * 4)
        file.write(np.arange(width, dtype=np.float32).tobytes())
    b = Builder()
    table = TensorProto(name="table", data_type=TensorProto.FLOAT, dims=[rows, width])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table")
    b.weights.append(table)
    model = b.model(y=b.Asinh(b.Gather("table", b.input("i", ["n"], TensorProto.INT64))))
    onnx.save(model, tmp_path / "large.onnx")
    (y,) = shoal.InferenceSession(tmp_path / "large.onnx").run(None, {"i": [0, rows - 1]})
    assert_close(y, np.float32([np.zeros(width), np.arcsinh(np.arange(width))]))


def test_the_backend_runs_models_and_single_nodes():
    model = encoder()
    outputs = shoal.backend.run_model(model, list(tokens(1, 3).values()))
    assert_close(outputs["states"], on_ort(model, tokens(1, 3))[0])
    node = helper.make_node("Split", ["x"], ["a", "b"], num_outputs=2)
    assert [x.tolist() for x in shoal.backend.run_node(node, [np.arange(4)])] == [[0, 1], [2, 3]]
    assert not shoal.backend.supports_device("CUDA")
    with pytest.raises(shoal.ShoalError, match="CUDA"):
        shoal.backend.prepare(model, "CUDA:9999")


@pytest.mark.parametrize(
    ("padding", "expected"), [("SAME_UPPER", [3, 1, 2, 3, 4]), ("SAME_LOWER", [2, 3, 1, 2, 3])]
)
def test_a_dilated_max_pool_keeps_its_length(padding, expected):
    b = Builder(22)
    pool = b.MaxPool(b.input("x", [1, 1, 5]), kernel_shape=[2], dilations=[3], auto_pad=padding)
    (y,) = shoal.InferenceSession(b.model(y=pool)).run(None, {"x": [[[-1, -2, -3, -4, -5]]]})
    assert (-y).tolist() == [[expected]]


def test_a_crop_that_ends_at_the_edge_stays_inside_the_image():
    b, how = Builder(), {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
    y = b.Resize(b.input("x", [1, 1, 7, 11]), b.input("box", [8]), "", [1, 1, 5, 6], **how)
    session, x = shoal.InferenceSession(b.model(y=y)), np.ones((1, 1, 7, 11), np.float32)
    for start in np.arange(0, 0.9, 0.02):
        box = np.array([0, 0, start, start, 1, 1, 1, 1], np.float32)
        assert_close(session.run(None, {"x": x, "box": box})[0], np.ones((1, 1, 5, 6), np.float32))


def test_a_stray_character_in_an_equation_is_refused_at_once():
    b = Builder()
    with pytest.raises(shoal.ShoalError, match="Einsum"):
        shoal.InferenceSession(b.model(y=b.Einsum(b.input("x", [2]), equation="i\x01->i")))


@pytest.mark.parametrize("op_type", ["LogSoftmax", "Hardmax"])
def test_the_reference_evaluator_keeps_an_old_operators_meaning(op_type):
    x, results = np.random.default_rng(0).random((2, 3, 4)), []
    for element in (TensorProto.DOUBLE, TensorProto.FLOAT):
        b = Builder(11)
        model = b.model(y=getattr(b, op_type)(b.input("x", x.shape, element)))
        results += shoal.InferenceSession(model).run(None, {"x": x.tolist()})
    assert_close(results[0].astype(np.float32), results[1])


def test_a_long_sum_of_bfloat16_keeps_growing():
    b = Builder()
    model = b.model(y=b.ReduceMean(b.input("x", ["n"], TensorProto.BFLOAT16)))
    assert shoal.InferenceSession(model).run(None, {"x": [1] * 4096})[0] == 1


def test_a_signal_may_lack_its_last_axis():
    b = Builder()
    model = b.model(y=b.STFT(b.input("x", [1, 32]), 4, np.hanning(8), 8))
    feed = {"x": b.random.standard_normal((1, 32), np.float32)}
    assert_close(shoal.InferenceSession(model).run(None, feed)[0], on_ort(model, feed)[0])


def test_what_no_back_end_gets_right_is_refused():
    b = Builder()
    x, weights = b.input("x", [1, 3, 2]), (b.normal(1, 4, size) for size in (2, 1))
    model = b.model(y=b.LSTM(x, *weights, hidden_size=1, layout=1, clip=0.1))
    with pytest.raises(shoal.ShoalError, match=r"no back end runs LSTM.*clip"):
        shoal.InferenceSession(model)


def test_a_function_runs_by_its_own_import():
    b, old = Builder(), [helper.make_opsetid("", 11)]
    model = b.model(y=b.Old(b.input("x", [1, 2, 2]), domain="local"))
    model.graph.value_info.append(helper.make_tensor_value_info("t0", TensorProto.FLOAT, [1, 2, 2]))
    body = [helper.make_node("Softmax", ["a"], ["b"], axis=1)]
    model.functions.append(helper.make_function("local", "Old", ["a"], ["b"], body, old))
    model.opset_import.append(helper.make_opsetid("local", 1))
    (y,) = shoal.InferenceSession(model).run(None, {"x": np.zeros((1, 2, 2), np.float32)})
    assert y.sum() == 1


def test_weights_too_large_for_one_message_are_fed_to_their_piece(monkeypatch):
    monkeypatch.setattr("shoal.backends.division._MOST_INLINE_BYTES", 0)
    monkeypatch.setattr("shoal.backends.division._LARGE_BYTES", 0)
    b = Builder()
    x = b.Cast(b.input("x", [2], TensorProto.BFLOAT16), to=TensorProto.FLOAT)
    engine = Engine(b.model(y=b.Add(x, [1.0, 2.0])))
    assert engine.fallback.session.load().parts[1].fed_weights
    assert engine.run({"x": [1, 1]})[0].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("cell", "gates", "how", "sizes"),
    [
        ("LSTM", 4, {"clip": 1.0}, (2, 0)),
        ("GRU", 3, {"clip": 1.0}, (2, 0)),
        ("GRU", 3, {}, (0, 2)),
        ("LSTM", 4, {}, (0, 0)),
    ],
)
def test_an_empty_input_on_which_ort_would_abort_is_an_error(cell, gates, how, sizes):
    b = Builder()
    x, weights = b.input("x", ["t", "n", 3]), b.normal(1, gates * 3, 3)
    model = b.model(y=getattr(b, cell)(x, weights, weights, hidden_size=3, **how))
    session, feed = shoal.InferenceSession(model), {"x": np.ones((2, 2, 3), np.float32)}
    assert_close(session.run(None, feed)[0], on_ort(model, feed)[0])
    with pytest.raises(shoal.ShoalError, match="cannot take an empty input"):
        session.run(None, {"x": np.ones((*sizes, 3), np.float32)})
