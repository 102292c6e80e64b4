"""Whether the members' parts fit in their memory, and how many threads each may take."""

import os
import resource
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from shoal.errors import ShoalError
from shoal.group import Group
from shoal.plurals import counted
from shoal.sharding.accord import share
from shoal.threads import available_threads

_UNLIMITED = 1 << 62


@dataclass(frozen=True)
class _Claim:
    """A member `needs` more bytes. `shared` are free on its `host`, and `own` for it alone."""

    host: str
    cpus: list[int]
    needs: int
    shared: int
    own: int


class DoesNotFit(ShoalError):
    """Raised on every member. They may try again once there are more of them."""

    def __init__(self, name: str, members: int, did_fit: bool, detail: str) -> None:
        super().__init__(
            f"{name} {'no longer fits' if did_fit else 'does not fit'} "
            f"in the memory of {counted(members, 'member')}: {detail}",
            "add members on other machines, or give these more memory",
        )


def claim(group: Group, needs: int) -> tuple[int, str | None]:
    """A collective. This member's share of threads, and which member lacks memory, if one does."""
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    mine = _Claim(socket.gethostname(), cpus, needs, *free_memory())
    claims = [_Claim(**each) for each in share(group, asdict(mine))]
    rivals = sum((each.host, each.cpus) == (mine.host, mine.cpus) for each in claims)
    return max(1, available_threads() // rivals), next(_shortages(claims), None)


def _shortages(claims: list[_Claim]) -> Iterator[str]:
    for rank, each in enumerate(claims):
        if each.needs > each.own:
            yield f"rank {rank} needs {_megabytes(each.needs)}, and has {_megabytes(each.own)} free"
        needs = sum(other.needs for other in claims if other.host == each.host)
        if each.needs and needs > each.shared:
            yield (
                f"the weights on {each.host} need {_megabytes(needs)}, "
                f"and {_megabytes(each.shared)} are free there"
            )


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def free_memory() -> tuple[int, int]:
    """The bytes that this machine can still give, and those that this process may still take."""
    machine, process = _numbers(Path("/proc/meminfo")), _numbers(Path("/proc/self/status"))
    own = [_UNLIMITED, *_left_in_control_groups(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            own.append(limit - 1024 * process.get(used, 0))
    shared = 1024 * (machine.get("MemAvailable", _UNLIMITED >> 11) + machine.get("SwapFree", 0))
    return shared, max(0, min(own))


def _left_in_control_groups(membership: Path, mount: Path) -> Iterator[int]:
    """Files in the page cache count against a limit too, but give way."""
    for line in _text(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            relative = Path(group.lstrip("/"))
            for folder in (mount / controllers / x for x in (relative, *relative.parents)):
                limit = _text(folder / ("memory.limit_in_bytes" if controllers else "memory.max"))
                used = _numbers(folder / "memory.stat").get(
                    "total_rss" if controllers else "anon", 0
                )
                if limit.strip().isdigit():
                    yield int(limit) - used


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
