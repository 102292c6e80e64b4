"""Times a model beside ONNX Runtime, and holds its answers to the standard's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any, Protocol

from shoal.errors import ModelError
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.boundary.maps import MapColumns
from shoal.runtime.loading.fallback import Fallback
from shoal.runtime.model import Comparison, Model
from shoal.tuning.checks import EXACT, difference
from shoal.tuning.turns import in_turns


class Compared(Model, Protocol):
    fallback: Fallback
    is_quantised: bool
    tolerance: float


def compare(engine: Compared, feeds: Sequence[Feed], machine: str) -> Iterator[Comparison]:
    peer, names = engine.fallback.baseline(), engine.info.boundary.names
    feeds = list(map(_with_dicts, feeds))
    for feed, expected in zip(feeds, _standard_answers(engine, feeds), strict=True):
        ours, theirs = partial(engine.run, feed), partial(peer.run, names, feed)
        allowed = _allowed_difference(engine, ours(), expected) if expected else ""
        seconds, peer_seconds = map(median, in_turns([ours, theirs]))
        fault = difference(theirs(), expected) if expected and not engine.is_quantised else None
        yield Comparison(feed, machine, seconds, peer_seconds, allowed, fault or "")


def _standard_answers(engine: Compared, feeds: Sequence[Feed]) -> list[list[Any] | None]:
    """Those of ONNX Runtime with its optimiser off, whose session is gone before any timing."""
    standard, answers = engine.fallback.with_edges.unoptimised(), list[list[Any] | None]()
    info, is_core = engine.info, engine.fallback.with_edges is engine.fallback.session

    def run(feed: Feed) -> list[Any]:
        names = info.boundary.names
        if is_core:
            return info.outputs_from_core(names, standard.run(names, info.checked(feed)))
        return standard.run(names, feed)

    for feed in feeds:
        engine.run(feed)  # For a feed that the model refuses, its own error is the clearer.
        first, second = run(feed), run(feed)
        # A model that draws random numbers does not even agree with itself.
        answers.append(None if difference(first, second) else first)
    standard.unload()
    return answers


def _allowed_difference(engine: Compared, actual: list[Any], expected: list[Any]) -> str:
    """Describes a difference that is more than float32's rounding. One with no excuse raises."""
    if not (message := difference(actual, expected)):
        return ""
    if engine.is_quantised:
        return f"{message}; in a quantised model, one value that rounds the other way spreads"
    hint = "the model may magnify rounding; `shoal tune` leaves it to ONNX Runtime"
    if engine.tolerance > EXACT:
        if not (excess := difference(actual, expected, engine.tolerance)):
            return f"{message}, within the tolerance of {engine.tolerance:g}"
        message = f"{excess}, past the tolerance of {engine.tolerance:g}"
        hint = "run `shoal tune` with this tolerance on data like this"
    raise ModelError(f"shoal and ONNX Runtime disagree: {message}", hint)


def _with_dicts(feed: Feed) -> Feed:
    """ONNX Runtime takes one dict a call, so a feed with maps is cut to its first row."""
    if not any(isinstance(value, MapColumns) for value in feed.values()):
        return feed
    return {
        name: replace(x, values=x.values[:1]).dicts()[0] if isinstance(x, MapColumns) else x[:1]
        for name, x in feed.items()
    }
