"""Starts a job's shards, on this machine or on Ray."""

import math
from collections.abc import Iterator
from typing import Any

from shoal.cluster.actor import actor_launcher, slots_by_node
from shoal.cluster.links import ChildLink, LinkLost
from shoal.cluster.process import Process

_ENTRY_POINT = "shoal.sharding.shard:Shard"


def processes(count: int) -> Iterator[ChildLink]:
    try:
        for _ in range(count):
            yield Process(_ENTRY_POINT)
    except OSError as error:
        raise LinkLost(f"could not be started ({error.strerror})") from error


def actors(ray: Any, count: int, threads: int, device: str) -> Iterator[ChildLink]:
    """Shards are of use only all at once. So they reserve CPUs only if enough are free."""
    slots = sum(slots_by_node(ray, {"CPU": threads}))
    is_free = min(slots, ray.available_resources().get("CPU", 0) // threads) >= count
    launch = actor_launcher(
        ray,
        "ShoalShard",
        _ENTRY_POINT,
        num_cpus=threads if is_free else 0,
        num_gpus=int(device != "cpu"),
        scheduling_strategy="SPREAD",
    )
    return (launch() for _ in range(count))


def threads_on_ray(ray: Any, count: int) -> int:
    """An even share of the smallest node, for shards that are spread over all."""
    cpus = [each for each in slots_by_node(ray, {"CPU": 1}) if each] or [1]
    return max(1, min(cpus) // math.ceil(count / len(cpus)))
