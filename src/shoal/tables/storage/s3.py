"""Objects on S3, or on the server that AWS_ENDPOINT_URL names."""

import ctypes
import os
import re
import shutil
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from shoal.errors import DataError, UnsupportedError
from shoal.tables.storage.files import REQUEST_BYTES, Cursor, File

_HINT = (
    "check the address, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, "
    "for a server other than Amazon's, AWS_ENDPOINT_URL"
)
_BLOCK_BYTES = REQUEST_BYTES
_HELD_BLOCKS = 64
_MOST_AHEAD_BYTES = 16 << 20
# The end of pyarrow's message, when a server refuses a request and names the bucket's region.
_OTHER_REGION = re.compile(r"the bucket is located in '([\w-]+)'")


class _Blocks:
    """The blocks that were read last, of all of a table's objects.

    Readers go back to a file's start and end many times, and read in small steps.
    """

    def __init__(self) -> None:
        self._held: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, name: str, raw: pa.NativeFile, start: int, stop: int, ahead: int) -> bytes:
        """If a request is needed, it also takes `ahead` bytes from `start` on."""
        wanted = range(start // _BLOCK_BYTES, (stop - 1) // _BLOCK_BYTES + 1)
        pieces = []
        with self._lock:
            for number in wanted:
                at = number * _BLOCK_BYTES
                if (name, number) not in self._held:
                    self._fetch(name, raw, at, max(stop, at + ahead))
                self._held.move_to_end((name, number))
                pieces.append(memoryview(self._held[name, number])[max(0, start - at) : stop - at])
            while len(self._held) > _HELD_BLOCKS:
                self._held.popitem(last=False)
        return b"".join(pieces)

    def _fetch(self, name: str, raw: pa.NativeFile, start: int, stop: int) -> None:
        size = min(raw.size(), stop + -stop % _BLOCK_BYTES) - start
        content = raw.read_at(size, start)
        if len(content) < size:
            raise OSError("it came cut short")
        for at in range(0, size, _BLOCK_BYTES):
            self._held[name, (start + at) // _BLOCK_BYTES] = content[at : at + _BLOCK_BYTES]


class S3File(File):
    hint = _HINT
    is_remote = True

    def __init__(self, store: fs.FileSystem, info: fs.FileInfo, blocks: _Blocks) -> None:
        super().__init__(f"s3://{info.path}", info.size)
        self._store, self._path, self._held = store, info.path, blocks
        self._is_stamped = False

    def stamp(self) -> str:
        # The first is of the object as it was opened. For each later one the server is asked again.
        with self.explained():
            raw = self._store.open_input_file(self._path) if self._is_stamped else self._raw
            self._is_stamped = True
            return f"{raw.size()}:{sorted(raw.metadata().items())}"

    @cached_property
    def _raw(self) -> pa.NativeFile:
        return self._store.open_input_file(self._path)

    def _open(self) -> pa.NativeFile:
        raw, run_start, run_stop = self._raw, 0, 0

        def read(size: int, start: int) -> bytes:
            """The longer a reader has gone straight on, the further it is likely to go."""
            nonlocal run_start, run_stop
            if not 0 <= start - run_stop <= _BLOCK_BYTES:
                run_start = start
            run_stop = start + size
            ahead = min(8 * (start - run_start), _MOST_AHEAD_BYTES)
            return self._held.read(self.name, raw, start, run_stop, ahead)

        return pa.PythonFile(Cursor(read, raw.size()), mode="r")


def find(address: str, fixed: str) -> list[File]:
    """The object at an address, or else all objects below `fixed`, its part without wildcards."""
    path, folder = (each.removeprefix("s3://").rstrip("/") for each in (address, fixed))
    if not folder:
        raise DataError(f"{address} names no bucket", hint="write s3://BUCKET/PATH")
    with _explained(f"cannot read {address}"):
        store, info = _look_up(path)
        if isinstance(info, OSError):
            raise info
        selector = fs.FileSelector(folder, recursive=True)
        found = [info] if info.is_file else store.get_file_info(selector)
    blocks = _Blocks()
    return [S3File(store, info, blocks) for info in found if info.is_file]


def check_writable(address: str) -> None:
    """Fail unless an empty object can be written beside this one, which is left alone."""
    with _writing(address) as (store, path):
        trial = f"{path.rpartition('/')[0]}/.shoal-{os.urandom(8).hex()}"
        store.open_output_stream(trial).close()
        with suppress(OSError):  # The right to write need not come with the right to delete.
            store.delete_file(trial)


def upload(local: Path, address: str) -> None:
    """The object appears whole, or else whatever was at the address stays."""
    with _writing(address) as (store, path), local.open("rb") as file:
        stream = store.open_output_stream(path, compression=None)
        try:
            shutil.copyfileobj(file, stream, _BLOCK_BYTES)
        except BaseException:
            # pyarrow cannot abort an upload, and publishes what it has when the stream is
            # closed or collected. So this one must never be.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(stream))
            raise
        stream.close()


@contextmanager
def _writing(address: str) -> Iterator[tuple[fs.FileSystem, str]]:
    path = re.sub(r"^s3:/+", "", address)
    bucket, _, key = path.partition("/")
    if not key or key.endswith("/"):
        raise DataError(f"{address} names no object", hint="write s3://BUCKET/PATH/NAME.parquet")
    with _explained(f"cannot write {address}"):
        store, info = _look_up(bucket)
        # Someone who may not look at a bucket may still be allowed to write to it.
        if not isinstance(info, OSError) and info.type == fs.FileType.NotFound:
            raise OSError("there is no such bucket")
        yield store, path


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        reason = "there is no such object" if isinstance(error, FileNotFoundError) else error
        raise DataError(f"{failure}: {reason}", hint=_HINT) from error


def _look_up(path: str, region: str | None = None) -> tuple[fs.FileSystem, fs.FileInfo | OSError]:
    """A client for the bucket's own region, and what the server says of the path."""
    store = _connect(path.partition("/")[0], region)
    try:
        return store, store.get_file_info(path)
    except OSError as error:
        other = _OTHER_REGION.search(str(error))
        return _look_up(path, other[1]) if other and not region else (store, error)


def _connect(bucket: str, region: str | None) -> fs.FileSystem:
    try:
        from pyarrow.fs import S3FileSystem
    except ImportError as error:
        raise UnsupportedError(
            "this build of pyarrow cannot reach S3", hint="install pyarrow from PyPI"
        ) from error
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if not region:
        # These say where the user works, and the bucket may be elsewhere.
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        # Amazon's directory knows nothing of other servers, or of its clouds that stand apart.
        if not endpoint and not region.startswith(("cn-", "us-gov-")):
            with suppress(OSError):
                region = fs.resolve_s3_region(bucket)
    return S3FileSystem(
        region=region,
        endpoint_override=endpoint or None,
        request_timeout=30,  # Seconds of silence. A busy server outlasts the default of 3.
        allow_delayed_open=True,  # A small object is then written by one request.
        background_writes=False,  # They would queue the whole file in memory.
    )
