"""Work out which kind of autotuning file some bytes are, and decode them.

Protobuf has no magic number, and nearly any bytes parse as some message with unknown fields. So a
reading counts only if the outer fields fit, and either a payload's type URL vouches for it or
every field in it is understood.
"""

import codecs
import contextlib
import re
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from shoal.errors import DataError
from shoal.wire import binary, text
from shoal.wire.autotuning import AutotuneResult, AutotuneResults, AutotuningLog, AutotuningLogs

MAX_BYTES = 32 << 20
MAX_ITEMS = 250_000

_CONTAINERS = (AutotuningLogs, AutotuningLog, AutotuneResults, AutotuneResult)
_TYPE_URL = re.compile(r"[\w.:/-]*/[A-Za-z_][\w.]*", re.ASCII)
_NEW_XLA = re.compile(
    r"^(instruction_profiles|codegen_version|codegen_options_fingerprint|per_backend_versions)\b",
    re.MULTILINE,
)

_KNOWN_HINT = (
    "shoal reads what `shoal tune --log` writes, and TensorFlow's and XLA's AutotuningLog,"
    " AutotuningLogs, AutotuneResults and AutotuneResult, as binary or text"
)
DAMAGED_HINT = "copy or write the file again, and let the program that writes it finish"
_LIMIT_HINT = "dump fewer operations into one file, or split a text file between two `logs` blocks"


@dataclass(frozen=True)
class DecodedLog:
    """`message` is one of the containers; a stream is gathered into an `AutotuningLogs`."""

    format: str
    message: Any
    skipped_fields: bool


def decode_file(path: Path) -> DecodedLog:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}", "name a log file") from error
    if _is_onnx(data) or (len(data) > MAX_BYTES and path.suffix == ".onnx"):
        raise DataError(
            f"{path} is an ONNX model, not an autotuning log",
            "`shoal tune MODEL --log FILE` writes a model's log",
        )
    if len(data) > MAX_BYTES:
        raise DataError(
            f"{path} is larger than a log's limit of {MAX_BYTES >> 20} MiB", _LIMIT_HINT
        )
    # Binary goes first, since a stream's first length can look like a byte order mark.
    if decoded := _BinaryReader(path).read(data):
        return decoded
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only free text is at risk from a wrong encoding, and protobuf writes that as escapes.
    source = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    if decoded := _read_text(path, source):
        return decoded
    raise _refusal(path, data, source)


def _read_text(path: Path, source: str) -> DecodedLog | None:
    first = text.first_name(source)
    containers = [c for c in _CONTAINERS if first in c.DESCRIPTOR.fields_by_name]
    if not containers:
        return None
    try:
        fields = text.parse(source)
        for container in containers:
            if all(field.name in container.DESCRIPTOR.fields_by_name for field in fields):
                message = container()
                skipped = bool(text.fill(message, fields))
                if _is_plausible(message):
                    return DecodedLog(f"{container.DESCRIPTOR.name}, text", message, skipped)
    except text.TextError as error:
        line = source.count("\n", 0, error.at) + 1
        raise DataError(
            f"{path} cannot be read as an autotuning log at line {line}: {error}",
            f"if it is a log, {DAMAGED_HINT}",
        ) from None
    return None


