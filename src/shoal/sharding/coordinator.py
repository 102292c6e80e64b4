"""The shards of one job: starts them, gives them all each order, and notices who is gone.

Survivors mend their group by themselves. Only when none is left are new shards started.
"""

import itertools
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from shoal.base.plurals import counted
from shoal.cluster import files
from shoal.cluster.links import ChildLink, LinkLost
from shoal.cluster.messages import Message, error_in
from shoal.cluster.pool import ChildPool
from shoal.errors import InputError, ShoalError
from shoal.sharding.stored import StoredModel

# New sets of shards in a row that may be lost before they have answered an order.
_MOST_RESTARTS = 4
_TICK_SECONDS = 1.0


@dataclass
class _Order:
    message: Message
    given_to: list[int] = field(default_factory=list)
    answers: dict[int, Message] = field(default_factory=dict)


class Coordinator:
    """`launch` starts `size` shards. `settings` are those of the order to load."""

    def __init__(
        self,
        model: StoredModel,
        size: int,
        launch: Callable[[], Iterable[ChildLink]],
        cache_dir: str | None,
        settings: Mapping[str, Any],
        tell: Callable[[str], None],
    ) -> None:
        self._source, self._size, self._launch = model.original, size, launch
        self._items = files.model_items(self._source.path, list(model.external), model.digests)
        self._cache_dir, self._settings, self._tell = cache_dir, settings, tell
        self._pool = ChildPool()
        self._numbers = itertools.count()
        # Those for whose answer somebody may still ask.
        self._orders: WeakValueDictionary[int, _Order] = WeakValueDictionary()
        # Each shard's id in the group, once there is one.
        self._ids: dict[int, str] = {}
        self._is_loaded = False

    def order(self, message: Message) -> Callable[[], Message]:
        """Sets the shards to work, and returns what waits for their answer."""
        shards = self._pool.links if self._is_loaded else ()
        return partial(self._answer, self._give(_Order(message), shards))

    def close(self) -> None:
        self._ids, self._is_loaded = {}, False
        self._pool.close()

    def _answer(self, order: _Order) -> Message:
        losses = 0
        while not order.answers:
            try:
                if not self._is_loaded:
                    self._start()
                # The shards that were given the order may have been replaced since.
                if self._pool.links.keys().isdisjoint(order.given_to):
                    self._give(order, self._pool.links)
                self._listen()
            except LinkLost as loss:
                what = "the last shard" if self._is_loaded else "before the work began, a shard"
                self.close()
                if (losses := losses + 1) > _MOST_RESTARTS:
                    raise ShoalError(
                        f"the shards were lost {losses} times in a row; {what} {loss}",
                        hint="if they ran out of memory, use more machines with --ray; "
                        "the same command carries on from the rows that are done",
                    ) from None
                self._tell(f"{what} {loss}; starting {counted(self._size, 'new shard')}")
        return self._wait(order, count=1)[0]

    def _start(self) -> None:
        self.close()  # A start may have been interrupted.
        try:
            shards, secret = list(map(self._pool.add, self._launch())), secrets.token_hex()
            self._ask(shards, "fetch", items=self._items, cache_dir=self._cache_dir)
            [founded] = self._ask(shards[:1], "create", secret=secret)
            address = founded["address"]
            joined = self._ask(shards, "form", secret=secret, address=address, size=self._size)
            self._ids = {shard: answer["id"] for shard, answer in zip(shards, joined, strict=True)}
            self._wait(self._give(_Order(Message("load", **self._settings)), shards), count=1)
        except ShoalError as error:
            self.close()
            if isinstance(error, InputError):  # A job would look for the fault in a row.
                raise ShoalError(error.message, error.hint) from None
            raise
        self._is_loaded = True

    def _ask(self, shards: list[int], kind: str, **head: Any) -> list[Message]:
        """The answer of each of them."""
        return self._wait(self._give(_Order(Message(kind, **head)), shards), count=len(shards))

    def _give(self, order: _Order, shards: Iterable[int]) -> _Order:
        self._orders[order.message.head.setdefault("number", next(self._numbers))] = order
        order.given_to = list(shards)
        for shard in order.given_to:
            self._pool.send(shard, [order.message])
        return order

    def _wait(self, order: _Order, count: int) -> list[Message]:
        """At least `count` answers, by shard. In a group, all give the same one."""
        while True:
            for answer in order.answers.values():
                if answer.kind == "failed":
                    raise error_in(answer)
            if len(order.answers) >= count:
                return [order.answers[shard] for shard in sorted(order.answers)]
            self._listen()

    def _listen(self) -> None:
        """Raises `LinkLost` if the shards cannot go on."""
        for shard, message in self._pool.events(_TICK_SECONDS):
            if shard in self._pool.links:
                self._take(shard, message)
        for shard, link in list(self._pool.links.items()):
            if link.is_frozen():
                self._lose(shard, "was frozen")

    def _take(self, shard: int, message: Message) -> None:
        match message.kind:
            case "want":
                self._pool.send(shard, files.pieces(self._items, self._source))
            case "done" | "failed":
                if order := self._orders.get(message["number"]):
                    order.answers[shard] = message
                if members := message.head.get("members"):
                    for gone in [x for x in self._pool.links if self._ids[x] not in members]:
                        self._lose(gone, "was lost")
            case "evicted":
                self._lose(shard, "was cut off")
            case "crashed":
                self._lose(shard, message["cause"])
            case "refused":
                raise error_in(message)

    def _lose(self, shard: int, cause: str) -> None:
        self._pool.dismiss(shard)
        # Before there is a group, a loss cannot be mended.
        if not (self._ids and self._pool.links):
            raise LinkLost(cause)
        left = counted(len(self._pool.links), "shard")
        self._tell(f"a shard {cause}; going on with the model divided among {left}")
