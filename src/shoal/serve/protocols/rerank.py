"""Reranking, in the shape that Cohere and Jina share."""

import math
from typing import Any

import msgspec
import pyarrow as pa

from shoal.base.options import Options
from shoal.batching.windows import Window
from shoal.serve.exchange import Emit, Invocation, Refused, Reply
from shoal.serve.models.rows import RowScorer
from shoal.serve.models.served import ServedModel
from shoal.serve.protocols.parsing import ANY, Count, parameters, read_object
from shoal.serve.protocols.truncation import reply_for
from shoal.tasks.options import TaskOptions
from shoal.tasks.text.options import TextOptions

_AS_RERANKER = Options.of(TaskOptions("rerank"), TextOptions(text=("query", "document")))
_INERT = {"priority": ANY, "rank_fields": ["text"], "max_chunks_per_doc": 1, "truncation": True}


class Document(msgspec.Struct):
    text: str


class RerankRequest(msgspec.Struct):
    query: str
    documents: list[str | Document]
    model: str = ""
    top_n: Count | None = None
    return_documents: bool = True
    max_tokens_per_doc: Count | None = None


async def rerank(model: ServedModel, call: Invocation, emit: Emit) -> Reply:
    given = read_object(call.body)
    asked = parameters(given, RerankRequest, _INERT)
    # Many a cross-encoder's files call it a classifier.
    is_unmarked = model.task == "classify" and TaskOptions not in model.options
    binding = await model.varied(_AS_RERANKER) if is_unmarked else model.require("rerank")
    setup = binding.setup
    if setup.kept or setup.layout.results[0].sizes:
        message = f"{model.name!r} does not give just one score for a pair"
        raise Refused(400, f"{message}; use /models/{model.name}/predict", "model")
    if (asked.max_tokens_per_doc or math.inf) < (most := setup.task.most_tokens):
        message = f"max_tokens_per_doc is not implemented below the model's own {most} for a pair"
        raise Refused(400, message, "max_tokens_per_doc")
    texts = [each if isinstance(each, str) else each.text for each in asked.documents]
    # The query is repeated in every pair.
    if (size := len(call.body) + len(asked.query) * len(texts)) > 2 * model.limits.body:
        raise Refused(413, "the query is too long for so many documents")
    first, second = (field.name for field in setup.feeder.reads)
    records = [{first: asked.query, second: text} for text in texts]
    scored = await RowScorer(model, binding, _scores).score(records, size)
    results, cut = [], set(scored.cut)
    for index in sorted(range(len(texts)), key=lambda at: -scored.rows[at])[: asked.top_n]:
        result = {"index": index, "relevance_score": scored.rows[index]}
        if asked.return_documents:
            document = given["documents"][index]
            result["document"] = {"text": document} if isinstance(document, str) else document
        results.append(result | ({"truncated": True} if index in cut else {}))
    tokens = sum(scored.tokens)
    content = {
        "id": f"{call.number:x}",
        "model": model.name,
        "results": results,
        "usage": {"total_tokens": tokens},
        "meta": {"tokens": {"input_tokens": tokens}},
    }
    return reply_for(scored, content)


def _scores(batch: pa.RecordBatch, window: Window) -> list[Any]:
    return [math.nan if score is None else score for score in batch.column(0).to_pylist()]
