"""A model's bytes, wherever they came from, identified by their content."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.base.cache import digest, digest_of_pieces
from shoal.base.memory import allocate
from shoal.base.settings import check_platform
from shoal.errors import InputError, ModelError
from shoal.model.reading.foreign import HEAD_BYTES, refuse_foreign
from shoal.model.reading.hub import fetch_relative, locate
from shoal.model.reading.limits import FILE_BYTES

# As a location of external data in a recipe's model: the file of its origin.
OWN_FILE = "#own file"
_PIECE = 1 << 20
# Every model starts with the tag of its IR version.
_ONNX_HEAD = b"\x08"
_DIGESTS = ContextVar[dict[tuple[int, ...], str]]("digests")


@dataclass(frozen=True)
class ModelRecipe:
    """A model that is made from `origin` whenever it is read, so that it takes up no memory.

    `digest` stands for that of its content.
    """

    origin: "ModelSource"
    digest: str
    make: Callable[[], bytes]


class ModelSource:
    """A file stays open instead of in memory, so it can be read again after it is deleted."""

    def __init__(self, model: Any) -> None:
        check_platform()
        self.name: str
        self.path: Path | None = None
        self.recipe: ModelRecipe | None = None
        self._content = b""
        if isinstance(model, ModelSource):
            vars(self).update(vars(model), _owner_of_file=model)
        elif isinstance(model, ModelRecipe):
            self.recipe, self.name, self.digest = model, model.origin.name, model.digest
        elif isinstance(model, str | os.PathLike):
            self.path = locate(model).absolute()
            self.name = f"model {os.fspath(model)!r}"
            self._file = _open(self.path)
            weakref.finalize(self, os.close, self._file)
            status = os.fstat(self._file)
            self._refuse_past_limit(status.st_size)
            self._status, self.size = status, status.st_size
            self.digest = _digest_of(self._file)
        else:
            self.name, self._content = "the model", _serialised(model)
            self.size = len(self._content)
            self._refuse_past_limit(self.size)
            self.digest = digest(self._content)

    def read(self) -> bytes | memoryview:
        """A file is read into huge pages, which take a third of the time to fill."""
        if self.path is None:
            return self.recipe.make() if self.recipe else self._content
        content = allocate(self.size).data
        if os.preadv(self._file, [content], 0) != self.size or digest(content) != self.digest:
            raise self._overwritten()
        return content

    def read_range(self, start: int, size: int) -> bytes:
        """Up to `size` bytes. Only the file's size and time of change can vouch for them."""
        if self.path is None:
            return self._content[start : start + size]
        content, now = os.pread(self._file, size, start), os.fstat(self._file)
        if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
            if digest_of_pieces(_pieces(self._file)) != self.digest:
                raise self._overwritten()
            self._status = now  # It was only touched.
        return content

    def _overwritten(self) -> ModelError:
        return ModelError(
            f"{self.name} was overwritten after it was loaded",
            hint="load it again; to replace a model that is in use, rename a new file over it",
        )

    def is_in_place(self) -> bool:
        """Whether the path still leads to the file, unchanged."""
        try:
            return self.path is not None and _version(self.path.stat()) == _version(self._status)
        except OSError:
            return False

    def head(self) -> bytes:
        if self.path is None:
            return _ONNX_HEAD if self.recipe else self._content[:HEAD_BYTES]
        return os.pread(self._file, HEAD_BYTES, 0)

    def is_in_orts_format(self) -> bool:
        """Such a model runs, but its graph cannot be read as ONNX."""
        return self.head()[4:8] == b"ORTM"

    def neighbour(self, relative: str) -> Path:
        """A file of external data that the model names."""
        if self.recipe:
            return self.recipe.origin.neighbour(relative)
        if self.path is None:
            raise ModelError(
                f"the model is missing external data: it keeps weights in {relative!r}, "
                "but was given without its folder",
                hint="give the model's path instead of its bytes",
            )
        return fetch_relative(self.path, relative)

    def neighbour_digest(self, relative: str) -> str:
        file = _open(self.neighbour(relative))
        try:
            return digest_of_pieces(_pieces(file))
        finally:
            os.close(file)

    def _refuse_past_limit(self, size: int) -> None:
        if size > FILE_BYTES:
            refuse_foreign(self.name, self.head())
            raise ModelError(
                f"{self.name} has {size:,} bytes, past the limit of 2 GiB for an ONNX file",
                hint="name the model rather than its weights, "
                "or save it with `save_as_external_data=True`",
            )


@contextmanager
def hashing_once() -> Iterator[None]:
    """For one load that looks at its model's file first.

    No digest is trusted for longer, since a write through a memory map can keep a file's times.
    """
    token = _DIGESTS.set({})
    try:
        yield
    finally:
        _DIGESTS.reset(token)


def _serialised(model: Any) -> bytes:
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if type(model).__name__ != "ModelProto":
        raise InputError(
            f"a model cannot be loaded from a {type(model).__name__}",
            hint="give a path, bytes, an onnx.ModelProto or hf://OWNER/REPO",
        )
    from google.protobuf.message import EncodeError

    try:
        return bytes(model.SerializeToString())
    except (ValueError, EncodeError) as error:
        raise ModelError(
            "the model is larger than the 2 GiB that one protobuf message can hold",
            hint="save it with `save_as_external_data=True`, and give its path",
        ) from error


def _open(path: Path) -> int:
    if not path.is_file():
        raise ModelError(f"{str(path)!r} is not a regular file", hint="save the model to a file")
    try:
        return os.open(path, os.O_RDONLY)
    except OSError as error:
        raise ModelError(
            f"cannot read {str(path)!r}: {error.strerror}", hint="check the file's permissions"
        ) from error


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest_of(file: int) -> str:
    known, version = _DIGESTS.get({}), _version(os.fstat(file))
    if version not in known:
        known[version] = digest_of_pieces(_pieces(file))
    return known[version]


def _pieces(file: int) -> Iterator[bytes]:
    at = 0
    while piece := os.pread(file, _PIECE, at):
        yield piece
        at += len(piece)
