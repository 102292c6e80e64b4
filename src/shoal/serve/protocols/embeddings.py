"""OpenAI's embeddings."""

import base64
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import msgspec
import pyarrow as pa
from numpy.typing import NDArray

from shoal.base.options import Options
from shoal.batching.windows import Window
from shoal.serve.exchange import Emit, Invocation, Refused, Reply
from shoal.serve.models.rows import RowScorer
from shoal.serve.models.served import ServedModel
from shoal.serve.protocols.parsing import ANY, Count, TokenId, parameters, read_object
from shoal.serve.protocols.truncation import reply_for
from shoal.tables.arrays import to_tensor
from shoal.tasks.text.options import TextOptions


class EmbeddingRequest(msgspec.Struct):
    input: str | list[str | TokenId | list[TokenId]]
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


async def embed(model: ServedModel, call: Invocation, emit: Emit) -> Reply:
    asked = parameters(read_object(call.body), EmbeddingRequest, {"user": ANY})
    binding, inputs = model.require("embed"), _inputs(asked)
    setup = binding.setup
    if setup.layout.splits_rows or setup.kept or setup.feeder.reads[1:]:
        message = f"{model.name!r} does not give one vector for one text"
        raise Refused(400, f"{message}; use /models/{model.name}/predict", "model")
    if asked.dimensions:
        binding = await model.varied(Options.of(TextOptions(dimensions=asked.dimensions)))
    form, column = asked.encoding_format, setup.feeder.reads[0].name
    work = RowScorer(
        model, binding, *_RENDERS[form], "ids" if isinstance(inputs[0], list) else "texts"
    )
    scored = await work.score([{column: each} for each in inputs], len(call.body))
    if 0 in scored.tokens:
        raise Refused(400, f"input {scored.tokens.index(0)} has no tokens", "input")
    data = [
        {"object": "embedding", "index": index, "embedding": vector}
        for index, vector in enumerate(scored.rows)
    ]
    for index in scored.cut:
        data[index]["truncated"] = True
    tokens = sum(scored.tokens)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return reply_for(scored, {"object": "list", "data": data, "model": model.name, "usage": usage})


def _inputs(asked: EmbeddingRequest) -> list[Any]:
    given = [asked.input] if isinstance(asked.input, str) else asked.input
    kinds = set(map(type, given))
    if len(kinds) != 1 or [] in given:
        message = "input must be a text, a list of token ids, or a list of either, and not empty"
        raise Refused(400, message, "input")
    return [given] if kinds == {int} else given


def _as_floats(vector: NDArray[Any]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(vector.tolist()))


def _as_base64(vector: NDArray[Any]) -> str:
    return base64.b64encode(vector.astype("<f4", copy=False).tobytes()).decode()


def _render(spell: Callable[[Any], Any], batch: pa.RecordBatch, window: Window) -> list[Any]:
    vectors = to_tensor(batch.column(0))
    assert vectors is not None
    return list(map(spell, vectors))


def _render_values(spell: Callable[[Any], Any], values: dict[str, Any]) -> list[Any]:
    return list(map(spell, values["embedding"]))


_RENDERS = {
    form: (partial(_render, spell), partial(_render_values, spell))
    for form, spell in (("float", _as_floats), ("base64", _as_base64))
}
