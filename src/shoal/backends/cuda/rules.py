"""What the user rules out: engines on a denylist, and those whose answers vary from run to run."""

from __future__ import annotations

import os
import re
import tomllib
from dataclasses import dataclass
from typing import Any

from shoal.errors import DataError, InputError

DENYLIST, DETERMINISTIC = "SHOAL_CUDNN_DENYLIST", "SHOAL_DETERMINISTIC"

_KINDS = ("conv", "matmul", "attention")
_MOST_BYTES = 1 << 20
_FORM = (
    'each [[deny]] has `engine = 14`, `cudnn = ["9.19", "9.20.1"]`, and perhaps `graph = "conv"`'
)


@dataclass(frozen=True)
class CudnnRules:
    """`denied` has the kinds of graph and the engines that are banned for this cuDNN."""

    denied: frozenset[tuple[str, int]] = frozenset()
    deterministic: bool = False

    @classmethod
    def from_environment(cls, cudnn_version: str) -> CudnnRules:
        switch, path = os.environ.get(DETERMINISTIC, ""), os.environ.get(DENYLIST)
        if switch not in ("", "0", "1"):
            raise InputError(f"{DETERMINISTIC} is {switch!r}", hint="set it to 1 or 0")
        denied = (
            (kind, entry["engine"])
            for entry in (_read(path) if path else ())
            if any(f"{cudnn_version}.".startswith(f"{version}.") for version in entry["cudnn"])
            for kind in _KINDS
            if entry.get("graph", kind) == kind
        )
        return cls(frozenset(denied), switch == "1")


def _read(path: str) -> list[dict[str, Any]]:
    head = f"cannot use the cuDNN denylist {path}"
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise ValueError("it is larger than 1 MiB")
        document = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise DataError(f"{head}: {error.strerror}", f"correct or unset {DENYLIST}") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{head}: {error}", f"it is TOML in UTF-8, in which {_FORM}") from None
    entries = document.pop("deny", [])
    if document or not isinstance(entries, list):
        raise DataError(f"{head}: it holds something other than [[deny]] tables", _FORM)
    for number, entry in enumerate(entries, 1):
        if not _is_sound(entry):
            raise DataError(f"{head}: entry {number} is not understood", _FORM)
    return entries


def _is_sound(entry: Any) -> bool:
    return (
        isinstance(entry, dict)
        and entry.keys() - {"graph"} == {"engine", "cudnn"}
        and type(entry["engine"]) is int
        and entry.get("graph", _KINDS[0]) in _KINDS
        and isinstance(versions := entry["cudnn"], list)
        and all(isinstance(v, str) and re.fullmatch(r"\d+(\.\d+){0,2}", v) for v in versions)
    )
