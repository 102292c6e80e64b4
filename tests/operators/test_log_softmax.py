import numpy as np
import pytest
from encoders import Builder, assert_close, on_ort

import shoal


@pytest.mark.parametrize(("opset", "axis"), [(11, 1), (11, -1), (13, 0), (13, 1), (13, 2)])
def test_agrees_with_ort_and_keeps_the_digits_of_a_near_certainty(opset, axis):
    b = Builder(opset)
    model = b.model(y=b.LogSoftmax(b.input("x", ["a", "b", "c"]), axis=axis))
    session = shoal.InferenceSession(model)
    assert "ONNX Runtime" not in session.explain()
    x = b.random.integers(-3, 3, (3, 4, 19)).astype(np.float32)
    x[0, 0, 0] = -np.inf
    assert_close(session.run(None, {"x": x})[0], on_ort(model, {"x": x})[0])
    pair = np.float32([0, -20]).reshape([2 if i == axis % 3 else 1 for i in range(3)])
    (y,) = session.run(None, {"x": pair})
    np.testing.assert_allclose(y.ravel(), [-np.exp(-20), -20], rtol=1e-6)
