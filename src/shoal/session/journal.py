"""Where each model of this process has run, for `shoal exec` to tell when the program ends."""

from collections import defaultdict

from shoal.runtime.execution.calls import Calls

# Nothing is kept until somebody means to read it.
_sessions: defaultdict[tuple[str, str], list[Calls]] | None = None


def start() -> None:
    global _sessions
    _sessions = defaultdict(list)


def note(path: str | None, content: bytes | None, calls: Calls) -> None:
    """A new session, of a model given by its path or its content."""
    if _sessions is not None:
        name = path or f"a model of {len(content or b''):,} bytes"
        _sessions[name, calls.place].append(calls)


def lines() -> list[str]:
    return [f"{name}: {Calls.sum(each).summary()}" for (name, _), each in (_sessions or {}).items()]
