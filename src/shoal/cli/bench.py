"""`shoal bench`: time a model beside ONNX Runtime."""

from dataclasses import replace
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Any

from shoal.base.options import NO_OPTIONS, Options
from shoal.cli import options
from shoal.cli.data_flags import with_data_flags
from shoal.cli.display import note, printable
from shoal.errors import ModelError
from shoal.tables.table_options import AS_SAVED, TableOptions

if TYPE_CHECKING:
    from shoal.runtime.engine import Engine
    from shoal.runtime.feeds import Feed


@with_data_flags()
def bench(
    model: options.Model,
    data: options.OptionalData = None,
    shape: options.Shape = None,
    task_options: Options = NO_OPTIONS,
    table: TableOptions = AS_SAVED,
    tolerance: options.Tolerance = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    cache_dir: options.CacheDir = None,
) -> None:
    """Time a model beside ONNX Runtime, in turns, and check that they agree.

    The feeds are rows of DATA, or else made up.
    """
    options.check_arithmetic(device, tolerance)
    shapes = options.parse_shapes(shape, data)
    from shoal.cli.samples import load
    from shoal.job import Job

    job = Job(
        model,
        data,
        None,
        options=task_options,
        threads=threads,
        cache_dir=cache_dir,
        tolerance=tolerance,
        device=device,
        table=table,
    )
    engine, feeds = load(job, shapes)
    _compare(engine, feeds)
    if not all(map(engine.is_tuned, feeds)):
        note("these sizes are untuned; `shoal tune` with the same arguments may gain more")


def _compare(engine: "Engine", feeds: "list[Feed]") -> None:
    from shoal.tuning.checks import difference
    from shoal.tuning.turns import in_turns

    peer, names = engine.fallback.baseline(), engine.info.boundary.names
    print(f"{engine.machine.cpu}, threads={engine.threads}; median time of one call")
    feeds = list(map(_with_dicts, feeds))
    for feed, expected in zip(feeds, _standard_answers(engine, feeds), strict=True):
        ours, theirs = partial(engine.run, feed), partial(peer.run, names, feed)
        allowed = _allowed_difference(engine, ours(), expected) if expected else ""
        shoal, ort = map(median, in_turns([ours, theirs]))
        print(
            printable(", ".join(f"{name} {getattr(x, 'shape', 'map')}" for name, x in feed.items()))
        )
        print(f"  shoal         {shoal * 1e3:10.3f} ms   {ort / shoal:.2f}× as fast")
        print(f"  ONNX Runtime  {ort * 1e3:10.3f} ms", flush=True)
        if allowed:
            print(f"  difference    {allowed}", flush=True)
        if expected and not engine.is_quantised and (fault := difference(theirs(), expected)):
            note(f"ONNX Runtime was timed as it runs by itself, with another answer: {fault}")


def _standard_answers(engine: "Engine", feeds: "list[Feed]") -> list[list[Any] | None]:
    """Those of ONNX Runtime with its optimiser off, whose session is gone before any timing."""
    from shoal.tuning.checks import difference

    standard, answers = engine.fallback.with_edges.unoptimised(), list[list[Any] | None]()
    for feed in feeds:
        engine.run(feed)  # For a feed that the model refuses, its own error is the clearer.
        first, second = (standard.run(engine.info.boundary.names, feed) for _ in range(2))
        # A model that draws random numbers does not even agree with itself.
        answers.append(None if difference(first, second) else first)
    standard.unload()
    return answers


def _allowed_difference(engine: "Engine", actual: list[Any], expected: list[Any]) -> str:
    """Describes a difference that is more than float32's rounding. One with no excuse raises."""
    from shoal.tuning.checks import EXACT, difference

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


def _with_dicts(feed: "Feed") -> "Feed":
    """ONNX Runtime takes one dict a call, so a feed with maps is cut to its first row."""
    from shoal.runtime.maps import MapColumns

    if not any(isinstance(value, MapColumns) for value in feed.values()):
        return feed
    return {
        name: replace(x, values=x.values[:1]).dicts()[0] if isinstance(x, MapColumns) else x[:1]
        for name, x in feed.items()
    }
