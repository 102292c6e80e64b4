"""The endpoints that run a model, and how each protocol spells an error."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from shoal.serve.exchange import Emit, Invocation, Refused, Reply
from shoal.serve.models.served import ServedModel
from shoal.serve.protocols.completions import ChatRequest, CompletionRequest, chat, complete
from shoal.serve.protocols.embeddings import EmbeddingRequest, embed
from shoal.serve.protocols.inference import InferenceRequest, infer
from shoal.serve.protocols.predict import predict
from shoal.serve.protocols.rerank import RerankRequest, rerank
from shoal.serve.protocols.transcriptions import TranscriptionRequest, transcribe

# Each route of the Open Inference Protocol may name a version, of which there is one.
MODEL_PATHS = ("/v2/models/{model}", "/v2/models/{model}/versions/1")
_FLAG = re.compile(r"(?<!\S)(?<!curl )--[a-z-]+")
# The parameters that stand for flags of a job's.
_PARAMETERS = {
    "--dimensions": "dimensions",
    "--language": "language",
    "--max-new-tokens": "max_tokens",
    "--min-new-tokens": "min_tokens",
    "--schema": "response_format",
    "--stop": "stop",
}


@dataclass(frozen=True)
class Endpoint:
    """A request that names no model gets the only one whose task is this `task`."""

    summary: str
    paths: tuple[str, ...]
    handler: Callable[[ServedModel, Invocation, Emit], Awaitable[Reply]]
    request: Any
    task: str = ""
    body: Literal["json", "form", "tensors", "table"] = "json"

    def reworded(self, message: str) -> str:
        """A task's errors name flags, where a client has only this request's parameters."""
        own = getattr(self.request, "__struct_fields__", ())
        names = {flag: name for flag, name in _PARAMETERS.items() if name in own}
        message = _FLAG.sub(lambda flag: names.get(flag[0], flag[0]), message)
        return f"{message} (flags are for `shoal serve`)" if _FLAG.search(message) else message


ENDPOINTS = {
    "predict": Endpoint(
        "Run rows as a job would",
        ("/models/{model}/predict",),
        predict,
        list[dict[str, Any]],
        body="table",
    ),
    "embeddings": Endpoint("Embed texts", ("/v1/embeddings",), embed, EmbeddingRequest, "embed"),
    "infer": Endpoint(
        "Run the graph on tensors",
        tuple(f"{path}/infer" for path in MODEL_PATHS),
        infer,
        InferenceRequest,
        body="tensors",
    ),
    "rerank": Endpoint(
        "Rank documents for a query", ("/v1/rerank", "/v2/rerank"), rerank, RerankRequest, "rerank"
    ),
    "chat": Endpoint("Answer a chat", ("/v1/chat/completions",), chat, ChatRequest, "generate"),
    "completions": Endpoint(
        "Continue a text", ("/v1/completions",), complete, CompletionRequest, "generate"
    ),
    "transcriptions": Endpoint(
        "Transcribe a recording",
        ("/v1/audio/transcriptions",),
        transcribe,
        TranscriptionRequest,
        "transcribe",
        "form",
    ),
}


def error_content(path: str, error: Refused) -> dict[str, Any]:
    if path.endswith("/rerank") and "/models/" not in path:  # Cohere's key, and Jina's.
        return {"message": error.message, "detail": error.message}
    if not path.startswith("/v1/"):
        return {"error": error.message}
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    kind = "server_error" if error.status >= 500 else kind
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }
