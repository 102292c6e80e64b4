"""`shoal bench`: time a model beside ONNX Runtime."""

from typing import TYPE_CHECKING

from shoal.base.options import NO_OPTIONS, Options
from shoal.cli import options
from shoal.cli.data_flags import with_data_flags
from shoal.cli.display import note, printable
from shoal.tables.table_options import AS_SAVED, TableOptions

if TYPE_CHECKING:
    from collections.abc import Iterable

    from shoal.runtime.model import Comparison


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
    _show(engine.compare_with_ort(feeds))
    if not all(map(engine.is_tuned, feeds)):
        note("these sizes are untuned; `shoal tune` with the same arguments may gain more")


def _show(comparisons: "Iterable[Comparison]") -> None:
    for at, each in enumerate(comparisons):
        if not at:
            print(f"{each.machine}; median time of one call")
        shapes = (f"{name} {getattr(x, 'shape', 'map')}" for name, x in each.feed.items())
        print(printable(", ".join(shapes)))
        gain = each.peer_seconds / each.seconds
        print(f"  shoal         {each.seconds * 1e3:10.3f} ms   {gain:.2f}× as fast")
        print(f"  ONNX Runtime  {each.peer_seconds * 1e3:10.3f} ms", flush=True)
        if each.difference:
            print(f"  difference    {each.difference}", flush=True)
        if fault := each.peer_fault:
            note(f"ONNX Runtime was timed as it runs by itself, with another answer: {fault}")
