"""How many workers a job should have and what each gets, on this machine or on Ray."""

import time
from typing import Any, Protocol

from shoal.base.gpus import device_count
from shoal.cluster.actor import actor_launcher, slots_by_node
from shoal.cluster.links import ChildLink
from shoal.cluster.process import Process
from shoal.errors import ShoalError
from shoal.job.options import Job

MOST_RAY_WORKERS = 4096
_ENTRY_POINT = "shoal.job.workers.worker:Worker"
_CENSUS_SECONDS = 2.0


class Launcher(Protocol):
    """If it `queues`, a worker may have to wait for a machine, for however long."""

    queues: bool

    def wanted(self) -> int:
        """How many workers there should be now."""

    def launch(self) -> ChildLink: ...

    def device(self, place: int) -> str:
        """For the worker in this place among those alive."""


class LocalLauncher:
    queues = False

    def __init__(self, job: Job, workers: int, entry_point: str = _ENTRY_POINT) -> None:
        self._workers, self._entry_point = workers, entry_point
        self._devices = [job.device]
        if job.device == "cuda":  # With a number, the user has chosen one for them all.
            self._devices = [f"cuda:{number}" for number in range(max(1, device_count()))]

    def wanted(self) -> int:
        return self._workers

    def launch(self) -> ChildLink:
        try:
            return Process(self._entry_point)
        except OSError as error:
            raise ShoalError(
                f"cannot start a worker: {error.strerror or error}", hint="use fewer --workers"
            ) from error

    def device(self, place: int) -> str:
        return self._devices[place % len(self._devices)]


class RayLauncher:
    """Without a number of `workers`, there are as many as the cluster can hold just now."""

    queues = True

    def __init__(self, ray: Any, job: Job, workers: int | None) -> None:
        self._ray, self._workers, self._device = ray, workers, job.device
        cpus, gpus = job.threads or 1, int(job.device != "cpu")
        self._needs = {"CPU": cpus, "GPU": gpus} if gpus else {"CPU": cpus}
        self._slots, self._counted_at = 0, -_CENSUS_SECONDS
        self._launch = actor_launcher(
            ray, "ShoalWorker", _ENTRY_POINT, num_cpus=cpus, num_gpus=gpus
        )

    def wanted(self) -> int:
        if self._workers:
            return self._workers
        if time.monotonic() > self._counted_at + _CENSUS_SECONDS:
            self._slots = sum(slots_by_node(self._ray, self._needs))
            self._counted_at = time.monotonic()
        return min(max(1, self._slots), MOST_RAY_WORKERS)

    def launch(self) -> ChildLink:
        return self._launch()

    def device(self, place: int) -> str:
        """An actor sees only the GPU that Ray gave it."""
        return "cpu" if self._device == "cpu" else "cuda"
