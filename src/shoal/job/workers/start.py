"""How a worker's process starts. Its settings must come before the libraries that read them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shoal.settings import configure_process

if TYPE_CHECKING:
    from shoal.job.workers.messages import Frames
    from shoal.job.workers.station import Station


def open_station() -> Station:
    """Only for a process that does nothing else."""
    configure_process()
    from shoal.job.workers.station import Station

    return Station()


class ShoalWorker:
    """A worker on Ray, which names the actor's process after this class."""

    def __init__(self) -> None:
        self._station = open_station()

    def give(self, frames: Frames) -> None:
        self._station.give(frames)

    def take(self) -> Frames:
        return as_arrays(self._station.take())


def as_arrays(frames: Frames) -> Frames:
    """Ray passes arrays without copying them."""
    import numpy as np

    return [np.frombuffer(frame, np.uint8) for frame in frames]
