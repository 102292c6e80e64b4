"""What every writer of tables offers, and the file that appears whole or not at all."""

import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from shoal.base.cache import digest
from shoal.base.files import Replacement
from shoal.errors import DataError
from shoal.tables.writers.byte_range import ByteRange

# A file's path or descriptor.
Readable = str | os.PathLike[str] | int


class Sink(ABC):
    """Writes batches of one schema to an open file."""

    def __init__(self, file: BinaryIO, schema: pa.Schema) -> None:
        self.file = file
        self.schema = schema
        # Cells that were changed so that a spreadsheet would not run them.
        self.guarded_cells = 0

    @abstractmethod
    def write(self, batch: pa.RecordBatch) -> None: ...

    @classmethod
    def joining(cls) -> type["Sink"]:
        """The sink of this format that can `join`."""
        return cls

    def join(self, written: ByteRange) -> None:
        """Add rows that another sink of this format wrote: for text, their lines."""
        self.file.flush()
        written.copy_to(self.file.fileno())

    def close(self) -> None:  # noqa: B027
        """Write what is held back, and the format's ending."""

    def abandon(self) -> None:  # noqa: B027
        """Let go of a file that will not be finished."""


def in_slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """A batch in parts small enough to hold as text, which is many times larger."""
    step = max(1, batch.num_rows * (256 << 10) // max(1, batch.nbytes))
    for start in range(0, batch.num_rows, step):
        # Copied, because casting a slice of lists converts the whole of the original.
        columns = [pa.concat_arrays([column.slice(start, step)]) for column in batch.columns]
        yield pa.RecordBatch.from_arrays(columns, schema=batch.schema)


@contextmanager
def replacing(
    path: Path, inputs: Sequence[Readable] = (), *, lock: str | None = None
) -> Iterator[BinaryIO]:
    """A file beside `path` that takes its place on success, and is removed otherwise.

    A caller that holds a lock names it, and so clears away what a killed holder left. Standard
    output is written as it is.
    """
    if is_standard_output(path):
        yield sys.stdout.buffer
        return
    check_replaceable(path, inputs)
    target = local_place(path)
    tag = digest(os.fsencode(lock))[:8] if lock else os.urandom(4).hex()
    with writing(path):
        new = Replacement(target, hidden_beside(target, f"{tag}.partial"))
    with new:
        yield new.file
        with writing(path):
            new.commit(send=partial(_upload, spelled(path)) if is_remote(path) else None)


def _upload(address: str, local: Path) -> None:
    from shoal.tables.storage import s3

    s3.upload(local, address)


def spelled(path: Path) -> str:
    """As it was typed: a `Path` drops one of an address's two slashes."""
    if is_standard_output(path):
        return "standard output"
    return re.sub(r"^(\w\w+):/", r"\1://", str(path))


def is_standard_output(path: Path) -> bool:
    return str(path) in ("-", "-.csv", "-.jsonl")


def is_remote(path: Path) -> bool:
    return spelled(path).startswith("s3://")


def local_place(path: Path) -> Path:
    """The file that a link points at. An object on S3 is made in the user's folder for state."""
    if not is_remote(path):
        return Path(os.path.realpath(path))
    import platformdirs

    key = digest(os.fsencode(path))
    return platformdirs.user_state_path("shoal") / "uploads" / f"{key}{path.suffix}"


def prepare_destination(path: Path, flag: str) -> None:
    """Fail now, and not after the work, if an address cannot be written."""
    if is_remote(path):
        from shoal.tables.storage import s3

        s3.check_writable(spelled(path))
        with writing(path):
            local_place(path).parent.mkdir(0o700, parents=True, exist_ok=True)
    elif spelled(path) != str(path) and not path.parent.exists():
        raise DataError(
            f"cannot write {spelled(path)}", hint=f"give {flag} a local file or an s3:// address"
        )


def hidden_beside(path: Path, suffix: str) -> Path:
    """A hidden file that goes with this one, in its `local_place`."""
    target = local_place(path)
    name = os.fsencode(target.name)
    return target.parent / f".{target.name if len(name) <= 200 else digest(name)}.{suffix}"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failure to write the output."""
    try:
        yield
    except OSError as error:
        if is_standard_output(path):
            if isinstance(error, BrokenPipeError):  # A reader such as `head` has had enough.
                raise
            raise DataError(f"cannot write standard output: {error}", "give -o a file") from error
        folder = (local_place(path) if is_remote(path) else path.absolute()).parent
        other = "set XDG_STATE_HOME" if is_remote(path) else "choose another place"
        raise DataError(
            f"cannot write {spelled(path)}: {error.strerror or error}",
            hint=f"check that the folder {folder} exists, is writable and has free space, "
            f"or {other}",
        ) from error


def check_replaceable(path: Path, inputs: Iterable[Readable], flag: str = "-o") -> None:
    """`inputs` are gone through only if there is a file to lose."""
    if not os.path.exists(path):
        return
    hint = f"choose another name with {flag}"
    if not path.is_file():
        raise DataError(f"cannot write {path}: it is a folder or a device", hint=hint)
    status = path.stat()
    if any(os.path.exists(other) and os.path.samestat(status, os.stat(other)) for other in inputs):
        raise also_an_input(path, flag)
    if not os.access(path, os.W_OK):
        raise DataError(f"cannot write {path}: it is read-only", hint=hint)


def also_an_input(path: Path, flag: str) -> DataError:
    return DataError(
        f"the output {spelled(path)} is also an input, and would replace it",
        hint=f"choose another name with {flag}",
    )
