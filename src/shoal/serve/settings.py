"""What a server is asked to serve, and its limits."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from shoal.errors import InputError
from shoal.job.options import Job
from shoal.model.reading.hub_files import parse_address

# In a body of JSON, CSV or Arrow. As a Python object, each takes many times its spelling.
MOST_VALUES = 1 << 22
# A text is tokenized whole before it is cut.
MOST_TEXT_BYTES = 1 << 20


@dataclass(frozen=True)
class Limits:
    """A request's `body` in bytes and its `rows`, and how many requests a model's `queue` holds."""

    body: int = 32 << 20
    rows: int = 10_000
    queue: int = 256

    @property
    def reply(self) -> int:
        return max(8 * self.body, 1 << 20)


@dataclass(frozen=True)
class ServerSettings:
    """`models` are pairs of a name and a path. The `job` has all their options, and no model."""

    models: tuple[tuple[str, str], ...]
    job: Job
    limits: Limits


def named_models(entries: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """From `[NAME=]MODEL`."""
    models: dict[str, str] = {}
    for entry in entries:
        name, equals, model = entry.partition("=")
        if not equals or "/" in name or os.path.exists(entry):
            name, model = _own_name(entry), entry
        if not name.strip(".") or not name.isprintable():
            raise InputError(f"{name!r} cannot be a model's name", hint=f"give it as NAME={model}")
        if name in models:
            raise InputError(
                f"two models are named {name!r}", hint=f"give one another name, as NAME={model}"
            )
        models[name] = model
    if not models:
        raise InputError("there is no model to serve", hint="name at least one")
    return tuple(models.items())


def repository_of(model: str) -> str | None:
    """OWNER/NAME, by which clients may ask for it too."""
    remote = parse_address(model)
    return remote.repo if remote else None


def _own_name(model: str) -> str:
    if repository := repository_of(model):
        return PurePosixPath(repository).name
    path = Path(os.path.abspath(model))
    return path.name if path.is_dir() else path.stem
