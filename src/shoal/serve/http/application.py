"""The ASGI application: routes, and the way of a request from its first byte to its last."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from urllib.parse import parse_qsl

import msgspec
from starlette.exceptions import HTTPException
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from shoal.base.recent import Recent
from shoal.serve.exchange import Invocation, Refused, Reply, ServingBackend, as_refusal
from shoal.serve.garbage_collector import GarbageCollector
from shoal.serve.http.access import AccessControl
from shoal.serve.http.catalog import Catalog, InfoRoute
from shoal.serve.http.conversation import Conversation, Memory
from shoal.serve.http.metrics import Metrics
from shoal.serve.http.watchdog import Watchdog
from shoal.serve.protocols.completions import event
from shoal.serve.protocols.endpoints import ENDPOINTS, error_content
from shoal.serve.protocols.parsing import check_json, not_implemented, read_form
from shoal.serve.service import Service
from shoal.serve.settings import ServerSettings
from shoal.serve.workers.dispatcher import Dispatcher
from shoal.tables.source import brief

_EXTRA_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}
_LONG_BYTES = 256 << 10


class _Named(msgspec.Struct):
    model: str | None = None


class _Target:
    """What a route leads to. Starlette would wrap a function in requests and responses."""

    def __init__(self, name: str, view: InfoRoute | None = None) -> None:
        self.name, self.view, self.is_open = name, view, bool(view and view.is_open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["shoal.target"] = self


class AsgiApplication:
    def __init__(
        self, settings: ServerSettings, access: AccessControl, note: Callable[[str], None]
    ) -> None:
        self._limits, self._access = settings.limits, access
        self._queued, self._garbage = Counter[str](), GarbageCollector()
        self._memory, self._watchdog = Memory(settings.limits.reply), Watchdog()
        self._metrics = metrics = Metrics([name for name, _ in settings.models], self._queued)
        self.backend: ServingBackend = (
            Dispatcher(settings, note, metrics.count_batch, metrics.count_lost_worker)
            if settings.job.workers
            else Service(settings, note, metrics.count_batch)
        )
        self._catalog = Catalog(settings, self.backend, metrics, has_key=access.has_key)
        routes = [
            Route(path, _Target(name), methods=["POST"])
            for name, endpoint in ENDPOINTS.items()
            for path in endpoint.paths
        ]
        routes += [Route(x.path, _Target("", x), methods=["GET"]) for x in self._catalog.views]
        self._router = Router(routes, redirect_slashes=False, lifespan=self._lifespan)
        self._routes = Recent[tuple[_Target, str | None]]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # So the router raises its errors, which each protocol spells its way.
        if scope["type"] != "http":
            await self._router(scope, receive, send)
            return
        start = time.perf_counter()
        talk = Conversation(scope, receive, send, self._memory, self._watchdog)
        call = Invocation("", "", b"", talk.headers, random.getrandbits(63))
        key = scope["method"], scope["path"], scope.get("root_path")
        try:
            try:
                self._access.check_sender(talk.headers, (scope.get("client") or [None])[0])
                if not (route := self._routes.get(key)):
                    route = self._routes.put(key, await self._route(scope, receive, send))
                if scope["query_string"] and not route[0].is_open:
                    _check_query(scope["query_string"])
                reply = await self._answer(*route, talk, call)
            except Exception as error:
                reply = _error_reply(scope, error, is_streaming=talk.is_streaming)
            if call.endpoint or reply.status in (401, 403):
                seconds = time.perf_counter() - start
                self._metrics.count_request(call.model, call.endpoint, reply, seconds)
            await talk.finish(reply)
        finally:
            talk.close()
            self._garbage.add(len(call.body))

    @asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        try:
            await self.backend.start()
            yield
        finally:
            await self.backend.close()

    async def _route(
        self, scope: Scope, receive: Receive, send: Send
    ) -> tuple[_Target, str | None]:
        """With the model that the path names."""
        await self._router(scope, receive, send)
        return scope["shoal.target"], scope["path_params"].get("model")

    async def _answer(
        self, target: _Target, named: str | None, talk: Conversation, call: Invocation
    ) -> Reply:
        """Fills in the call as it goes."""
        if not target.is_open:
            self._access.check_key(talk.headers)
        if target.view:
            return target.view.show(named)
        call.endpoint, endpoint = target.name, ENDPOINTS[target.name]
        self._catalog.require_started()
        if named:
            call.model = self._catalog.find(named)
            self._check_room(call.model)
        # A request has no place in the queue until it has all come, however long that takes.
        call.body = await talk.read(self._limits.body)
        if not named:
            named = await (
                _named_in_form(call) if endpoint.body == "form" else _named_in(call.body)
            )
            call.model = self._catalog.find(named) if named else self._catalog.only(endpoint.task)
        self._check_room(call.model)
        self._queued[call.model] += 1
        try:
            return await talk.while_there(self.backend.answer(call, talk.emit))
        finally:
            self._queued[call.model] -= 1

    def _check_room(self, model: str) -> None:
        if self._queued[model] >= self._limits.queue:
            message = f"the queue of {model!r} is full; try again shortly"
            raise Refused(429, message, code="rate_limit_exceeded")


def _check_query(query: bytes) -> None:
    """Azure's clients add their version to every address."""
    for name, _ in parse_qsl(query.decode("latin-1"), keep_blank_values=True):
        if name != "api-version":
            raise not_implemented(name, f"the parameter {brief(name)} in the address")


async def _named_in(body: bytes) -> str | None:
    if len(body) > _LONG_BYTES:
        await asyncio.to_thread(check_json, body)
    else:
        check_json(body)
    try:
        return msgspec.json.decode(body, type=_Named).model
    except (ValueError, msgspec.DecodeError) as error:
        raise Refused(400, f"the body is not a JSON object of parameters: {error}") from None


async def _named_in_form(call: Invocation) -> str | None:
    form = await read_form(call)
    await form.close()
    return name if isinstance(name := form.get("model"), str) else None


def _error_reply(scope: Scope, error: Exception, *, is_streaming: bool) -> Reply:
    if isinstance(error, HTTPException):
        message = f"{error.detail.lower()}; /openapi.json lists the paths and their methods"
        refusal, headers = Refused(error.status_code, message), {**(error.headers or {})}
    else:
        refusal = as_refusal(error)
        headers = _EXTRA_HEADERS.get(refusal.status, {})
    # A message may quote half of a surrogate pair.
    refusal.message = refusal.message.encode(errors="replace").decode()
    content = error_content(scope["path"].removeprefix(scope.get("root_path", "")), refusal)
    body = event(content) if is_streaming else msgspec.json.encode(content)
    return Reply(body, status=refusal.status, headers=headers)
