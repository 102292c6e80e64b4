"""`InferenceSession` as a user of ONNX Runtime meets it."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from encoders import SPELLINGS, Builder, assert_close, encoder, on_ort, tokens
from onnx import TensorProto, helper

import shoal

ABSENT_GPU = ("CUDAExecutionProvider", {"device_id": 9999})


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_encoder_runs_wholly_on_generated_kernels(spelling, without_ort):
    model = encoder(spelling)
    session = shoal.InferenceSession(model, threads=2)
    for feed in (tokens(1, 1), tokens(2, 7), tokens(33, 61), tokens(4, 160)):
        assert_close(session.run(None, feed)[0], on_ort(model, feed)[0])
    text = session.explain()
    assert "ONNX Runtime" not in text
    assert all(kernel in text for kernel in ("attention", "layer norm", "gelu", "× 24 × 72"))


def test_explain_places_every_working_node(model, session):
    text = session.explain()
    for node in model.graph.node:
        if node.op_type in ("MatMul", "Softmax", "Gelu", "LayerNormalization", "Transpose"):
            assert f"{node.op_type} {node.output[0]}" in text


def test_every_form_of_a_model_loads(model, path):
    feed = tokens(2, 5)
    for form in (path, str(path), model, model.SerializeToString()):
        assert_close(shoal.InferenceSession(form).run(None, feed)[0], on_ort(model, feed)[0])
    assert shoal.InferenceSession(path_or_bytes=path).get_outputs()[0].name == "states"


def test_the_signature_is_spelled_as_ort_spells_it(path):
    model = onnx.load(path)
    helper.set_model_props(model, {"author": "a test"})
    onnx.save(model, path)
    theirs = onnxruntime.InferenceSession(path)
    for ours in (shoal.InferenceSession(path), shoal.InferenceSession(path)):  # cold, then warm
        for part in ("get_inputs", "get_outputs"):
            a, b = ([(x.name, x.type, x.shape) for x in getattr(s, part)()] for s in (ours, theirs))
            assert a == b
        assert ours.get_modelmeta().custom_metadata_map == {"author": "a test"}


def test_a_program_for_ort_needs_only_another_import(model, path):
    options = shoal.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = shoal.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = shoal.InferenceSession(path, options, shoal.get_available_providers(), [{}])
    feed = tokens(2, 5)
    (expected,) = on_ort(model, feed)
    assert_close(session.run(["states"], feed, shoal.RunOptions())[0], expected)
    assert "1 thread\nregion 0: generated" in session.explain()
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("states")
    session.tune([feed], budget=0.5)
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu()[0], expected)
    values = {name: shoal.OrtValue.ortvalue_from_numpy(array) for name, array in feed.items()}
    assert_close(session.run(None, values)[0], expected)


def test_our_keywords_win(path):
    options = shoal.SessionOptions()
    options.intra_op_num_threads = 1
    session = shoal.InferenceSession(
        path, options, ["CUDAExecutionProvider"], threads=3, device="cpu"
    )
    assert "3 threads" in session.explain()
    assert options.intra_op_num_threads == 1


@pytest.mark.parametrize("shape", [(1,), (3, 3)])
def test_options_that_replace_a_weight_are_honoured_and_only_by_their_session(shape):
    b = Builder()
    weights = b.constant(np.ones(shape))
    model = b.model(y=b.ReduceMax(b.Mul(b.input("x", [1]), weights), keepdims=0))
    options = shoal.SessionOptions()
    earlier = shoal.InferenceSession(model, options)
    value = shoal.OrtValue.ortvalue_from_numpy(np.full(shape, 2, np.float32))
    options.add_initializer(weights, value)
    later = shoal.InferenceSession(model, options)
    earlier.tune([{"x": [3]}], budget=1)
    assert [later.run(None, {"x": [x]})[0] for x in (0, 3)] == [0, 6]
    assert earlier.run(None, {"x": [3]})[0] == 3
    assert "generated" in earlier.explain()


def test_options_that_write_files_still_do(path, tmp_path):
    options = shoal.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.log_severity_level = 3
    shoal.InferenceSession(path, options)
    assert onnx.load(tmp_path / "optimised.onnx").graph.node
    options = shoal.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = shoal.InferenceSession(path, options)
    session.run(None, tokens(1, 2))
    assert "Softmax" in Path(session.end_profiling()).read_text()


def test_an_empty_batch_survives_orts_optimiser():
    b = Builder()
    x = b.input("x", ["n", "length"])
    model = b.model(y=b.Reshape(x, b.Concat([0, 1], b.Slice(b.Shape(x), [1], [2]), axis=0)))
    (y,) = shoal.InferenceSession(model).run(None, {"x": np.zeros((0, 5), np.float32)})
    assert y.shape == (0, 1, 5)


def test_a_feed_may_replace_an_overridable_weight():
    b = Builder()
    gain = b.input(b.constant([2.0]), [1])
    session = shoal.InferenceSession(b.model(y=b.Mul(b.input("x", ["n"]), gain)))
    assert [arg.name for arg in session.get_overridable_initializers()] == [gain]
    assert session.run(None, {"x": [3]})[0] == 6
    assert session.run(None, {"x": [3], gain: [5]})[0] == 15


def test_nodes_without_a_kernel_run_on_ort_between_compiled_regions():
    model = encoder(between=lambda b, x: b.Asinh(x))
    session = shoal.InferenceSession(model)
    regions = [line for line in session.explain().splitlines() if line.startswith("region")]
    assert [line.endswith("ONNX Runtime") for line in regions] == [False, True, False, True]
    session.tune([tokens(2, 9)], budget=1)
    for feed in (tokens(2, 9), tokens(40, 30)):
        assert_close(session.run(None, feed)[0], on_ort(model, feed)[0])


def test_maps_go_in_and_come_out_as_dicts():
    words = helper.make_map_type_proto(
        TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    b = Builder()
    b.inputs.append(helper.make_value_info("x", words))
    row = b.DictVectorizer("x", string_vocabulary=["a", "b"], domain="ai.onnx.ml")
    model = b.model(y=row)
    model.graph.node.append(
        helper.make_node("ZipMap", [row], ["z"], domain="ai.onnx.ml", classlabels_int64s=[4, 5])
    )
    model.graph.output.add(name="z")
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    session = shoal.InferenceSession(model)
    assert session.run(["z"], {"x": {"b": 2.0}}) == [[{4: 0.0, 5: 2.0}]]


def test_external_data_is_read_and_is_part_of_the_cache_key(tmp_path, without_ort):
    feed, path = tokens(2, 5), tmp_path / "model.onnx"
    for seed in (1, 2):
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(
            encoder(seed=seed),
            path,
            save_as_external_data=True,
            location="weights",
            size_threshold=90,
        )
        assert_close(
            shoal.InferenceSession(path).run(None, feed)[0], on_ort(encoder(seed=seed), feed)[0]
        )
    session = shoal.InferenceSession(path)
    onnx.save(encoder(seed=3), tmp_path / "other.onnx")
    (tmp_path / "other.onnx").replace(path)
    with pytest.raises(shoal.ShoalError, match="changed after it was loaded"):
        session.get_input_memory_infos()
    onnx.save(encoder(), path, save_as_external_data=True, location="more weights")
    (tmp_path / "more weights").unlink()
    with pytest.raises(shoal.ShoalError, match=r"weights.*does not exist"):
        shoal.InferenceSession(path)
    with pytest.raises(shoal.ShoalError, match="without its folder"):
        shoal.InferenceSession(path.read_bytes())


def test_a_session_outlives_its_file(model, path):
    deleted = shoal.InferenceSession(path)
    path.unlink()
    assert deleted._sess.run(["states"], tokens(1, 4), None)[0].shape == (1, 4, 24)
    onnx.save(model, path)
    overwritten = shoal.InferenceSession(path)
    onnx.save(encoder(seed=5), path)
    assert_close(overwritten.run(None, tokens(1, 4))[0], on_ort(model, tokens(1, 4))[0])
    with pytest.raises(shoal.ShoalError, match="overwritten"):
        overwritten.get_input_memory_infos()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04 a zip file", "not an ONNX model"),
        (encoder().SerializeToString()[:900], "cut short"),
        (Builder().model(y="nowhere").SerializeToString(), "'nowhere' is undefined"),
    ],
    ids=["empty", "lfs", "html", "zip", "cut", "invalid"],
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, content, problem):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(shoal.ShoalError, match=rf"(?s)bad\.onnx.*{problem}.*hint: "):
        shoal.InferenceSession(tmp_path / "bad.onnx")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "cuda:9999"}, "CUDA"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"providers": [ABSENT_GPU]}, "CUDA"),
        ({"group": object()}, "group"),
        ({"threads": 0}, "threads is 0"),
        ({"thread": 2}, "no argument 'thread'"),
        ({"sess_options": ["CPUExecutionProvider"]}, "sess_options is a list"),
    ],
)
def test_what_cannot_be_done_is_refused(model, arguments, message):
    with pytest.raises(shoal.ShoalError, match=message):
        shoal.InferenceSession(model, **arguments)


def test_a_provider_list_may_fall_back_to_the_cpu_aloud(model):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        shoal.InferenceSession(model, None, [ABSENT_GPU, "CPUExecutionProvider"])
