"""Small networks with what ResNet and BERT have, and sessions that may not fall back quietly."""

import numpy as np
from plan.support import Case

import shoal

STRICT = "error::RuntimeWarning"


def on_gpu(model, **settings):
    return shoal.InferenceSession(model, device="cuda", threads=1, **settings)


def dense():
    c = Case()
    return c, c.giving(c.Relu(c.Add(c.MatMul(c.given("n", 16), c.normal(16, 24)), c.normal(24))))


def convolutional():
    c = Case()

    def conv(x, features, channels, taps, **attributes):
        weights = c.normal(channels * taps * taps, features).T.reshape(features, -1, taps, taps)
        return c.Conv(x, weights, c.normal(features), **attributes)

    x = c.Relu(conv(c.given("n", 3, 12, 10), 8, 3, 3, strides=[2, 2], pads=[1] * 4))
    x = c.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)
    y = c.Relu(conv(x, 16, 8, 3, pads=[1] * 4))
    x = c.Relu(c.Add(conv(y, 8, 16, 1), x))
    return c, c.giving(c.MatMul(c.Flatten(c.GlobalAveragePool(x)), c.normal(8, 24)))


def transformer():
    c = Case()
    ids, mask = (
        c.given("n", "s", dtype="int64", values=range(20)),
        c.given("n", "s", values=[0, 1, 1]),
    )
    x = c.LayerNormalization(c.Gather(c.normal(20, 16), ids), np.ones(16), np.zeros(16))

    def heads(perm):
        y = c.Add(c.MatMul(x, c.normal(16, 16)), c.normal(16))
        return c.Transpose(c.Reshape(y, [0, 0, 2, 8]), perm=perm)

    scores = c.Div(c.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 8**0.5)
    hidden = c.Mul(c.Sub(1.0, c.Unsqueeze(mask, [1, 2])), float(np.finfo(np.float32).min))
    y = c.MatMul(c.Softmax(c.Add(scores, hidden)), heads([0, 2, 1, 3]))
    y = c.Reshape(c.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 16])
    y = c.Add(c.Gelu(c.MatMul(y, c.normal(16, 16))), x)
    return c, c.giving(c.LayerNormalization(y, np.ones(16), np.zeros(16)))


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
