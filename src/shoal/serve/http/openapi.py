"""The OpenAPI document, from the same tables and types that read the requests."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

import shoal
from shoal.serve.exchange import JSON
from shoal.serve.protocols.endpoints import ENDPOINTS
from shoal.serve.protocols.predict import ARROW, CSV

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_OTHER_BODIES = {
    "tensors": ["application/octet-stream"],
    "table": [CSV, ARROW, "image/*", "audio/*"],
}
_RESPONSES = {
    "200": "The answer",
    "400": "The request is wrong, or asks for what is not implemented",
    "401": "The API key is wrong or missing",
    "404": "There is no such model",
    "413": "The request is past a limit",
    "429": "The queue is full",
    "503": "The models are not ready",
}


class Described(NamedTuple):
    """A route that is only read."""

    path: str
    summary: str
    is_open: bool


def openapi(views: Sequence[Described], *, has_key: bool) -> dict[str, Any]:
    requests = [endpoint.request for endpoint in ENDPOINTS.values()]
    schemas, named = msgspec.json.schema_components(
        requests, ref_template="#/components/schemas/{name}"
    )
    named["TranscriptionRequest"]["properties"]["file"] = _BINARY["schema"]
    paths = {}
    for endpoint, schema in zip(ENDPOINTS.values(), schemas, strict=True):
        content = {"multipart/form-data" if endpoint.body == "form" else JSON: {"schema": schema}}
        content |= dict.fromkeys(_OTHER_BODIES.get(endpoint.body, ()), _BINARY)
        body = {"requestBody": {"required": True, "content": content}}
        for path in endpoint.paths:
            paths[path] = {"post": _operation(path, endpoint.summary, list(_RESPONSES)) | body}
    for view in views:
        path = view.path.replace(":path", "")
        security: dict[str, Any] = {"security": []} if view.is_open else {}
        paths[path] = {"get": _operation(path, view.summary, ["200"]) | security}
    return {
        "openapi": "3.1.0",
        "info": {"title": "shoal", "version": shoal.__version__},
        "paths": paths,
        "components": {
            "schemas": named,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}] if has_key else [],
    }


def _operation(path: str, summary: str, statuses: list[str]) -> dict[str, Any]:
    model = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    return {
        "summary": summary,
        "parameters": [model] if "{model}" in path else [],
        "responses": {status: {"description": _RESPONSES[status]} for status in statuses},
    }
