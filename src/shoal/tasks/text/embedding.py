"""Makes one vector a row from a model's outputs, by the steps of an `Embedding`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.errors import DataError, InputError
from shoal.ir.attributes import LONGEST_SUM
from shoal.tables.source import listed
from shoal.tasks.outputs.activations import ACTIVATIONS
from shoal.tasks.outputs.results import ResultColumn, unit_length
from shoal.tasks.text.recipe import TOKEN_VECTORS, Embedding, Layer, TextRecipe

Vectors = NDArray[Any]
Step = Callable[[Vectors], Vectors]

_LAYER_NORM_EPSILON = 1e-5
_SAFETENSORS_TYPES = {"F32": "<f4", "F16": "<f2", "F64": "<f8"}


def _sum(tokens: Vectors) -> Any:
    return np.add.reduce(tokens, 1, np.float64 if tokens.shape[1] > LONGEST_SUM else np.float32)


def _weighted_mean(tokens: Vectors, skipped: int) -> Any:
    weights = np.arange(tokens.shape[1], dtype=np.float32) + (1 + skipped)
    return _sum(tokens * weights[:, None]) / weights.sum()


# Each takes [rows, tokens, width], without any tokens at the start that are `skipped`.
_POOLS: dict[str, Callable[[Vectors, int], Any]] = {
    "mean": lambda tokens, _: _sum(tokens) / tokens.shape[1],
    "cls": lambda tokens, _: tokens[:, 0],
    "max": lambda tokens, _: tokens.max(axis=1),
    "last": lambda tokens, _: tokens[:, -1],
    "scaled sum": lambda tokens, _: _sum(tokens) / math.sqrt(tokens.shape[1]),
    "weighted mean": _weighted_mean,
}


def is_token_vectors(result: ResultColumn) -> bool:
    return result.per_token and len(result.sizes) == 2 and result.dtype.kind == "f"


def choose_output(
    results: list[ResultColumn], recipe: TextRecipe, note: Callable[[str], None]
) -> ResultColumn:
    """The one that the embedding is made from."""
    embedding, names = recipe.embedding, listed([result.name for result in results])
    tokens = list(filter(is_token_vectors, results))
    if embedding.pools:
        if not tokens:
            raise InputError(
                f"{embedding.pools[0]} pooling needs a vector for each token, "
                "and the model gives none",
                hint=f"leave out --pool, or give --task raw, to write its outputs: {names}",
            )
        chosen = min(tokens, key=lambda r: (r.name not in TOKEN_VECTORS, "logits" in r.name))
        if len(results) > 1:
            note(f"pooling the output {chosen.name!r}")
        return chosen
    vectors = [r for r in results if len(r.sizes) == 1 and r.dtype.kind == "f" and not r.per_token]
    own = [each for each in vectors if each.name == recipe.own_vector]
    if not own and (tokens or len(vectors) != 1):
        raise InputError(
            f"the model's files do not say how to make one vector a row from its outputs: {names}",
            hint="choose with --pool, such as --pool mean, or name such an output with --outputs",
        )
    return (own or vectors)[0]


def embedded(output: ResultColumn, width: int, embedding: Embedding, skipped: int) -> ResultColumn:
    """The column, from an output of this `width`. The first `skipped` tokens are not pooled."""
    width *= len(embedding.pools) or 1
    steps = []
    for layer in embedding.layers:
        step, width = _step(layer, width)
        steps.append(step)
    if (embedding.dimensions or 0) > width:
        raise InputError(
            f"--dimensions is {embedding.dimensions}, but the model's vectors have {width}",
            hint="give a smaller number, or leave it out",
        )
    width = embedding.dimensions or width

    def finish(vectors: Vectors) -> Vectors:
        vectors = vectors.astype(np.float32, copy=False)
        for step in steps:
            vectors = step(vectors)
        return vectors[:, :width]

    def pool(tokens: Vectors) -> Vectors:
        start = min(skipped, tokens.shape[1] - 1)
        pooled = [_POOLS[name](tokens[:, start:], start) for name in embedding.pools]
        return finish(np.concatenate(pooled, axis=1) if pooled[1:] else pooled[0])

    result = ResultColumn("embedding", output.output, np.dtype(np.float32), (width,))
    result = replace(result, normalize=bool(embedding.normalize), fixed=embedding.is_fixed)
    if embedding.pools:
        return replace(result, pool=pool)
    return replace(result, derive=lambda tensor, rows: finish(output.by_rows(tensor, rows)))


def normalized(results: list[ResultColumn]) -> list[ResultColumn]:
    vectors = [r.dtype.kind == "f" and len(r.sizes) > r.per_token for r in results]
    if not any(vectors):
        raise InputError("the model gives no vectors to normalize", hint="leave out --normalize")
    return [replace(r, normalize=vector) for r, vector in zip(results, vectors, strict=True)]


def _step(layer: Layer, width: int) -> tuple[Step, int]:
    """What the layer does to vectors of this width, and the width of its own."""
    if layer.weights is None:
        return unit_length, width
    is_dense, tensors = layer.kind == "dense", _read_weights(layer.weights)
    owner = "linear" if is_dense else "norm"
    weight = tensors.get(f"{owner}.weight", np.zeros(0))
    bias = tensors.get(f"{owner}.bias", np.zeros(weight.shape[:1], np.float32))
    takes = weight.shape[1:] if is_dense else weight.shape
    if takes != (width,) or bias.shape != weight.shape[:1]:
        raise DataError(
            f"{layer.weights} does not hold a {layer.kind} layer for vectors of {width} values",
            hint="check that the ONNX file is an export of this model, or fetch it again",
        )
    if is_dense:
        return partial(_dense, weight, bias, ACTIVATIONS[layer.activation]), len(weight)
    return partial(_layer_norm, weight, bias), width


def _dense(weight: Vectors, bias: Vectors, activation: Step, x: Vectors) -> Vectors:
    # Unlike BLAS, this starts no threads to fight the model's, and gives a row one answer.
    return activation(np.einsum("ri,oi->ro", x, weight) + bias)


def _layer_norm(weight: Vectors, bias: Vectors, x: Vectors) -> Any:
    spread = np.sqrt(x.var(axis=1, keepdims=True) + _LAYER_NORM_EPSILON)
    return (x - x.mean(axis=1, keepdims=True)) / spread * weight + bias


def _read_weights(path: Path) -> dict[str, Vectors]:
    import ml_dtypes
    import safetensors

    types: dict[str, Any] = {**_SAFETENSORS_TYPES, "BF16": ml_dtypes.bfloat16}
    try:
        return {
            name: np.frombuffer(x["data"], types[x["dtype"]]).reshape(x["shape"]).astype(np.float32)
            for name, x in safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
        }
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise DataError(
            f"cannot read weights from {path}: {error}", hint="fetch the file again"
        ) from error
