"""Says which job this is, by everything that decides its rows and by nothing else.

An unfinished job must be recognised by later releases, so nothing here may depend on shoal's own
code. A part that is added later must be left out wherever it has its default.
"""

from typing import TYPE_CHECKING, Any

from shoal.cache import digest
from shoal.data.feeder import Feeder
from shoal.data.text_feeder import TextFeeder
from shoal.job.options import Job
from shoal.model.hub import find_beside

if TYPE_CHECKING:
    from shoal.engine import Engine

Identity = dict[str, Any]


def identify(job: Job, engine: "Engine", feeder: Feeder, data: str, keep: list[str]) -> Identity:
    """`data` is the table's fingerprint."""
    # Without --max-length, the limit comes from files beside the model.
    limit = feeder.limit if isinstance(feeder, TextFeeder) else None
    text = job.text
    tokenizer = text and limit and (text.tokenizer or find_beside(job.model, "tokenizer.json"))
    options = {
        "keep": keep,
        "bind": list(job.bind),
        "text": text and text.column,
        "pool": text.pool if text and text.pools else None,
        "normalize": text and text.normalize,
        "max-length": limit,
        "tolerance": job.tolerance,
    }
    return {
        "model": engine.digests,
        "data": data,
        "format": job.output and job.output.suffix.lower(),
        **({"tokenizer": digest(tokenizer.read_bytes())} if tokenizer else {}),
        **{f"--{flag}": value for flag, value in options.items() if value},
    }


def differences(was: Identity, now: Identity) -> list[str]:
    names = (name for name in now | was if was.get(name) != now.get(name))
    return [name if name.startswith("--") else f"the {name}" for name in names]
