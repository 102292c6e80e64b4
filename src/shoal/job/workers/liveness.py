"""Which workers are alive, and when to give up on one, or on them all. There is no I/O."""

from dataclasses import dataclass

from shoal.base.plurals import counted
from shoal.errors import ShoalError

# Workers speak every second, from a thread that computes nothing.
SILENCE_SECONDS = 15.0
# Long enough for a cluster to get a new machine.
NO_WORKER_SECONDS = 600.0
_NOTE_SECONDS = 20.0
# The losses that may pass with nothing gained, beyond two for each worker.
_FAILED_STARTS = 8
_FRUITLESS_LOSSES = 40


@dataclass
class _Member:
    heard: float
    name: str = ""
    is_ready: bool = False


class Liveness:
    """The job does without `given_up` workers, as those in their places never came to start."""

    def __init__(self) -> None:
        self.losses = self.given_up = 0
        self._members: dict[int, _Member] = {}
        self._failed_starts = self._fruitless = 0
        # Loading a large model can keep a sound worker from speaking, so patience grows.
        self._silent_starts = self._silent_losses = 0
        self._last_ready = 0.0
        self._has_told = False

    def __contains__(self, worker: int) -> bool:
        return worker in self._members

    def __len__(self) -> int:
        return len(self._members)

    @property
    def ready(self) -> list[int]:
        return [worker for worker, member in self._members.items() if member.is_ready]

    @property
    def waiting(self) -> list[int]:
        """Those that have been asked for, and have never spoken."""
        return [worker for worker, member in self._members.items() if not member.name]

    def name(self, worker: int) -> str:
        return self._members[worker].name

    def add(self, worker: int, now: float) -> None:
        self._members[worker] = _Member(now)

    def hear(self, worker: int, now: float) -> None:
        self._members[worker].heard = now

    def greet(self, worker: int, name: str) -> None:
        self._members[worker].name = name

    def admit(self, worker: int) -> None:
        self._members[worker].is_ready = True
        self._failed_starts = 0

    def note_progress(self) -> None:
        self._fruitless = self._silent_losses = 0

    def withdraw(self, worker: int) -> None:
        """Forget a worker that never had a machine, which is no loss."""
        del self._members[worker]

    def silent(self, now: float) -> list[int]:
        found = [
            worker
            for worker, member in self._members.items()
            if now - member.heard > SILENCE_SECONDS * self._patience(member)
        ]
        self._silent_losses += any(self._members[worker].is_ready for worker in found)
        self._silent_starts += any(not self._members[worker].is_ready for worker in found)
        return found

    def lose(self, worker: int, cause: str) -> None:
        """Fails once it is plain that more workers would be lost in the same way."""
        spare = 2 * len(self._members)
        self.losses += 1
        if self._members.pop(worker).is_ready:
            self._fruitless += 1
        else:
            self._failed_starts += 1
        if self._failed_starts > _FAILED_STARTS + spare and self.ready:
            self.given_up, self._failed_starts = self.given_up + 1, 0
        if self._failed_starts > _FAILED_STARTS + spare:
            what = "were lost as they started"
        elif self._fruitless > _FRUITLESS_LOSSES + spare:
            what = "were lost with no row finished"
        else:
            return
        raise ShoalError(
            f"{counted(max(self._failed_starts, self._fruitless), 'worker')} in a row {what}; "
            f"the last one {cause}",
            hint="if memory is short, use fewer --workers; "
            "without --workers and --ray, the failure shows in full",
        )

    def complaint(self, now: float) -> str | None:
        """What to tell, once, if no worker has a machine. Fails if that goes on for too long."""
        if len(self.waiting) < len(self._members):
            self._last_ready, self._has_told = now, False
        seconds = now - self._last_ready
        if seconds > NO_WORKER_SECONDS:
            raise ShoalError(
                f"no worker could be started in {NO_WORKER_SECONDS / 60:.0f} minutes",
                hint="check with `ray status` that a node has room for a worker's --threads, "
                "and for --device cuda a GPU",
            )
        if seconds < _NOTE_SECONDS or self._has_told:
            return None
        self._has_told = True
        return "waiting for a machine that has room for a worker"

    def _patience(self, member: _Member) -> int:
        return 1 + self._silent_losses if member.is_ready else 1 << min(self._silent_starts, 5)
