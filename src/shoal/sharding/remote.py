"""A model split over shards of a job's own, and run from outside their group."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from shoal.base.cache import Cache
from shoal.base.plurals import counted
from shoal.base.settings import check_device, check_tolerance
from shoal.cluster.messages import Message
from shoal.cluster.ray_connection import connected
from shoal.runtime.batching import Batching
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.model import Model, RunReport
from shoal.sharding import launchers
from shoal.sharding.coordinator import Coordinator
from shoal.sharding.messages import arrays_in, with_arrays
from shoal.sharding.stored import StoredModel
from shoal.tuning.logs.records import Record


class RemoteEngine(Model):
    """The shards start with the first feed: as processes, or on the Ray cluster at `ray`.

    `threads` are each shard's. A `tolerance` goes unused, as a shard sees no output to check.
    """

    def __init__(
        self,
        model: Any,
        shards: int,
        *,
        ray: str | None,
        threads: int | None,
        cache_dir: str | os.PathLike[str] | None,
        tolerance: float | None,
        device: str,
    ) -> None:
        check_device(device)
        check_tolerance(tolerance)
        self.info = stored = StoredModel(model, Cache(cache_dir))
        self.report, self._shards = RunReport(), shards
        note = self.report.notes.append
        if tolerance:
            note("a model that is split stays exact, whatever the tolerance")
        # On a cluster, each node has a cache of its own unless one is named.
        folder = str(stored.cache.folder) if cache_dir or ray in (None, "local") else None
        launch, resources = partial(launchers.processes, shards), ExitStack()
        if ray:
            cluster = resources.enter_context(connected(ray))
            threads = threads or launchers.threads_on_ray(cluster, shards)
            device = device.partition(":")[0]  # An actor sees only the GPU that Ray gave it.
            launch = partial(launchers.actors, cluster, shards, threads, device)
        settings = {"threads": threads, "device": device}
        self._coordinator = Coordinator(stored, shards, launch, folder, settings, note)
        self._close = weakref.finalize(self, _close, self._coordinator, resources)

    @property
    def batching(self) -> Batching:
        return Batching(self.info)

    def run(
        self, feed: Feed, outputs: Sequence[str] | None = None, options: Any = None
    ) -> list[Any]:
        assert options is None, "RunOptions cannot be sent to the shards"
        names = list(self.info.boundary.outputs(outputs))
        results = arrays_in(self._order("run", [feed], outputs=names)())
        return self.info.outputs_from_core(names, results)

    def run_batches(
        self, feeds: Iterable[Feed], outputs: Sequence[str] | None = None
    ) -> Iterator[list[Any]]:
        """While the shards run one feed, the caller makes the next and takes the one before."""
        names = list(self.info.boundary.outputs(outputs))
        running = None
        for feed in feeds:
            results = arrays_in(running()) if running else None
            running = self._order("run", [feed], outputs=names)
            if results is not None:
                yield self.info.edges.from_core(names, results, dicts=False)
        if running:
            yield self.info.edges.from_core(names, arrays_in(running()), dicts=False)

    def is_tuned(self, feed: Feed) -> bool:
        return bool(self._order("is_tuned", [feed])()["is_tuned"])

    def tune(
        self, feeds: Sequence[Feed], budget: float, records: list[Record] | None = None
    ) -> list[Record]:
        self._order("tune", feeds, budget=budget)()
        return []

    def explain(self) -> str:
        return f"split into {counted(self._shards, 'shard')}, each in a process of its own"

    def close(self) -> None:
        self._close()

    def _order(self, kind: str, feeds: Sequence[Feed], **head: Any) -> Callable[[], Message]:
        checked = list(map(self.info.checked, feeds))
        values, inputs = [x for feed in checked for x in feed.values()], list(map(list, checked))
        return self._coordinator.order(with_arrays(kind, values, inputs=inputs, **head))


def _close(coordinator: Coordinator, resources: ExitStack) -> None:
    with resources:
        coordinator.close()
