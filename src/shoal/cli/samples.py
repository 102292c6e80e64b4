"""The feeds that `tune` and `bench` work on: rows of the user's data, or made up to a shape."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoal.cli.display import note
from shoal.errors import InputError, UnsupportedError
from shoal.job import Job, sample_feeds
from shoal.job.destinations import check_against_findings
from shoal.loader import open_model
from shoal.model.signature import NodeArg, numpy_dtype
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.decoding.files import find_decoder
from shoal.runtime.model import Model
from shoal.tables.names import match_names

Shapes = Mapping[str, Sequence[int]]

_USUAL_LENGTH = 64
_MOST_ELEMENTS = 2**31


def load(job: Job, shapes: Sequence[Shapes], log: Path | None = None) -> tuple[Model, list[Feed]]:
    """`log` is a file that the command will write."""
    destinations = {"--log": log}
    if job.data is None:
        encoder = _encoder_in(job)
        engine = open_model(
            encoder or job.model,
            threads=job.threads,
            cache_dir=job.cache_dir,
            tolerance=None if encoder else job.tolerance,
            device=job.device,
        )
        check_against_findings(destinations, job, engine, None)
        return engine, [_made_up(engine, given) for given in shapes or [{}]]
    return sample_feeds(job, note, destinations)


def _encoder_in(job: Job) -> Path | None:
    """Of the graphs in an encoder-decoder's folder, it alone runs as a single pass."""
    graphs = None if str(job.model).endswith(".onnx") else find_decoder(job.model, job.cache_dir)
    return graphs.encoder.path if graphs and graphs.encoder else None


def _made_up(engine: Model, given: Shapes) -> Feed:
    arguments = {arg.name: arg for arg in engine.signature.inputs}
    matches = match_names(list(given), list(arguments), "spell the input as the model does")
    given = {matches.get(name, name): shape for name, shape in given.items()}
    named: dict[Any, int] = {}
    for name, shape in given.items():
        if name not in arguments:
            raise InputError(
                f"--shape names {name!r}, which is not an input",
                hint=f"the model takes {', '.join(map(repr, arguments))}",
            )
        named |= {
            d: n for d, n in zip(arguments[name].shape, shape, strict=False) if isinstance(d, str)
        }
    shapes = {
        arg.name: given.get(arg.name) or _guess(arg, named) for arg in engine.signature.inputs
    }
    # Ones suit a mask, but some tables have only a row 0.
    feed = {arg.name: _filled(arg, shapes[arg.name], 1) for arg in engine.signature.inputs}
    try:
        engine.run(feed)
    except InputError:
        feed = {arg.name: _filled(arg, shapes[arg.name], 0) for arg in engine.signature.inputs}
        try:
            engine.run(feed)
        except InputError as error:
            hint = "give each input's --shape, or a DATA file with real rows"
            raise InputError(error.message, hint) from error
    return feed


def _guess(arg: NodeArg, named: dict[Any, int]) -> list[int]:
    shape = []
    for axis, dim in enumerate(arg.shape):
        if not isinstance(dim, int) and dim not in named:
            size = _USUAL_LENGTH if axis else 1
            note(f"taking {size} for axis {axis} of {arg.name!r}; --shape sets it")
            named |= {dim: size} if dim else {}
            dim = size
        shape.append(dim if isinstance(dim, int) else named[dim])
    return shape


def _filled(arg: NodeArg, shape: Sequence[int], integer: int) -> Any:
    dtype = numpy_dtype(arg)
    if dtype is None:
        raise UnsupportedError(
            f"cannot make up input {arg.name!r}, of type {arg.type}",
            hint="call `InferenceSession.tune` with a feed of your own",
        )
    if np.prod(shape, dtype=object) > _MOST_ELEMENTS:
        raise InputError(
            f"input {arg.name!r} would have over {_MOST_ELEMENTS:,} elements",
            hint="give a smaller --shape",
        )
    if dtype.kind == "f":
        return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)
    return np.full(shape, "a" if dtype.kind == "O" else integer, dtype)
