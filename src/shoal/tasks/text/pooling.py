"""Makes one vector a row from those of its tokens, and scales vectors to length 1."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.errors import InputError
from shoal.ir.attributes import LONGEST_SUM
from shoal.tasks.results import Result

EMBEDDING = "embedding"
_TOKEN_VECTORS = ("last_hidden_state", "token_embeddings", "sequence_output")


def _mean(vectors: NDArray[Any]) -> Any:
    is_long = vectors.shape[1] > LONGEST_SUM
    return vectors.mean(axis=1, dtype=np.float64 if is_long else np.float32)


_POOLS = {"mean": _mean, "cls": lambda vectors: vectors[:, 0]}


def is_token_vectors(result: Result) -> bool:
    return result.per_token and len(result.sizes) == 2 and result.dtype.kind == "f"


def pooled(results: list[Result], pool: str, note: Callable[[str], None]) -> Result:
    candidates = list(filter(is_token_vectors, results))
    if not candidates:
        names = ", ".join(repr(result.name) for result in results)
        raise InputError(
            f"--pool {pool} needs a vector for each token, and the model gives none",
            hint=f"leave out --pool to write its outputs as they are: {names}",
        )
    chosen = min(candidates, key=lambda r: (r.name not in _TOKEN_VECTORS, "logits" in r.name))
    if len(results) > 1:
        note(f"pooling the output {chosen.name!r}")
    return Result(EMBEDDING, chosen.name, np.dtype(np.float32), chosen.sizes[1:], pool=_POOLS[pool])


def normalized(results: list[Result]) -> list[Result]:
    vectors = [r.dtype.kind == "f" and len(r.sizes) > r.per_token for r in results]
    if not any(vectors):
        raise InputError("the model gives no vectors to normalize", hint="leave out --normalize")
    return [replace(r, normalize=vector) for r, vector in zip(results, vectors, strict=True)]
