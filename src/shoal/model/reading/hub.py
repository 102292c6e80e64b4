"""Finds a model, and the files that go with it, on disk or on the Hugging Face Hub.

A model is named by its file, or by a folder or repository, which stands for its plain ONNX file.
A folder with several graphs that belong together has no such file. `onnx_files` lists them, and
`find_beside` serves it all the same.
"""

import os
import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from shoal.base.notes import warn_once
from shoal.errors import ModelError
from shoal.model.reading.hub_files import (
    FORM,
    HubFile,
    OfflineError,
    fetch,
    from_cache_path,
    has_news,
    list_repository,
    parse_address,
    require,
    stays_inside,
)

# Exporters write the first, and publishers add the second. This is sentence-transformers' order.
_USUAL_FILES = ("model.onnx", "onnx/model.onnx")
# As other libraries and a browser name one.
_REPOSITORY = re.compile(r"(?:https://huggingface\.co/)?(\w[\w-]*/[\w.-]+)(?<!\.onnx)")
_EXPORT = "optimum-cli export onnx --model"


class _NoPlainFileError(ModelError):
    """A folder has no ONNX file, or several of which none is clearly the model."""


def locate(model: str | os.PathLike[str]) -> Path:
    """The model's file on this machine, downloaded if need be.

    Symbolic links are left as they are: the Hub's cache keeps neighbours beside the link.
    """
    name = os.fspath(model)
    if remote := parse_address(name):
        return require(_remote_model(remote))
    if not os.path.exists(name):
        address = f"hf://{repo[1]}" if (repo := _REPOSITORY.fullmatch(name)) else FORM
        raise ModelError(
            f"model {name!r} does not exist",
            hint=f"give an .onnx file or its folder, or a model on the Hub as {address}",
        )
    return _local_model(Path(name))


def onnx_files(folder: str | os.PathLike[str]) -> list[str]:
    """The ONNX files in a folder or repository and one level down, as paths from there."""
    if remote := parse_address(os.fspath(folder)):
        paths = map(PurePosixPath, list_repository(remote))
        inside = [
            each.relative_to(remote.path) for each in paths if each.is_relative_to(remote.path)
        ]
        return sorted(
            str(each) for each in inside if each.suffix == ".onnx" and len(each.parts) < 3
        )
    found = [*Path(folder).glob("*.onnx"), *Path(folder).glob("*/*.onnx")]
    return sorted(each.relative_to(folder).as_posix() for each in found if each.is_file())


def find_beside(model: str | os.PathLike[str], filename: str) -> Path | None:
    """The nearest file of this name in the model's folder or above it.

    A folder that is named as the model goes before its onnx/, whose copies the model's own library
    does not read. On disk the search ends at the folder's parent; on the Hub, at the repository's
    root. A failed download is an error, never a sign that there is no such file. Offline, only the
    cache counts.
    """
    remote = parse_address(os.fspath(model))
    if remote is None:
        return next(filter(os.path.isfile, (x / filename for x in _local_folders(model))), None)
    named = PurePosixPath(remote.path)
    try:
        remote = _remote_model(remote)
    except _NoPlainFileError:
        remote = _inside(remote, _USUAL_FILES[-1])
    is_unknown = False
    parents = list(PurePosixPath(remote.path).parents)
    if parents[0] == named / "onnx":
        parents[:2] = named, named / "onnx"
    for parent in parents:
        candidate = remote.neighbour(str(parent / filename))
        # An onnx/ folder holds an export of the model above it, so that one's copy will do.
        if parent.name == "onnx" and not candidate.cached():
            above = remote.neighbour(str(parent.parent / filename)).cached()
            if above:
                return above
        try:
            if found := fetch(candidate):
                return found
        except OfflineError:
            is_unknown = True
    if is_unknown:
        warn_once(
            f"going without {filename}, as offline mode is on and the cache does not have it; "
            f"if {remote.repo} has one, run once without HF_HUB_OFFLINE"
        )
    return None


def find_relative(model: str | os.PathLike[str], file: Path, relative: str) -> Path | None:
    """A file that is named by `file`, which `find_beside` gave for this model."""
    if not stays_inside(relative):
        raise ModelError(
            f"{file} refers to {relative!r}, which is outside its folder",
            hint="correct the file, or fetch it again",
        )
    if parse_address(os.fspath(model)) and (remote := from_cache_path(str(file))):
        return fetch(remote.neighbour(str(PurePosixPath(remote.path).parent / relative)))
    return path if os.path.isfile(path := file.parent / relative) else None


