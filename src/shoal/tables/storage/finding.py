"""Turns what the user typed into files, and tells each file's format."""

import glob
import os
import re
import stat
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import BinaryIO

from shoal.errors import DataError
from shoal.tables.media import IMAGES, MEDIA, RECORDINGS, Medium
from shoal.tables.source import Wanted
from shoal.tables.storage.files import COMPRESSED_SUFFIXES, File, Spool, omitted

_FORMATS = {
    "csv": (".csv", ".tsv", ".tab", ".psv", ".txt"),
    "jsonl": (".jsonl", ".ndjson"),
    "json": (".json",),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
    "npy": (".npy",),
    "xlsx": (".xlsx", ".xlsm"),
}
_MAGIC = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "xlsx",
}
_DOCUMENT_SUFFIXES = (".txt", ".md", ".markdown")
_ABOUT_A_TABLE = re.compile(r"readme|licen[cs]e|notice|changelog|citation", re.IGNORECASE)
_BYTE_ORDER_MARKS = b"\xef\xbb\xbf\xff\xfe\0"
_WILDCARD = re.compile(r"[*?\[]")
_READS = (
    "shoal reads .csv, .tsv, .txt, .jsonl, .json, .parquet, .arrow, .npy and .xlsx files, "
    "local images and recordings, and .txt and .md documents for a model of text"
)
STANDARD_INPUT = "standard input"


def find_files(address: str) -> tuple[list[File], list[str]]:
    """The files that an address names, in natural order, and a note of any left out."""
    if address == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise DataError("nothing is piped to standard input", hint="pipe a table, or name one")
        return [_spooled(STANDARD_INPUT, sys.stdin.buffer)], []
    address = _with_both_slashes(address)
    root = root_of(address)
    if address.startswith("s3://"):
        files = _remote(address)
        if [file.name for file in files] == [address]:
            return files, []
    elif _is_url(address):
        raise DataError(
            f"cannot read {address}", hint="download it first, or give an s3:// address"
        )
    elif root == address and not os.path.isdir(address):
        return [_local(address)], []
    else:
        files = [_local(name) for name in _local_names(address) if not _is_hidden(name, root)]
    return _parts([file for file in files if not _is_hidden(file.name, root)], address)


def find_media(address: str, wanted: Wanted) -> tuple[Medium, list[str], list[str]] | None:
    """The images or recordings at an address, in natural order, and the other files there."""
    root = root_of(address)
    if address == "-" or _is_url(address):
        return None
    if root == address and not os.path.isdir(address):
        named = (medium for medium in MEDIA if medium.has_suffix(address))
        return next(((medium, [address], []) for medium in named if os.path.exists(address)), None)
    # Cameras start names with "_", so only a dot hides an image.
    names = [name for name in _local_names(address) if not _is_dotted(name, root)]
    media = {name: _medium_of(name) for name in names}
    # Albums have covers, and cameras make films, so it is the model that settles it.
    has_no_others = IMAGES not in media.values() and not any(map(_named_format, names))
    medium = (
        RECORDINGS if wanted.audio or (has_no_others and RECORDINGS in media.values()) else IMAGES
    )
    own = sorted((name for name in names if media[name] is medium), key=_natural)
    if not own:
        return None
    others = sorted((name for name in names if media[name] is not medium), key=_natural)
    formats = [_named_format(name) for name in others if not _is_hidden(name, root)]
    # Text beside images describes them, but binary tables could hold the images themselves.
    holders = sum(kind in ("parquet", "arrow", "npy") for kind in formats)
    has_tables = any(formats) or any(not _suffix(name) for name in others)
    if holders >= len(own) or (has_tables and medium is IMAGES and not wanted.images()):
        return None
    return medium, own, others


def find_documents(
    address: str, takes_documents: Callable[[], bool]
) -> tuple[list[File], list[str]] | None:
    """The documents that an address names, in natural order, and the other files."""
    address = _with_both_slashes(address)
    root, remote = root_of(address), {}
    if address.startswith("s3://") and takes_documents():
        remote = {file.name: file for file in _remote(address)}
        names = set(remote)
    elif address == "-" or _is_url(address):
        return None
    else:
        names = _local_names(address)
    # Site generators start names with "_", so only a dot hides a document.
    shown = sorted((x for x in names if not _is_dotted(x, root)), key=_natural)
    documents = [name for name in shown if _suffix(name) in _DOCUMENT_SUFFIXES]
    others = [name for name in shown if _suffix(name) not in _DOCUMENT_SUFFIXES]
    tables = sum(bool(_named_format(x)) for x in others if not _is_hidden(x, root))
    own = sum(not _ABOUT_A_TABLE.match(os.path.basename(name)) for name in documents)
    if not documents or (tables and own <= tables) or not takes_documents():
        return None
    return [remote.get(name) or _local(name) for name in documents], others


def is_plain_text(name: str) -> bool:
    return _suffix(name) == ".txt"


def _with_both_slashes(address: str) -> str:
    """A Path drops one of the two."""
    return re.sub(r"^s3:/+", "s3://", address)


def _is_url(address: str) -> bool:
    return bool(re.match(r"\w\w+:/", address)) and not os.path.lexists(address)


