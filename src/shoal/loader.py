"""Opens a `Model`, with the implementation that the settings ask for."""

import os
from typing import Any

from shoal.base.threads import available_threads
from shoal.runtime.decoding.files import DecoderFiles, GraphFile
from shoal.runtime.model import Model


def open_model(
    model: Any,
    *,
    threads: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    tolerance: float | None = None,
    device: str = "cpu",
    shards: int | None = None,
    ray: str | None = None,
) -> Model:
    """In this process, or split over `shards` others: here, or on the Ray cluster at `ray`.

    `DecoderFiles` become a `Decoder`.
    """
    settings: dict[str, Any] = {"threads": threads, "cache_dir": cache_dir, "tolerance": tolerance}
    if isinstance(model, DecoderFiles):
        from shoal.runtime.decoding.decoder import Decoder

        def load(graph: GraphFile) -> Model:
            source = graph.path if shards else graph.source
            exact = settings | {"tolerance": None}  # That is for the logits alone.
            return open_model(source, device=device, shards=shards, ray=ray, **exact)

        is_here = device == "cpu" and not shards
        own_threads = (threads or available_threads()) if is_here else None
        return Decoder(model, load, cache_dir, own_threads, tolerance)
    # Imported late, so that a job's tokenizer loads meanwhile.
    if shards:
        from shoal.sharding.remote import RemoteEngine

        return RemoteEngine(model, shards, ray=ray, device=device, **settings)
    from shoal.runtime.devices import load_engine

    return load_engine(model, device=device, **settings)
