"""Says which job this is, by everything that decides its rows and by nothing else.

An unfinished job must be recognised by later releases, so nothing here may depend on shoal's own
code. A part that is added later must be left out wherever it has its default.
"""

import os
from typing import TYPE_CHECKING, Any

from shoal.cache import digest, key_of
from shoal.data.feeder import Feeder
from shoal.data.text_feeder import TextFeeder
from shoal.job.options import Job
from shoal.model.hub import find_beside
from shoal.model.source import ModelSource

if TYPE_CHECKING:
    from shoal.engine import Engine

Identity = dict[str, Any]


def identify(job: Job, engine: "Engine", feeder: Feeder, data: str, keep: list[str]) -> Identity:
    """`data` is the table's fingerprint."""
    # Without --max-length, the limit comes from files beside the model.
    limit = feeder._limit if isinstance(feeder, TextFeeder) else None
    text = job.text
    tokenizer = text and limit and (text.tokenizer or find_beside(job.model, "tokenizer.json"))
    options = {
        "keep": keep,
        "bind": list(job.bind),
        "text": text and text.column,
        "pool": text.pool if text and text.pools else None,
        "normalize": text and text.normalize,
        "max-length": limit,
    }
    return {
        "model": _model_digests(job, engine),
        "data": data,
        "format": job.output and job.output.suffix.lower(),
        **({"tokenizer": digest(tokenizer.read_bytes())} if tokenizer else {}),
        **{f"--{flag}": value for flag, value in options.items() if value},
    }


def differences(was: Identity, now: Identity) -> list[str]:
    names = (name for name in now | was if was.get(name) != now.get(name))
    return [name if name.startswith("--") else f"the {name}" for name in names]


def _model_digests(job: Job, engine: "Engine") -> list[str]:
    """That of the model's file, then those of its external data in order of their names."""
    is_whole = engine.source.path or not isinstance(job.model, str | os.PathLike)
    source = engine.source if is_whole and not engine.edges.notes else ModelSource(job.model)
    # The engine has just checked these, and finding them again would mean parsing the model.
    if plan := engine.machine.cache.get_json("plans", key_of(source.digest)):
        external = plan["external"]
    else:
        from shoal.model.proto import external_files

        external = {name: source.neighbour_digest(name) for name in external_files(source)}
    return [source.digest, *(external[name] for name in sorted(external))]