def _remote(address: str) -> list[File]:
    from shoal.tables.storage import s3

    root, pattern = root_of(address), address.rstrip("/").split("/")
    files = s3.find(address, root)
    return [
        x
        for x in files
        if root == address or x.name == address or _matches(x.name.split("/"), pattern)
    ]


def _medium_of(name: str) -> Medium | None:
    """By its extension, or failing a known one by its first bytes."""
    named = next((medium for medium in MEDIA if medium.has_suffix(name)), None)
    if named or _named_format(name) or not os.path.isfile(name):
        return named
    try:
        with open(name, "rb", buffering=0) as file:
            head = file.read(12)
    except OSError:
        return None
    return next((medium for medium in MEDIA if medium.surely_starts(head)), None)


def _local_names(address: str) -> set[str]:
    matches = [address] if root_of(address) == address else glob.glob(address, recursive=True)
    return {name for match in matches for name in _below(match)}


def root_of(address: str) -> str:
    """An address up to its last folder before any wildcard. A name that exists has none."""
    wildcard = None if os.path.lexists(address) else _WILDCARD.search(address)
    return address[: address.rfind("/", 0, wildcard.start()) + 1] if wildcard else address


def detect_format(file: File) -> str:
    """A binary format shows in a file's first bytes. Text goes by its extension, if it has one."""
    head = file.head(4096)
    if binary := next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None):
        return binary
    kind = _named_format(file.name)
    if kind not in (None, "json"):
        return str(kind)
    if kind is None and _suffix(file.name) and not isinstance(file, Spool):
        raise DataError(f"cannot tell the format of {file.name} from its extension", hint=_READS)
    # Brackets are ASCII in every encoding, apart from the zeros of the wide ones.
    start = head.lstrip(_BYTE_ORDER_MARKS).replace(b"\0", b"").decode("latin-1").lstrip()
    if re.match(r"\[\s*[\[\]{]", start) or (kind and start.startswith("[")):
        return "json"
    return "jsonl" if kind or start.startswith("{") else "csv"


def _suffix(name: str) -> str:
    path = PurePath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSED_SUFFIXES else path).suffix


def _named_format(name: str) -> str | None:
    suffix = _suffix(name)
    return next((kind for kind, suffixes in _FORMATS.items() if suffix in suffixes), None)


def _local(name: str) -> File:
    file = File(name, 0)
    with file.explained():
        found = os.stat(name)
        if stat.S_ISFIFO(found.st_mode):
            with open(name, "rb") as pipe:
                return _spooled(name, pipe)
    if not stat.S_ISREG(found.st_mode):
        raise DataError(f"{name} is a device, not a file", hint=_READS)
    file.size = found.st_size
    return file


def _spooled(name: str, stream: BinaryIO) -> File:
    return Spool(name, iter(lambda: stream.read(1 << 20), b""))


def _below(name: str) -> list[str]:
    if not os.path.isdir(name):
        return [name]

    def fail(error: OSError) -> None:
        with File(error.filename, 0).explained():
            raise error

    found = []
    # The real folders on the way to each one, so that a link back to one is not followed.
    above = {name: {os.path.realpath(name)}}
    for folder, inner, names in os.walk(name, onerror=fail, followlinks=True):
        found += [os.path.join(folder, each) for each in names]
        own = above.pop(folder)
        real = {each: os.path.realpath(os.path.join(folder, each)) for each in inner}
        inner[:] = [each for each in inner if real[each] not in own]
        above |= {os.path.join(folder, each): own | {real[each]} for each in inner}
    return found


def _is_dotted(name: str, root: str) -> bool:
    return any(step.startswith(".") for step in name.removeprefix(root).split("/"))


def _is_hidden(name: str, root: str) -> bool:
    """Whether this is a writer's own file, such as _SUCCESS, or a spreadsheet's lock."""
    steps = name.removeprefix(root).split("/")
    return any(step.startswith((".", "_", "~$")) and "=" not in step for step in steps)


def _matches(steps: list[str], pattern: list[str]) -> bool:
    """Whether a path is, or is below, one that the pattern names."""
    if not pattern or not steps:
        return not pattern
    if pattern[0] == "**":
        return any(_matches(steps[at:], pattern[1:]) for at in range(len(steps)))
    return fnmatchcase(steps[0], pattern[0]) and _matches(steps[1:], pattern[1:])


def _parts(files: list[File], address: str) -> tuple[list[File], list[str]]:
    files = sorted((file for file in files if file.size), key=lambda file: _natural(file.name))
    # Hadoop's parts have no extension.
    parts = [file for file in files if _named_format(file.name)] or [
        file for file in files if not _suffix(file.name)
    ]
    if not parts:
        raise DataError(f"found no table in {address}, and no image", hint=_READS)
    examples = {_suffix(file.name): file.name for file in parts}
    if len(examples) > 1:
        first, second, *_ = examples.values()
        raise DataError(
            f"{address} holds files of different formats, such as {first} and {second}",
            hint=f"choose the parts with a pattern in quotes, such as '*{_suffix(first)}'",
        )
    chosen = set(parts)
    others = [file.name for file in files if file not in chosen]
    return parts, [omitted(others, "not a table")] if others else []


def _natural(name: str) -> tuple[list[str | int], str]:
    """Puts part-2 before part-10."""
    pieces = re.split(r"(\d+)", name.casefold())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name
