"""What a driver and its workers say to each other, beyond what any parent and child do.

    Driver to worker                        Worker to driver
                                            hello     its name
    start    the job, and all it needs      want      the model's files
    file     a piece of one                 ready     the kind of machine
    part     rows to run                    partial   some rows of a slow part
    cancel   another worker finished it     done, dropped, failed    the answer for a part
    tune     its share of the tuning        tuned
    adopt    others' tuning results         news      notes, tuning results, the error seen

Both ends run the same code, which a worker checks first, so the format has no versions.
"""

import dataclasses
import sys
from collections.abc import Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import pyarrow as pa

from shoal.base.cache import code_digest
from shoal.batching.partial_results import PartialResults
from shoal.cluster.messages import Message
from shoal.job.rejects import as_list
from shoal.job.resume.checkpoint import from_arrow, to_arrow
from shoal.job.workers.schedule import RowRange
from shoal.tasks.feeder import Reject


def span_in(message: Message) -> RowRange:
    return RowRange(*message["span"])


def code_version() -> str:
    """Nearly every package has a hand in a worker's results, so all of them count."""
    return code_digest(".")


def plain(value: Any) -> Any:
    """Options as JSON: shoal's dataclasses, tuples, paths and scalars."""
    if dataclasses.is_dataclass(value):
        fields = {each.name: plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
        return {"class": [type(value).__module__, type(value).__name__], "fields": fields}
    if isinstance(value, Path):
        return {"path": str(value)}
    if isinstance(value, tuple | list):
        return list(map(plain, value))
    is_fraction = isinstance(value, Real) and not isinstance(value, Integral)
    return float(value) if is_fraction else value


def restored(value: Any) -> Any:
    """The reverse of `plain`. It makes only dataclasses that shoal has already loaded."""
    if isinstance(value, list):
        return tuple(map(restored, value))
    if not isinstance(value, dict):
        return value
    if "path" in value:
        return Path(value["path"])
    module, name = value["class"]
    kind = getattr(sys.modules[module], name)
    assert module.startswith("shoal.") and isinstance(kind, type) and dataclasses.is_dataclass(kind)
    return kind(**{name: restored(each) for name, each in value["fields"].items()})


def columns_body(columns: Sequence[pa.Array]) -> pa.Buffer:
    return to_arrow(pa.RecordBatch.from_arrays(list(columns), [""] * len(columns)))


def columns_in(body: Any) -> list[pa.Array]:
    return list(from_arrow(body).columns)


def rejects_in(lists: Sequence[Sequence[Any]]) -> list[Reject]:
    return [Reject(*each) for each in lists]


def partial_head(partial: PartialResults) -> dict[str, Any]:
    return {"rejects": list(map(as_list, partial.rejects)), "with_nan": list(partial.with_nan)}


def partial_in(head: dict[str, Any], body: Any) -> PartialResults:
    return PartialResults.from_batch(
        from_arrow(body), rejects_in(head["rejects"]), head["with_nan"]
    )
