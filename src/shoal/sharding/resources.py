"""Whether the members' parts fit in their memory, and how many threads each may take."""

import os
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from shoal.base.free_memory import free_memory
from shoal.base.plurals import counted
from shoal.base.threads import available_threads
from shoal.errors import ShoalError
from shoal.group import Group
from shoal.sharding.agreement import share


@dataclass(frozen=True)
class _Claim:
    """A member `needs` more bytes. Members that share a limit have one name for it in `free`."""

    host: str
    cpus: list[int]
    needs: int
    free: dict[str, int]


def does_not_fit(name: str, members: int, did_fit: bool, detail: str) -> ShoalError:
    """Raised on every member. They may try again once there are more of them."""
    return ShoalError(
        f"{name} {'no longer fits' if did_fit else 'does not fit'} "
        f"in the memory of {counted(members, 'member')}: {detail}",
        "add members on other machines, or give these more memory",
    )


def claim(group: Group, needs: int) -> tuple[int, str | None]:
    """A collective. This member's share of threads, and where memory is lacking, if it is."""
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    mine = _Claim(socket.gethostname(), cpus, needs, free_memory(f"rank {group.rank}"))
    claims = [_Claim(**each) for each in share(group, asdict(mine))]
    rivals = sum((each.host, each.cpus) == (mine.host, mine.cpus) for each in claims)
    return max(1, available_threads() // rivals), next(_shortages(claims), None)


def _shortages(claims: list[_Claim]) -> Iterator[str]:
    for each in claims:
        for place, free in each.free.items():
            needs = sum(other.needs for other in claims if place in other.free)
            if needs > max(0, free):
                yield f"{place} needs {needs / 1e6:,.1f} MB, and has {free / 1e6:,.1f} MB free"