class _BinaryReader:
    """Counts messages before protobuf builds them, since two bytes can cost a hundred."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._items = 0

    def read(self, data: bytes) -> DecodedLog | None:
        for container in (*_CONTAINERS, None):
            self._items = 0
            with contextlib.suppress(DecodeError):
                message = self._whole(container, data) if container else self._stream(data)
                if _is_plausible(message):
                    name = container.DESCRIPTOR.name if container else "AutotuningLog stream"
                    return DecodedLog(f"{name}, binary", message, _has_unknown(message))
        return None

    def _stream(self, data: bytes) -> Any:
        logs = AutotuningLogs()
        for body in binary.split_delimited(data):
            logs.logs.append(self._whole(AutotuningLog, body))
        return logs

    def _whole(self, container: Any, data: bytes) -> Any:
        if not data:
            raise DecodeError("an empty message")
        seen: set[int] = set()
        for number, wire_type, body in binary.split_fields(data):
            self._count()
            field = container.DESCRIPTOR.fields_by_number.get(number)
            if field is None:
                # A log may have fields from a later schema, but those follow the ones we know.
                foreign = container is not AutotuningLog or not seen
            else:
                nested = field.type in (field.TYPE_MESSAGE, field.TYPE_STRING)
                foreign = wire_type != (binary.LENGTH if nested else binary.VARINT)
                # Protobuf would merge a repeat into the first, blending two files into one.
                foreign |= number in seen and not field.is_repeated
            if foreign:
                raise DecodeError(f"field {number} does not fit")
            seen.add(number)
            if container is AutotuningLogs:
                self._whole(AutotuningLog, body)
        message = container.FromString(data)
        if container is AutotuningLog and not _is_plausible(message):
            raise DecodeError("not a log")
        vouched = container is AutotuningLogs or _is_vouched_for(message)
        if not vouched and _has_unknown(message):
            raise DecodeError("unknown fields")
        return message

    def _count(self) -> None:
        self._items += 1
        if self._items > MAX_ITEMS:
            raise DataError(
                f"{self._path} has more records than a log's limit of {MAX_ITEMS:,}", _LIMIT_HINT
            )


def _is_vouched_for(message: Any) -> bool:
    if isinstance(message, AutotuningLog):
        return bool(_TYPE_URL.fullmatch(message.instr.type_url))
    return isinstance(message, AutotuneResults) and _is_plausible(message)


def _is_plausible(message: Any) -> bool:
    if isinstance(message, AutotuningLogs):
        return bool(message.logs) and all(map(_is_plausible, message.logs))
    if isinstance(message, AutotuningLog):
        if message.instr.ByteSize():
            return _is_vouched_for(message)
        return any(map(_is_plausible, message.results))
    if isinstance(message, AutotuneResults):
        entries = [*message.dots, *message.convs, *message.results]
        if not entries:
            return message.version in (1, 2, 3)
        return all((entry.device or entry.hlo) and entry.HasField("result") for entry in entries)
    return any(message.HasField(name) for name in ("key", "run_time", "failure"))


def _has_unknown(message: Any) -> bool:
    known = deepcopy(message)
    known.DiscardUnknownFields()
    return bool(known.ByteSize() != message.ByteSize())


def _is_onnx(data: bytes) -> bool:
    """A model opens with its IR version, then at most five short fields, then its graph."""
    if not data.startswith(b"\x08"):
        return False
    with contextlib.suppress(DecodeError):
        fields = [field[:2] for field in islice(binary.split_fields(data), 7)]
        return (7, binary.LENGTH) in fields and fields.count((1, binary.VARINT)) == 1
    return False


def _refusal(path: Path, data: bytes, source: str) -> DataError:
    """Say what the file is instead."""
    if not text.first_name(source):
        return DataError(f"{path} is empty", "nothing was tuned, or the writer was interrupted")
    if _NEW_XLA.search(source[:4096]):
        return DataError(
            f"{path} is in XLA's new autotune cache format, which shoal does not know",
            "dump it again with XLA_FLAGS=--xla_gpu_use_new_autotune_cache_format=false",
        )
    if re.match(r"\s*<(!doctype\s+html|html)", source[:4096], re.IGNORECASE):
        return DataError(
            f"{path} is an HTML page, not an autotuning log",
            "download the raw file, not the page that shows it",
        )
    if b"type.googleapis.com/" in data[:36] and not data.startswith(b"{"):
        return DataError(f"{path} is a truncated or damaged autotuning log", DAMAGED_HINT)
    return DataError(
        f"{path} is in a format that shoal does not know, or is a truncated log", _KNOWN_HINT
    )
