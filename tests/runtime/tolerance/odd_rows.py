"""A family of models, ordinary rows for them, and the kinds of rare row that rounding ruins.

Feature 0 is always 20 and has tiny weights, and feature 1 has none. Features 2 and 3 have opposite
weights. Feature 4 drives one hidden unit alone, whose own weights are tiny.
"""

import numpy as np
from encoders import Builder

WIDTH = 32
IMAGE, TOKENS = (12, 12), (9,)


def first_weights(b, taps=()):
    weights = b.random.standard_normal((*taps, WIDTH, WIDTH)) / np.sqrt(WIDTH * np.prod(taps))
    weights[..., 0, :] *= 1e-4
    weights[..., 1, :], weights[..., 3, :], weights[..., 4, 1:] = 0, -weights[..., 2, :], 0
    return weights


def hidden_weights(b, columns=WIDTH):
    weights = b.normal(WIDTH, columns)
    weights[0] *= 1e-4
    return weights


def perceptron(b, activation="Relu", rows="rows", columns=WIDTH):
    x = b.MatMul(b.input("x", [rows, WIDTH]), first_weights(b))
    x = b.MatMul(getattr(b, activation)(x), hidden_weights(b))
    return b.MatMul(getattr(b, activation)(x), b.normal(WIDTH, columns))


def centred(b):
    """Its bias cancels the mean row, and a norm magnifies whatever is left."""
    weights = first_weights(b)
    x = b.Add(b.MatMul(b.input("x", ["rows", WIDTH]), weights), -weights.sum(0))
    return b.MatMul(b.LayerNormalization(x, np.ones(WIDTH), epsilon=1e-12), hidden_weights(b))


def tokens(b):
    """It attends, and then reads its first token alone."""
    x = b.MatMul(b.input("x", ["rows", "length", WIDTH]), first_weights(b))
    x = b.LayerNormalization(b.MatMul(x, hidden_weights(b)), np.ones(WIDTH), epsilon=1e-12)
    scores = b.MatMul(x, b.Transpose(b.MatMul(x, b.normal(WIDTH, WIDTH) / 6), perm=[0, 2, 1]))
    return b.Gather(b.Add(b.MatMul(b.Softmax(scores), x), x), 0, axis=1)


def convolutions(b, **attributes):
    x = b.Transpose(b.input("x", ["rows", *IMAGE, WIDTH]), perm=[0, 3, 1, 2])
    filters = first_weights(b, (3, 3)).transpose(3, 2, 0, 1)[
        :, : WIDTH // attributes.get("group", 1)
    ]
    x = b.Relu(b.Conv(x, filters, pads=[1] * 4, **attributes))
    return b.Conv(x, hidden_weights(b).T[:, :, None, None])


def beside_the_mean(b):
    """No proof keeps these rows apart, though they hardly mix."""
    y = perceptron(b)
    return b.Add(y, b.Mul(b.ReduceMin(b.Abs(y), [0]), 1e-12))


# Each has the axes between a row and its features.
FAMILY = {
    "relu": (perceptron, ()),
    "tanh": (lambda b: perceptron(b, "Tanh"), ()),
    "softmax": (lambda b: b.Softmax(perceptron(b, columns=10)), ()),
    "centred": (centred, ()),
    "partly compiled": (lambda b: b.Asinh(perceptron(b, "Asinh")), ()),
    "mixing": (beside_the_mean, ()),
    "tokens": (tokens, TOKENS),
    "winograd": (convolutions, IMAGE),
    "grouped": (lambda b: convolutions(b, group=2, strides=[2, 2]), IMAGE),
}


def member(name, seed=0):
    b = Builder(seed=seed)
    return b.model(y=FAMILY[name][0](b))


def ordinary(name, count, seed=0):
    x = np.random.default_rng(seed).standard_normal((count, *FAMILY[name][1], WIDTH), np.float32)
    x[..., 0] = 20
    return x


def odd(name, seed=0):
    """Each kind at each strength: in all of a row's tokens or pixels, and in its first alone."""
    rows = []
    for strength in 10 ** np.arange(0.5, 6.1, 0.5):
        x = ordinary(name, 9, seed := seed + 1)
        x[0, ..., 1:] /= strength
        x[1, ..., 0] *= strength
        x[2, ..., 1] = strength
        x[3, ..., 2:4] += min(strength, 300)  # Beyond that, float32 itself would show.
        x[4, ..., 4] = np.sign(x[4, ..., 4]) * min(strength, 1e3)
        x[5] /= strength
        x[6] *= min(strength, 100)
        x[7] = 1 + x[7] / min(strength, 300)
        x[8, ..., 2:] /= min(strength, 300)
        x[8, ..., 2:4] += 1
        rows.append(x)
        if x.ndim > 2:
            first = (slice(None), *[0] * (x.ndim - 2))
            rows.append(ordinary(name, len(x), seed))
            rows[-1][first] = x[first]
    return np.concatenate(rows)