def _local_model(path: Path) -> Path:
    if not os.path.isdir(path):
        return path
    usual = next(filter(os.path.isfile, (path / name for name in _USUAL_FILES)), None)
    folder = shlex.quote(str(path))
    export = f"`{_EXPORT} {folder} --task TASK {folder}/onnx`"
    return usual or path / _plain_file(str(path), onnx_files(path), export)


def _local_folders(model: str | os.PathLike[str]) -> list[Path]:
    given = Path(os.path.abspath(model))
    try:
        folder = _local_model(given).parent
    except _NoPlainFileError:
        folder = given / "onnx"
    if folder == given / "onnx":
        return [given, folder]
    # A folder that is named as the model is all of it, unless it is only the export.
    return [folder] if folder == given and folder.name != "onnx" else [folder, folder.parent]


def _remote_model(remote: HubFile) -> HubFile:
    if not remote.is_folder:
        return remote
    usual = [_inside(remote, name) for name in _USUAL_FILES]
    if found := next(filter(HubFile.cached, usual), None) or next(filter(fetch, usual), None):
        return found
    if remote.path and fetch(remote):  # It is a file after all, with no extension.
        return remote
    files = onnx_files(str(remote))
    if not files and has_news(usual[-1]):  # Publishers often add an export later.
        return _remote_model(remote)
    # An export lacks sentence-transformers' settings, such as its limit of tokens.
    export = (
        f"`{_EXPORT} {remote.repo} FOLDER`, add the model's settings with "
        f"`hf download {remote.repo} --include '*.json' --local-dir FOLDER`, and give that folder"
    )
    return _inside(remote, _plain_file(str(remote), files, export))


def _inside(folder: HubFile, path: str) -> HubFile:
    return replace(folder, path=posixpath.join(folder.path, path))


def _plain_file(folder: str, files: Sequence[str], export: str) -> str:
    """The only one, or the one of which all others are variants, as `net_int8` is of `net`."""
    if not files:
        raise _NoPlainFileError(
            f"{folder} has no ONNX file",
            hint=f"install optimum-onnx, and export it with {export}",
        )
    plain = min(files, key=len)
    variants = tuple(plain.removesuffix(".onnx") + mark for mark in "._-")
    if all(each.startswith(variants) for each in files):
        return plain
    raise _NoPlainFileError(
        f"{folder} has several ONNX files, and none is clearly the model: {', '.join(files)}",
        hint=f"name one, such as {shlex.quote(f'{folder}/{files[0]}')}",
    )


def fetch_relative(model: str | os.PathLike[str], relative: str) -> Path:
    """A file that the model names, such as its external weights, downloaded if need be.

    For a model on the Hub, `model` may be its address or the path that `locate` gave.
    """
    name = os.fspath(model)
    outside = f"model {name!r} refers to {relative!r}, which is outside its folder"
    if not stays_inside(relative):
        raise ModelError(outside, hint="export the model again with its external data beside it")
    own = locate(name) if parse_address(name) else _local_model(Path(name))
    local = own.parent / relative
    missing = f"model {name!r} is missing external data"
    if not os.path.isfile(local) and (remote := from_cache_path(str(own))):
        path = posixpath.normpath(posixpath.join(posixpath.dirname(remote.path), relative))
        try:
            local = require(remote.neighbour(path))
        except ModelError as error:
            raise ModelError(f"{missing}: {error.message}", error.hint) from error
    if not os.path.isfile(local):
        raise ModelError(
            f"{missing}: {str(local)!r} does not exist",
            hint="copy the model's external data files along with it",
        )
    if not _belongs_with(local.resolve(), own):
        raise ModelError(
            f"{outside}, by way of a symbolic link",
            hint="replace the link by the file itself, or by a hard link to it",
        )
    return local


def _belongs_with(target: Path, model: Path) -> bool:
    """Whether a file, with its links followed, is one that the model may read."""
    folder = model.parent.resolve()
    if target.is_relative_to(folder) or target.parent == model.resolve().parent:
        return True
    # In a Hugging Face cache, wherever it is, a snapshot's files are links to the blobs of its
    # repository, and those may be links to blobs that repositories share.
    repositories = (above.parent for above in folder.parents if above.name == "snapshots")
    return any(
        target.parent == repository / "blobs"
        or (
            repository.name.startswith("models--")
            and target.parent.parent == repository.parent / "blobs"
        )
        for repository in repositories
    )
