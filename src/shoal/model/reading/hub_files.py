"""Files on the Hugging Face Hub: their addresses, their places in its cache, and downloading.

Importing huggingface_hub's downloader takes longer than a small job, so its cache, whose
layout is documented and stable, is read directly. The library is used only on a miss.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from shoal.base.cache import digest
from shoal.errors import ModelError

FORM = "hf://OWNER/REPO[@REVISION][/PATH]"
# One slash is accepted too, because `Path` collapses the two.
_SCHEME = re.compile(r"hf://?")
_ADDRESS = re.compile(
    r"(?:models/)?+(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")


class OfflineError(ModelError):
    """The file is not in the cache, and the Hub may not be asked whether it exists."""


@dataclass(frozen=True)
class HubFile:
    """A file or folder of a repository. The `path` of its root is empty."""

    repo: str
    revision: str
    path: str

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return f"hf://{self.repo}{revision}/{self.path}".removesuffix("/")

    @property
    def is_folder(self) -> bool:
        return not self.path or not (PurePosixPath(self.path).suffix or self.cached())

    def neighbour(self, path: str) -> "HubFile":
        """Another file of the same commit, even if the branch has moved since."""
        return replace(self, revision=self._commit(), path=path)

    def cached(self) -> Path | None:
        path = self._folder() / "snapshots" / self._commit() / self.path
        return path if os.path.isfile(path) else None

    def known_absent(self) -> bool:
        theirs = self._folder() / ".no_exist" / self._commit() / self.path
        return os.path.isfile(theirs) or os.path.isfile(self._record("absent", self.path))

    def _record(self, *parts: str) -> Path:
        """Where shoal keeps an answer about this commit that the library does not.

        A mirror may lack files that the Hub has, so each server's answers are kept apart.
        """
        server = digest(os.fsencode(os.environ.get("HF_ENDPOINT", "")))
        return self._folder().joinpath(".shoal", server, self._commit(), *parts)

    def _folder(self) -> Path:
        return _cache_root() / f"models--{self.repo.replace('/', '--')}"

    def _commit(self) -> str:
        try:
            return (self._folder() / "refs" / self.revision).read_text().strip() or self.revision
        except (OSError, ValueError):
            return self.revision


def parse_address(name: str) -> HubFile | None:
    scheme = _SCHEME.match(name)
    if scheme is None:
        return None
    if address := _ADDRESS.fullmatch(name, scheme.end()):
        revision = unquote(address["revision"] or "main")
        file = HubFile(address["repo"], revision, (address["path"] or "").rstrip("/"))
        if stays_inside(file.path or ".") and stays_inside(file.revision):
            return file
    raise ModelError(f"{name!r} does not name a model on the Hub", hint=f"write it as {FORM}")


def from_cache_path(name: str) -> HubFile | None:
    path, root = Path(os.path.abspath(name)), _cache_root()
    inside = path.relative_to(root).as_posix() if path.is_relative_to(root) else ""
    found = re.fullmatch(r"models--([^/]+?)--([^/]+)/snapshots/([^/]+)/(.+)", inside)
    return HubFile(f"{found[1]}/{found[2]}", found[3], found[4]) if found else None


def stays_inside(relative: str) -> bool:
    parts = relative.replace("\\", "/").split("/")
    return parts[0] != "" and ".." not in parts and not os.path.isabs(relative)


def _cache_root() -> Path:
    env = os.environ
    home = env.get("HF_HOME", os.path.join(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    root = env.get("HF_HUB_CACHE", env.get("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub")))
    return Path(os.path.abspath(os.path.expandvars(os.path.expanduser(root))))


def require(file: HubFile) -> Path:
    if found := fetch(file):
        return found
    raise ModelError(
        f"{file.repo} has no file {file.path!r}",
        hint="check the repository's name and the path (ONNX files are often under onnx/); "
        f"if the file is new, fetch it with `hf download {file.repo} {file.path}`",
    )


def fetch(file: HubFile) -> Path | None:
    """The file on this machine, or None if the repository does not have it."""
    return file.cached() or (None if file.known_absent() else _download(file))


def has_news(file: HubFile) -> bool:
    """Ask again for a file that was absent. Whether it has come, or its branch has moved."""
    before = file._commit()
    with suppress(ModelError):
        return bool(_download(file)) or file._commit() != before
    return False


def list_repository(file: HubFile) -> list[str]:
    """The paths of all files in this one's repository."""
    with suppress(OSError, ValueError):
        return list(json.loads(file._record("files.json").read_bytes()))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import HfApi

    try:
        info = HfApi().model_info(file.repo, revision=file._commit())
    except Exception as error:
        raise _explain(file, error) from error
    paths = [each.rfilename for each in info.siblings or () if stays_inside(each.rfilename)]
    _remember(replace(file, revision=info.sha or ""), ("files.json",), json.dumps(paths))
    return paths


def _remember(file: HubFile, parts: tuple[str, ...], content: str) -> None:
    """Only a commit never changes. A cache that cannot be written just costs a request."""
    if _COMMIT.fullmatch(file._commit()):
        with suppress(OSError):
            (record := file._record(*parts)).parent.mkdir(parents=True, exist_ok=True)
            record.write_text(content)


def _download(file: HubFile) -> Path | None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, hf_hub_download

    try:
        path = hf_hub_download(
            file.repo, file.path, revision=file.revision, cache_dir=_cache_root()
        )
    except errors.LocalEntryNotFoundError as error:
        # Its cause is the answer of the last try. Mirrors give a 404 without the Hub's error code.
        if _status(cause := error.__cause__ or error) == 404:
            _remember(file, ("absent", file.path), "")
            return None
        raise _explain(file, cause) from error
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # The HTTP client, and so its errors, varies with the version.
        raise _explain(file, error) from error
    # The downloader resolves links in the cache's path, and a later hit would not.
    return file.cached() or Path(path)


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explain(file: HubFile, error: BaseException) -> ModelError:
    from huggingface_hub import errors

    if isinstance(error, errors.OfflineModeIsEnabled):
        return OfflineError(
            f"{file} is not in the Hugging Face cache, and offline mode is on",
            hint="unset HF_HUB_OFFLINE to download it, or give the path of a local file",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(
            f"{file.repo} has no revision {file.revision!r}",
            hint="name a branch, tag or commit after the @, or leave it out",
        )
    if isinstance(error, errors.HFValidationError) or _status(error) in (401, 403, 404):
        return ModelError(
            f"{file} does not exist on the Hub, or you have no access to it",
            hint="check the spelling; for a private or gated model, run `hf auth login`",
        )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return ModelError(
        f"cannot download {file}: {reason}",
        hint=f"check the network, HF_ENDPOINT and the free space in {_cache_root()}, "
        "or give the path of a local file",
    )
