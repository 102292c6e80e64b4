"""The files that a worker needs to run a job: the model's, and those that options name."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shoal.base.cache import Cache
from shoal.cluster import files
from shoal.cluster.files import Item, file_digest
from shoal.cluster.messages import Message
from shoal.job.options import Job, is_path
from shoal.job.setup import Setup, portable
from shoal.model.reading.declared import declared
from shoal.model.reading.hub import locate
from shoal.model.reading.source import ModelSource
from shoal.runtime.decoding.decoder import Decoder
from shoal.runtime.model import Model


class Bundle:
    """`job` has the driver's findings in place of what it leaves open, and names only `items`."""

    def __init__(self, job: Job, setup: Setup) -> None:
        self._in_memory = None if is_path(job.model) else ModelSource(job.model)
        self.items = _model_items(job, setup.engine)
        job = portable(job, setup)
        for option, file in job.options.files().items():
            self.items.append(Item(option, str(file), file_digest(file) or ""))
        self.job = replace(job, model=None, data=None)

    def pieces(self) -> Iterator[Message]:
        return files.pieces(self.items, self._in_memory)


def _model_items(job: Job, engine: Model) -> list[Item]:
    if isinstance(engine, Decoder):
        folder, found = engine.files.step.path.parent, engine.files.digests.items()
        # The settings may lie above the graphs, and are found beside them too.
        return [
            Item(f"model/{os.path.relpath(path, folder).removeprefix('../')}", str(path), each)
            for path, each in found
        ]
    digests, cache = engine.info.digests, Cache(job.cache_dir)
    path = locate(job.model).absolute() if is_path(job.model) else None
    external = declared(ModelSource(path), cache).external_files if digests[1:] else []
    return files.model_items(path, external, digests)


def with_paths(job: Job, paths: Mapping[str, Path]) -> Job:
    """A bundle's job, given where its items are on this machine."""
    model, *_ = paths.values()
    return replace(job, model=str(model), options=job.options.with_files(paths))


def is_unchanged(job: Job, items: Sequence[Item], setup: Setup) -> bool:
    """Whether a set-up of the job from `with_paths` has found the driver's files still there."""
    found = [*setup.engine.info.digests, *map(file_digest, job.options.files().values())]
    return found == [item.digest for item in items]
