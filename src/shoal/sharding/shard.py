"""A member that takes its orders from a job, wherever it runs. Each order is a method."""

import logging
import queue
from functools import partial
from typing import Any

from shoal import group
from shoal.base.cache import Cache
from shoal.cluster import files
from shoal.cluster.endpoint import Send
from shoal.cluster.messages import Message, error_message
from shoal.errors import ModelError, ShoalError
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.boundary.maps import MapColumns
from shoal.runtime.devices import load_engine
from shoal.runtime.model import Model
from shoal.sharding.agreement import out_of_memory
from shoal.sharding.engine import ShardedEngine, ShardSettings
from shoal.sharding.messages import arrays_in, with_arrays


class Shard:
    def __init__(self, send: Send, host: str) -> None:
        self._send, self._host = send, host
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        # The job tells of losses itself, and an old warning would pass for this shard's last words.
        logging.getLogger("shoal").addHandler(logging.NullHandler())

    def receive(self, message: Message) -> None:
        self._inbox.put(message)

    def serve(self) -> None:
        while True:
            order = self._inbox.get()
            if order.kind != "file":  # Which is left over from a fetch that failed.
                answer = self._obey(order)
                answer.head["number"] = order["number"]
                self._send(answer)

    def _obey(self, order: Message) -> Message:
        try:
            answer: Message = getattr(self, f"_{order.kind}")(order)
        except group.Evicted:
            return Message("evicted")
        except MemoryError:
            return error_message("failed", out_of_memory())
        except ShoalError as error:
            return error_message("failed", error)
        return answer

    def _fetch(self, order: Message) -> Message:
        self._items = [files.Item(*item) for item in order["items"]]
        self._cache = Cache(order["cache_dir"])
        self._path, *_ = files.fetch(self._items, self._cache, self._send, self._inbox.get).values()
        return Message("done")

    def _create(self, order: Message) -> Message:
        self._group = group.create(self._host, secret=order["secret"])
        return Message("done", address=self._group.address)

    def _form(self, order: Message) -> Message:
        if hasattr(self, "_group"):
            self._group.update(min_size=order["size"])
        else:
            self._group = group.join(order["address"], secret=order["secret"])
        return Message("done", id=self._group.id)

    def _load(self, order: Message) -> Message:
        folder, device = self._cache.folder, order["device"]

        def load(segment: Any, threads: int) -> Model:
            return load_engine(segment, threads=threads, cache_dir=folder, device=device)

        settings = partial(ShardSettings, load, order["threads"], folder)
        self._engine = ShardedEngine(self._group, self._path, settings)
        if self._engine.info.digests != [item.digest for item in self._items]:
            raise ModelError("the model changed while the job was running", "run the job again")
        return Message("done", members=self._group.members)

    def _run(self, order: Message) -> Message:
        [feed] = self._feeds(order)
        _, results = self._engine.run_core(feed, order["outputs"])
        return with_arrays("done", results, members=self._group.members)

    def _is_tuned(self, order: Message) -> Message:
        is_tuned = self._engine.is_tuned(*self._feeds(order))
        return Message("done", is_tuned=is_tuned, members=self._group.members)

    def _tune(self, order: Message) -> Message:
        self._engine.tune(self._feeds(order), order["budget"])
        return Message("done", members=self._group.members)

    def _feeds(self, order: Message) -> list[Feed]:
        """The job has turned maps into columns."""
        remaining, maps = iter(arrays_in(order)), self._engine.info.edges.inputs
        feeds = [{name: next(remaining) for name in names} for names in order["inputs"]]
        return [{k: MapColumns((), x) if k in maps else x for k, x in f.items()} for f in feeds]
