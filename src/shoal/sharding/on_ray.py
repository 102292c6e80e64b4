"""Shards as Ray actors. Ray places them, and ends them if the job dies."""

import math
import time
from contextlib import suppress
from typing import Any

from shoal.sharding.links import Link, Lost

# A shard that is loading holds the GIL for seconds at a time. Its group notices a freeze sooner.
_FROZEN_SECONDS = 30.0


class ShoalShard:
    """Ray names the actor's process after this class."""

    def __init__(self) -> None:
        import ray

        from shoal.sharding.shard import Shard

        self._shard = Shard(ray.util.get_node_ip_address())

    def obey(self, order: bytes) -> bytes:
        return self._shard.obey(order)

    def answer(self) -> None:
        """Shows that the process runs."""


def threads_for(ray: Any, count: int) -> int:
    """An even share of the smallest node, for shards that are spread over all."""
    cpus = _cpus_by_node(ray) or [1]
    return max(1, min(cpus) // math.ceil(count / len(cpus)))


def _cpus_by_node(ray: Any) -> list[int]:
    alive = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [cpus for resources in alive if (cpus := int(resources.get("CPU", 0)))]


def actors(ray: Any, count: int, threads: int, device: str) -> list[Link]:
    """Shards are of use only all at once. So they reserve CPUs only if enough are free."""
    room = sum(cpus // threads for cpus in _cpus_by_node(ray))
    is_free = min(room, ray.available_resources().get("CPU", 0) // threads) >= count
    template = ray.remote(ShoalShard).options(
        num_cpus=threads if is_free else 0,
        num_gpus=int(device != "cpu"),
        max_concurrency=2,
        scheduling_strategy="SPREAD",
    )
    return [ShardActor(ray, template) for _ in range(count)]


class ShardActor(Link):
    def __init__(self, ray: Any, template: Any) -> None:
        self._ray, self._actor = ray, template.remote()
        self._is_killed = self._has_answered = False
        self._question: tuple[Any, float] | None = None
        super().__init__()

    def start(self) -> None:
        """Ray does that."""

    def call(self, order: bytes) -> bytes:
        try:
            reply = self._actor.obey.remote(order)
            while not self._is_killed:
                with suppress(self._ray.exceptions.GetTimeoutError):
                    answer: bytes = self._ray.get(reply, timeout=0.2)
                    self._has_answered = True
                    return answer
        except self._ray.exceptions.RayError as error:
            last_words = str(error).strip().rpartition("\n")[2]
            raise Lost(f"was lost by Ray: {last_words[:200]}") from error
        raise Lost("was ended")

    def kill(self) -> None:
        if not self._is_killed:
            self._is_killed = True
            with suppress(self._ray.exceptions.RayError):
                self._ray.kill(self._actor)

    def release(self) -> None:
        self.kill()

    def is_frozen(self) -> bool:
        if not self._has_answered:  # It may be waiting for room.
            return False
        if self._question is None or self._ray.wait([self._question[0]], timeout=0)[0]:
            self._question = self._actor.answer.remote(), time.monotonic()
        return time.monotonic() - self._question[1] > _FROZEN_SECONDS
