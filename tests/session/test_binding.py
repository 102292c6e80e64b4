"""The other ways to run a session: bindings, OrtValues and callbacks."""

import queue

import numpy as np
import pytest
from onnx import TensorProto
from session.models import X, assert_on_kernels, assert_right, parsed

import shoal
from shoal import OrtValue


@pytest.fixture
def session(path):
    return shoal.InferenceSession(path, threads=1)


@pytest.mark.parametrize("element", [np.float32, TensorProto.FLOAT])
def test_bound_memory_is_read_when_the_session_runs(session, element):
    x, y, binding = np.zeros_like(X), np.zeros((2, 3), np.float32), shoal.IOBinding(session)
    binding.bind_input("x", "cpu", 0, element, x.shape, x.ctypes.data)
    binding.bind_output("up")
    binding.bind_output("y", "cpu", 0, element, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    x[...] = X
    session.run_with_iobinding(binding)
    assert_right(y)
    flags, held = binding.get_outputs()
    assert (flags.data_type(), held.data_ptr()) == ("tensor(bool)", y.ctypes.data)
    assert len(binding.get_outputs_as_ortvaluevector()) == 2
    assert not np.shares_memory(binding.copy_outputs_to_cpu()[1], y)
    assert_on_kernels(session, 2)


def test_ort_values_can_be_bound(session):
    x, y = OrtValue.ortvalue_from_numpy(0 * X), OrtValue.ortvalue_from_shape_and_type([2, 3], 1)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    x.update_inplace(X)
    session.run_with_iobinding(binding)
    assert_right(y.numpy())
    assert binding.get_outputs() == [y]
    assert_on_kernels(session, 1)


def test_a_faulty_binding_is_an_error_that_touches_no_memory(session):
    y, binding = np.zeros((1, 3), np.float32), session.io_binding()
    binding.bind_cpu_input("x", X)
    with pytest.raises(RuntimeError, match="no output is bound"):
        session.run_with_iobinding(binding)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    with pytest.raises(RuntimeError, match=r"bound to float32 of shape \(1, 3\)"):
        session.run_with_iobinding(binding)
    assert not y.any()
    binding.bind_input("x", "cuda", 0, np.float32, X.shape, X.ctypes.data)
    with pytest.raises(shoal.ShoalError, match="needs a session on a CUDA device"):
        session.run_with_iobinding(binding)
    with pytest.raises(shoal.ShoalError, match="at the address 0"):
        binding.bind_input("x", "cpu", 0, np.float32, X.shape, 0)


def test_an_array_outlives_the_value_that_gave_it(session):
    x = OrtValue.ortvalue_from_numpy(np.tile(X, (50_000, 1)))
    y = session.run_with_ort_values(["y"], {"x": x})[0].numpy()
    session.run_with_ort_values(None, {"x": OrtValue.ortvalue_from_numpy(0 * x.numpy())})
    assert_right(y[-2:])
    assert_on_kernels(session, 2)


def test_values_that_python_cannot_make_come_from_ort_and_explain_says_so():
    text = "(float[n, 4] x) => (seq(float) s) {y = MatMul(x, w) s = SequenceConstruct(y)}"
    session = shoal.InferenceSession(parsed(text))
    (s,) = session.run_with_ort_values(None, {"x": OrtValue.ortvalue_from_numpy(X)})
    assert s.is_tensor_sequence()
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("s")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].is_tensor_sequence()
    assert "2 of 2 calls left the plan" in session.explain()


def test_a_callback_gets_the_outputs_or_the_error(session):
    answers = queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *answer: answers.put(answer), "mine")
    (y,), data, error = answers.get(timeout=30)
    assert_right(y)
    assert (data, error) == ("mine", "")
    session.run_async(None, {"x": X[0]}, lambda *answer: answers.put(answer), None)
    results, _, error = answers.get(timeout=30)
    assert not results and "has shape (4,)" in error
    assert_on_kernels(session, 1)
