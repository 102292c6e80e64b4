"""Finds models by their names, and answers all that needs none to run."""

import base64
import hashlib
import re
import time
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import msgspec

import shoal
from shoal.serve.exchange import Card, Refused, Reply, ServingBackend
from shoal.serve.http.metrics import Metrics
from shoal.serve.http.openapi import Described, openapi
from shoal.serve.protocols.endpoints import ENDPOINTS, MODEL_PATHS
from shoal.serve.settings import ServerSettings, repository_of
from shoal.tables.source import brief, listed


class InfoRoute(NamedTuple):
    """`show` is given the model in the path, if there is one. One that `is_open` needs no key."""

    path: str
    summary: str
    show: Callable[[Any], Reply]
    is_open: bool = False


class Catalog:
    def __init__(
        self, settings: ServerSettings, backend: ServingBackend, metrics: Metrics, *, has_key: bool
    ) -> None:
        self._backend, self._created = backend, int(time.time())
        self._names = {repository_of(model) or name: name for name, model in settings.models}
        self._names |= {name: name for name, _ in settings.models}
        self.views = [
            InfoRoute("/", "A page to try the models on", lambda _: _page(), is_open=True),
            InfoRoute("/health", "200 once every model is ready", self._health, is_open=True),
            InfoRoute("/v2/health/ready", "The same as /health", self._health, is_open=True),
            InfoRoute("/v2/health/live", "200 at once", lambda _: _json(live=True), is_open=True),
            InfoRoute("/metrics", "Metrics for Prometheus", lambda _: metrics.reply()),
            InfoRoute("/models", "The models, each with an example", self._examples),
            InfoRoute("/v1/models", "The models, for OpenAI's clients", self._openai_models),
            InfoRoute("/v1/models/{model:path}", "One of them", lambda x: _json(**self._openai(x))),
            InfoRoute("/v2", "The server's metadata", self._server),
        ]
        for path in MODEL_PATHS:
            self.views += [
                InfoRoute(path, "A model's inputs and outputs", self._metadata),
                InfoRoute(f"{path}/config", "The same, in Triton's terms", self._config),
                InfoRoute(f"{path}/ready", "200 once it is ready", self._health),
            ]
        described = [Described(view.path, view.summary, view.is_open) for view in self.views]
        document = cache(lambda _: _json(**openapi(described, has_key=has_key)))
        self.views.append(InfoRoute("/openapi.json", "", document, is_open=True))

    def require_started(self) -> None:
        if not self._backend.has_started:
            raise Refused(503, "the models are still loading")

    def find(self, name: str) -> str:
        if name not in self._names:
            known = listed(list(dict.fromkeys(self._names.values())), 20)
            message = f"there is no model {brief(name)}; this server has {known}"
            raise Refused(404, message, "model", "model_not_found")
        return self._names[name]

    def only(self, task: str) -> str:
        names = [name for name, card in self._backend.cards.items() if card["task"] == task]
        if len(names) != 1:
            raise Refused(400, f"name a model whose task is {task}", "model")
        return names[0]

    def _card(self, name: str) -> Card:
        name = self.find(name)
        self.require_started()
        return self._backend.cards[name]

    def _health(self, name: str | None) -> Reply:
        named = {"name": self.find(name)} if name else {}
        if not self._backend.is_ready:
            raise Refused(503, "the models are not ready")
        return _json(ready=True, **named)

    def _examples(self, _: None) -> Reply:
        self.require_started()
        cards = self._backend.cards.values()
        paths = {name: endpoint.paths[0] for name, endpoint in ENDPOINTS.items()}
        return _json(models=[x | {"path": paths[x["example"]["endpoint"]]} for x in cards])

    def _openai_models(self, _: None) -> Reply:
        return _json(
            object="list", data=list(map(self._openai, dict.fromkeys(self._names.values())))
        )

    def _openai(self, name: str) -> dict[str, Any]:
        return {
            "id": self.find(name),
            "object": "model",
            "created": self._created,
            "owned_by": "shoal",
        }

    def _server(self, _: None) -> Reply:
        return _json(name="shoal", version=shoal.__version__, extensions=["binary_tensor_data"])

    def _metadata(self, name: str) -> Reply:
        own = {key: self._card(name)[key] for key in ("name", "inputs", "outputs")}
        return _json(**own, versions=["1"], platform="onnx_onnxv1")

    def _config(self, name: str) -> Reply:
        def tensor(given: dict[str, Any]) -> dict[str, Any]:
            kind = given["datatype"].replace("BYTES", "STRING") or "INVALID"
            return {"name": given["name"], "data_type": f"TYPE_{kind}", "dims": given["shape"]}

        card = self._card(name)
        inputs, outputs = ([tensor(each) for each in card[key]] for key in ("inputs", "outputs"))
        own = {"name": card["name"], "platform": "onnx_onnxv1", "max_batch_size": 0}
        return _json(**own, input=inputs, output=outputs)


def _json(**content: object) -> Reply:
    return Reply(msgspec.json.encode(content))


@cache
def _page() -> Reply:
    """The browser is told to run its one script, and to load nothing."""
    page = files(__package__).joinpath("page.html").read_bytes()
    [script] = re.findall(rb"<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; frame-ancestors 'none'"
    )
    return Reply(page, "text/html; charset=utf-8", headers={"content-security-policy": policy})
