"""The functions that turn a model's last numbers into scores or vectors, under PyTorch's names."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Activation = Callable[[NDArray[Any]], NDArray[Any]]


def softmax(x: NDArray[Any]) -> NDArray[Any]:
    powers: NDArray[Any] = np.exp(x - x.max(axis=1, keepdims=True))
    powers /= powers.sum(axis=1, keepdims=True)
    return powers


def sigmoid(x: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu(x: NDArray[Any]) -> NDArray[Any]:
    erf = np.vectorize(math.erf, otypes=[np.float32])
    return np.asarray(x * (1 + erf(x / math.sqrt(2))) / 2)


ACTIVATIONS: dict[str, Activation] = {
    "Identity": np.asarray,
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "Softmax": softmax,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": _gelu,
    "SiLU": lambda x: x * sigmoid(x),
}
