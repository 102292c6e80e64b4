"""The workers of a job, and the checks on how many it asks for."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from shoal.base.settings import check_device, check_tolerance
from shoal.base.threads import available_threads
from shoal.cluster.pool import ChildPool
from shoal.errors import InputError, UnsupportedError
from shoal.job.options import Job
from shoal.job.workers.launchers import MOST_RAY_WORKERS, Launcher, LocalLauncher, RayLauncher


class WorkerPool(ChildPool):
    """`job` is what each worker runs. Those that can write to `folder` leave results there."""

    def __init__(self, job: Job, launcher: Launcher, folder: Path | None) -> None:
        super().__init__()
        self.job, self.launcher, self.folder = job, launcher, folder
        self._places: dict[int, int] = {}

    def fill(self, wanted: int) -> None:
        while len(self.links) < wanted:
            taken = {self._places[worker] for worker in self.links}
            worker = self.add(self.launcher.launch())
            self._places[worker] = min(set(range(len(self.links))) - taken)

    def device_of(self, worker: int) -> str:
        return self.launcher.device(self._places[worker])


def most_local_workers() -> int:
    return max(64, 4 * available_threads())


@contextmanager
def started_pool(job: Job, folder: Path | None) -> Iterator[WorkerPool]:
    """Its workers are on their way at once, and none outlives the block."""
    _check(job)
    processes = (job.workers or 1) * (job.shards or 1)
    is_here = job.workers and job.ray in (None, "local")
    threads = job.threads or (max(1, available_threads() // processes) if is_here else 1)
    own = replace(job, threads=threads, workers=None, ray=None)
    with ExitStack() as stack:
        launcher: Launcher
        if job.ray is not None:
            from shoal.cluster.ray_connection import connected

            cpus = threads * job.workers if job.workers else max(threads, available_threads())
            launcher = RayLauncher(stack.enter_context(connected(job.ray, cpus)), own, job.workers)
        else:
            launcher = LocalLauncher(own, job.workers or 1)
        pool = stack.enter_context(closing(WorkerPool(own, launcher, folder)))
        pool.fill(launcher.wanted())
        yield pool


def _check(job: Job) -> None:
    check_tolerance(job.tolerance)
    if job.ray in (None, "local"):
        check_device(job.device)
    most = MOST_RAY_WORKERS if job.ray not in (None, "local") else most_local_workers()
    if (job.workers or 1) > most:
        raise InputError(
            f"--workers is {job.workers:,}, past the limit of {most:,} here",
            hint="more workers than CPUs gain nothing; use fewer",
        )
    if job.ray and job.shards:
        raise UnsupportedError(
            "on Ray, a job has either --workers or --shards",
            hint="leave out --shards if the model fits one worker, and otherwise --workers",
        )
