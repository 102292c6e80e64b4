"""A folder of plans, weights, kernels and tuning results that any number of processes may share.

An entry is written aside and renamed, so a reader sees all of it or none. It starts with a
checksum of its format, kind, key and content, so a damaged or misplaced one is a miss. A cache that
cannot be written only makes the next start slower. Entries hold code that will run, so one that
another ordinary user could have written is a miss too.
"""

import functools
import json
import mmap
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from shoal.base.files import Replacement
from shoal.base.memory import allocate
from shoal.base.notes import warn_once
from shoal.base.ownership import is_open_to_others
from shoal.errors import DataError

KINDS = ("plans", "constants", "kernels", "tuning")
# Folders, each with the files of a model that a job's driver sent to this machine.
MODELS = "models"
_FORMAT = b"shoal cache 1"
_CHECKSUM_BYTES = 16
_OURS = re.compile(r"[0-9a-f]{32}(\..+\.partial)?")
_DAY = 24 * 3600
_COMPUTING = (
    "base",
    "wire",
    "model",
    "ir",
    "operators",
    "analysis",
    "plan",
    "tuning",
    "backends",
    "runtime",
)


def digest(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def digest_of_pieces(pieces: Iterable[bytes]) -> str:
    state = xxhash.xxh3_128()
    for piece in pieces:
        state.update(piece)
    return state.hexdigest()


def key_of(*parts: object) -> str:
    """A key for whatever follows from `parts` and from this version of shoal's code."""
    return digest(repr((code_digest(*_COMPUTING), parts)).encode())


@functools.cache
def code_digest(*packages: str) -> str:
    """Of the source of these packages of shoal, or of all of it for "."."""
    folders = [Path(__file__).parents[1] / package for package in packages]
    # A renamed package would otherwise count for nothing, and stale code would be served.
    assert all(folder.is_dir() for folder in folders), packages
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    return digest_of_pieces(file.read_bytes() for file in files)


class Cache:
    """The tuning results that it has read or written are noted, for a job's workers to share."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        folder = folder or os.environ.get("SHOAL_CACHE_DIR")
        if not folder:
            import platformdirs

            folder = platformdirs.user_cache_dir("shoal")
        self.folder = Path(os.path.abspath(os.path.expanduser(folder)))
        self.tuning_read: dict[str, bytes] = {}
        self.tuning_written: dict[str, bytes] = {}

    def get(self, kind: str, key: str, *, mapped: bool = False) -> NDArray[np.uint8] | None:
        """An entry that is `mapped` takes memory only for the pages that are read from now on."""
        path = self.folder / kind / key
        try:
            if not self._is_safe(kind):
                return None
            with path.open("rb") as file:
                if is_open_to_others(status := os.fstat(file.fileno())):
                    self._warn()
                    return None
                checksum = file.read(_CHECKSUM_BYTES)
                if mapped:  # Entries are replaced, and never written over.
                    pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
                    content = np.frombuffer(pages, np.uint8, offset=_CHECKSUM_BYTES)
                else:
                    content = allocate(max(0, status.st_size - _CHECKSUM_BYTES))
                    file.readinto(content.data)
        except (OSError, MemoryError, ValueError):
            return None
        if checksum != _checksum(kind, key, content):
            return None
        if mapped:
            pages.madvise(mmap.MADV_DONTNEED)
        if time.time() - status.st_mtime > _DAY:  # `prune` goes by the last use.
            with suppress(OSError):
                path.touch()
        if kind == "tuning":
            self.tuning_read[key] = bytes(content)
        return content

    def put(self, kind: str, key: str, content: bytes | memoryview) -> bool:
        """Returns whether `get` can be expected to find the entry."""
        array = np.frombuffer(content, np.uint8)
        if kind == "tuning":
            self.tuning_written[key] = bytes(content)
        with suppress(OSError):
            self._make(kind)
            entry = self.folder / kind / key
            aside = entry.with_name(f"{key}.{os.urandom(4).hex()}.partial")
            with Replacement(entry, aside, private=True) as new:
                new.file.write(_checksum(kind, key, array))
                new.file.write(array.data)
                new.commit(sync=False)  # What a power cut tears fails its checksum.
            return self._is_safe(kind)
        return False

    def model_folder(self, key: str) -> Path:
        """Where a model that was sent to this machine is kept. It need not exist yet."""
        with suppress(OSError):
            self._make(MODELS)
            if not self._is_safe(MODELS):
                return Path(_private_folder().name) / key
        return self.folder / MODELS / key

    def _make(self, kind: str) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        (self.folder / kind).mkdir(0o755, exist_ok=True)

    def _is_safe(self, kind: str) -> bool:
        """Whether no other user can put a file, or a link to one, among the entries of a kind."""
        outer, inner = self.folder.stat(), (self.folder / kind).stat()
        is_reachable = bool(outer.st_mode & (stat.S_IXGRP | stat.S_IXOTH))
        is_open = is_open_to_others(outer, may_be_sticky=True) or (
            is_reachable and is_open_to_others(inner)
        )
        if is_open:
            self._warn()
        return not is_open

    def _warn(self) -> None:
        warn_once(
            f"ignoring entries in the cache {self.folder} that another user could have written; "
            "make it writable by you alone, or name another with --cache-dir or SHOAL_CACHE_DIR"
        )

    def require_writable(self) -> None:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise DataError(
                f"cannot write to the cache {self.folder}: {error.strerror}",
                hint="name another folder with --cache-dir or SHOAL_CACHE_DIR",
            ) from error

    def remember(self, kind: str, key: str, make: Callable[[], bytes]) -> bytes:
        """The entry, made and stored first if it is missing."""
        found = self.get(kind, key)
        if found is not None:
            return bytes(found)
        content = make()
        self.put(kind, key, content)
        return content

    def get_json(self, kind: str, key: str) -> Any:
        content = self.get(kind, key)
        return None if content is None else json.loads(bytes(content))

    def put_json(self, kind: str, key: str, data: object) -> None:
        self.put(kind, key, json.dumps(data, separators=(",", ":")).encode())

    def prune(self, unused_days: float | None) -> tuple[int, int]:
        """Remove entries unused for so long, or all. Returns the files and bytes removed.

        Files that shoal did not name are left alone, in case the folder is used for more.
        """
        files = size = 0
        for path in (path for kind in (*KINDS, MODELS) for path in self.folder.glob(f"{kind}/*")):
            with suppress(FileNotFoundError):
                status = path.lstat()
                age = (time.time() - status.st_mtime) / _DAY
                abandoned = path.suffix == ".partial" and age > 1
                stale = unused_days is None or age > unused_days or abandoned
                if not (stale and _OURS.fullmatch(path.name)):
                    continue
                if not path.is_dir():
                    path.unlink()
                    files, size = files + 1, size + status.st_size
                elif path.parent.name == MODELS and not path.is_symlink():
                    sizes = [each.lstat().st_size for each in path.rglob("*") if each.is_file()]
                    shutil.rmtree(path)
                    files, size = files + len(sizes), size + sum(sizes)
        return files, size


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="shoal-")


def _checksum(kind: str, key: str, content: NDArray[np.uint8]) -> bytes:
    state = xxhash.xxh3_128(_FORMAT + f"/{kind}/{key}/".encode())
    state.update(content.data)
    return state.digest()
