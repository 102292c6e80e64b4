"""Holds each approximated function to the bound that its docstring states."""

import math

import numpy as np
import pytest
from encoders import Builder
from onnx import TensorProto

import shoal

erfc = np.vectorize(math.erfc)
TINY = 2e-38  # Results below the least normal float may be flushed to zero.


def relative(x, y):
    return abs(y)


def absolute(x, y):
    return np.maximum(1, abs(x))


def gelu_tanh(x):
    return x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


FUNCTIONS = {
    "exp": ("Exp", {}, np.exp, 3e-7, relative),
    "sigmoid": ("Sigmoid", {}, lambda x: 1 / (1 + np.exp(-x)), 5e-7, relative),
    "tanh": ("Tanh", {}, np.tanh, 5e-7, relative),
    "erf": ("Erf", {}, np.vectorize(math.erf), 5e-7, relative),
    "gelu": ("Gelu", {}, lambda x: x * erfc(-x / math.sqrt(2)) / 2, 2e-7, absolute),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}, gelu_tanh, 3e-7, absolute),
    "expm1": ("Elu", {}, lambda x: np.where(x < 0, np.expm1(x), x), 1e-6, relative),
    "softplus": ("Softplus", {}, lambda x: np.logaddexp(0, x), 6e-7, relative),
    "atan": ("Atan", {}, np.arctan, 3e-7, relative),
    "sin": ("Sin", {}, np.sin, 2e-7, relative),
    "cos": ("Cos", {}, np.cos, 2e-7, relative),
    "log": ("Log", {}, np.log, 6e-8, relative),
    "round": ("Round", {}, np.rint, 0, relative),
    "tan": ("Tan", {}, np.tan, 5e-7, relative),
    "asin": ("Asin", {}, np.arcsin, 5e-7, relative),
    "acos": ("Acos", {}, np.arccos, 5e-7, relative),
    "sinh": ("Sinh", {}, np.sinh, 2e-6, relative),
    "cosh": ("Cosh", {}, np.cosh, 2e-6, relative),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_stays_within_its_bound(name):
    op_type, attributes, reference, bound, scale = FUNCTIONS[name]
    b = Builder()
    session = shoal.InferenceSession(
        b.model(y=getattr(b, op_type)(b.input("x", ["n"]), **attributes))
    )
    assert "generated" in session.explain()
    sizes = np.concatenate([np.linspace(0, 8, 60_000), np.geomspace(1e-30, 3e38, 40_000)])
    sizes = np.concatenate([sizes, np.arange(100_000) * (np.pi / 2), np.arange(200) / 2])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype(np.float32)
    (y,) = session.run(None, {"x": x})
    with np.errstate(all="ignore"):
        expected = reference(x.astype(np.float64))
        finite = np.isfinite(expected.astype(np.float32)) & np.isfinite(x)
        np.testing.assert_array_equal(y[~finite], expected[~finite].astype(np.float32))
        excess = abs(y - expected) - bound * scale(x, expected)
    assert excess[finite].max() <= TINY, x[finite][excess[finite].argmax()]


def test_a_power_is_rounded_correctly():
    b = Builder()
    session = shoal.InferenceSession(b.model(y=b.Pow(b.input("x", ["n", 1]), b.input("p", ["m"]))))
    assert "generated" in session.explain()
    odd = [0, -2, np.inf, -np.inf, np.nan]
    x = np.float32([*range(1, 200), *np.geomspace(1e-44, 3e38, 500), 1.0000001, *odd])[:, None]
    p = np.float32([*range(-3, 11), 0.5, -0.5, 0.75, 2.4, 77.7, 1e7, 3e38, *odd])
    with np.errstate(all="ignore"):
        expected = np.float32(np.float64(x) ** np.float64(p))
    (y,) = session.run(None, {"x": x, "p": p})
    np.testing.assert_allclose(y, expected, 1.2e-7, 2e-45)
    np.testing.assert_array_equal(y[:199, 3:7], expected[:199, 3:7])


def test_the_exponential_of_doubles_stays_within_its_bound():
    b = Builder()
    session = shoal.InferenceSession(b.model(y=b.Exp(b.input("x", ["n"], TensorProto.DOUBLE))))
    assert "generated" in session.explain()
    x = np.concatenate([np.linspace(-750, 712, 100_001), [np.inf, -np.inf, np.nan, 1e300]])
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(session.run(None, {"x": x})[0], np.exp(x), 5e-16, 5e-324)
