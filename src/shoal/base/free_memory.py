"""How much more memory this process may take."""

import platform
import resource
from collections.abc import Iterator
from pathlib import Path


def free_memory(who: str = "this process") -> dict[str, int]:
    """The bytes that are left under each limit, by the name of what it limits."""
    machine, process = _numbers(Path("/proc/meminfo")), _numbers(Path("/proc/self/status"))
    host, groups = platform.node(), (Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    free = {f"the control group {x} on {host}": n for x, n in _left_in_control_groups(*groups)}
    if "MemAvailable" in machine:
        free[f"the machine {host}"] = 1024 * (machine["MemAvailable"] + machine.get("SwapFree", 0))
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free[f"{who}, under its limit on {used},"] = limit - 1024 * process.get(used, 0)
    return free


def _left_in_control_groups(membership: Path, mount: Path) -> Iterator[tuple[Path, int]]:
    """Files in the page cache count against a limit too, but give way."""
    for line in _text(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        names = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for level in (Path(group), *Path(group).parents) if controllers in ("", "memory") else ():
            folder = mount / controllers / str(level).lstrip("/")
            if (limit := _text(folder / names[0]).strip()).isdigit():
                yield level, int(limit) - _numbers(folder / "memory.stat").get(names[1], 0)


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
