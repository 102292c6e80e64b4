"""Files that cells name by their paths, which may lead to them only on the driver.

With each part the driver sends a stamp of its files. A worker that finds other files there, or
none, gives the part back, and from then on is sent the files' content.
"""

from collections.abc import Sequence

from shoal.cluster.messages import Message
from shoal.job.workers.transfer.parts import Columns
from shoal.tables.readers.media_source import stamp_files
from shoal.tasks.task import LinkedFiles


def add_stamp(files: LinkedFiles, part: Message, batches: Sequence[Columns]) -> None:
    part.head["stamp"] = stamp_files(_paths(files, batches))


def add_content(files: LinkedFiles, part: Message, batches: Sequence[Columns]) -> None:
    found = {path: files.read(path) for path in _paths(files, batches)}
    contents = {path: each for path, each in found.items() if isinstance(each, bytes)}
    faults = {path: each for path, each in found.items() if path not in contents}
    part.head.update(files=list(contents), faults=faults)
    part.bodies = [*part.bodies, *contents.values()]


def take(files: LinkedFiles, part: Message, batches: Sequence[Columns]) -> bool:
    """Whether the part's files can be had here. If so, the task now has them."""
    files.supplied.clear()
    if "files" not in part.head:
        return bool(stamp_files(_paths(files, batches)) == part["stamp"])
    contents = map(bytes, part.bodies[len(part.bodies) - len(part["files"]) :])
    files.supplied.update(zip(part["files"], contents, strict=True), **part["faults"])
    return True


def _paths(files: LinkedFiles, batches: Sequence[Columns]) -> list[str]:
    return list(dict.fromkeys(path for batch in batches for path in files.paths(batch[-1])))
