"""Small models whose answers NumPy can give."""

import numpy as np
import onnx

WEIGHTS = np.random.default_rng(0).standard_normal((4, 3), np.float32)
X = np.random.default_rng(1).standard_normal((2, 4), np.float32)
Y = X @ WEIGHTS


def parsed(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    model.graph.initializer.extend([onnx.numpy_helper.from_array(WEIGHTS, "w")] * ("w)" in text))
    return model


def dense():
    return parsed(
        "(float[n, 4] x) => (float[n, 3] y, bool[n, 3] up) {y = MatMul(x, w) up = IsNaN(y)}"
    )


def echo():
    return parsed("(string[n] x) => (string[n] y) {y = Identity(x)}").SerializeToString()


def assert_right(y):
    np.testing.assert_allclose(y, Y, rtol=1e-5)


def assert_on_kernels(session, calls):
    summary = session._engine.report.calls.summary()
    assert summary == f"generated kernels, {calls} call{'s' * (calls > 1)}"
    assert session._engine.fallback.with_edges._session is None, "ONNX Runtime holds a copy"
