"""The backend that has the models in this process."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import msgspec

from shoal.serve.exchange import JSON, Card, Emit, Invocation, Refused, Reply, as_refusal
from shoal.serve.models.cards import card_of
from shoal.serve.models.options import jobs_of
from shoal.serve.models.served import ServedModel
from shoal.serve.protocols.endpoints import ENDPOINTS
from shoal.serve.settings import ServerSettings

# Is told a model's name, and the rows of a batch. Any thread may call it.
Watch = Callable[[str, int], None]


class Service:
    def __init__(self, settings: ServerSettings, note: Callable[[str], None], watch: Watch) -> None:
        self._settings, self._note, self._watch = settings, note, watch
        self._models: dict[str, ServedModel] = {}
        self.cards: dict[str, Card] = {}
        self.has_started = False

    @property
    def is_ready(self) -> bool:
        return self.has_started

    async def start(self) -> None:
        # A daemon, so that a signal need not wait for a download.
        loading = Future[None]()
        threading.Thread(target=self._load, args=[loading], daemon=True).start()
        await asyncio.wrap_future(loading)
        for name, model in self._models.items():
            await self._warm(model)
            model.begin(partial(self._watch, name))
        self.has_started = True

    async def answer(self, call: Invocation, emit: Emit) -> Reply:
        endpoint = ENDPOINTS[call.endpoint]
        try:
            return await endpoint.handler(self._models[call.model], call, emit)
        except Exception as error:
            refusal = as_refusal(error)
            message = endpoint.reworded(refusal.message)
            raise Refused(refusal.status, message, refusal.param, refusal.code) from None

    async def close(self) -> None:
        for model in list(self._models.values()):
            await asyncio.to_thread(model.close)

    def _load(self, loading: Future[None]) -> None:
        loading.set_running_or_notify_cancel()
        try:
            for name, job in jobs_of(self._settings).items():
                model = ServedModel(name, job, self._settings.limits, self._note)
                self._models[name], self.cards[name] = model, card_of(model)
        except Exception as error:
            loading.set_exception(error)
        else:
            loading.set_result(None)

    async def _warm(self, model: ServedModel) -> None:
        """Its example, alone and in company. Some models refuse any row that is made up."""
        example = self.cards[model.name]["example"]
        body = msgspec.json.encode(example["body"])
        call = Invocation(example["endpoint"], model.name, body, {"content-type": JSON})
        with suppress(Refused):
            await self.answer(call, lambda _: None)
            if model.can_gather:
                await asyncio.gather(*(self.answer(call, lambda _: None) for _ in range(4)))
