"""Objects on S3, or on the server that AWS_ENDPOINT_URL names."""

import os

import pyarrow as pa
from pyarrow import fs

from shoal.data.readers.files import File
from shoal.errors import DataError, UnsupportedError

_HINT = (
    "check the address, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and, "
    "for a server other than Amazon's, AWS_ENDPOINT_URL"
)


class S3File(File):
    hint = _HINT

    def __init__(self, store: fs.FileSystem, info: fs.FileInfo) -> None:
        super().__init__(f"s3://{info.path}", info.size)
        self.paths = []
        self._store, self._info = store, info

    def stamp(self) -> str:
        # Opened by its path, so that the server is asked for the object's tag.
        with self.explained(), self._store.open_input_file(self._info.path) as raw:
            return f"{raw.size()}:{sorted(raw.metadata().items())}"

    def _open(self) -> pa.NativeFile:
        return self._store.open_input_file(self._info.path)


def find(address: str, fixed: str) -> list[File]:
    """The object at an address, or else all objects below `fixed`, its part without wildcards."""
    path, folder = (each.removeprefix("s3://").rstrip("/") for each in (address, fixed))
    if not folder:
        raise DataError(f"{address} names no bucket", hint="write s3://BUCKET/PATH")
    try:
        store = _connect(folder.partition("/")[0])
        if (info := store.get_file_info(path)).is_file:
            return [S3File(store, info)]
        found = store.get_file_info(fs.FileSelector(folder, recursive=True))
    except FileNotFoundError as error:
        raise DataError(f"cannot read {address}: there is no such object", hint=_HINT) from error
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"cannot read {address}: {error}", hint=_HINT) from error
    return [S3File(store, info) for info in found if info.is_file]


def _connect(bucket: str) -> fs.FileSystem:
    try:
        from pyarrow.fs import S3FileSystem
    except ImportError as error:
        raise UnsupportedError(
            "this build of pyarrow cannot read S3", hint="install pyarrow from PyPI"
        ) from error
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    # Amazon is asked for a bucket's region only if the bucket is Amazon's.
    region = region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket))
    return S3FileSystem(region=region, endpoint_override=endpoint or None)
