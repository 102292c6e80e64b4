"""Write the tuner's records as `AutotuningLog` messages that the oldest schema can read.

That schema has no place for a CPU, a configuration or a winner, so those travel in the `instr`
payload, and each result's key is its index there. A GPU's records use what later schemas
have for cuDNN. `docs/reference/logs.md` gives the format.
"""

import json
import math
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.base.files import Replacement
from shoal.errors import DataError
from shoal.tuning.logs.records import CPU_FORMAT_VERSION, CUDNN, FORMAT_VERSION, Record, Result
from shoal.wire import to_delimited, to_text
from shoal.wire.autotuning import AutotuneResult, AutotuningLog, AutotuningLogs, TuningRecord

TEXT_SUFFIXES = (".textproto", ".txtpb", ".pbtxt", ".prototxt", ".txt")

_HINT = "name a file in a folder that exists, that you may write to and that has room"


def write_log(path: Path, records: Sequence[Record]) -> None:
    """Replace `path` whole or not at all: with text for `TEXT_SUFFIXES`, else with a stream."""
    as_text = path.suffix.lower() in TEXT_SUFFIXES
    logs = [_log(record, len(records) - 1 - i, as_text) for i, record in enumerate(records)]
    data = to_text(AutotuningLogs(logs=logs)).encode() if as_text else to_delimited(logs)
    _write_aside(path, data, rename=True)


def check_log_path(path: Path) -> None:
    """Raise before the tuning if `path` cannot be written."""
    _write_aside(path, b"", rename=False)


def _write_aside(path: Path, data: bytes, *, rename: bool) -> None:
    target = Path(os.path.realpath(path))
    aside = target.parent / f".shoal-log-{secrets.token_hex(8)}.tmp"
    try:
        # A rename would replace a device or a pipe instead of writing to it.
        if path.exists() and not path.is_file():
            raise DataError(f"cannot write the log {path}: it is not a regular file", _HINT)
        with Replacement(target, aside) as new:
            new.file.write(data)
            if rename:
                new.commit()
    except OSError as error:
        raise DataError(f"cannot write the log {path}: {error.strerror}", _HINT) from error


def _log(record: Record, following: int, as_text: bool) -> Any:
    assert record.winner is None or 0 <= record.winner < len(record.results)
    payload = {
        "name": record.name,
        "problem": record.problem,
        "device": record.device,
        "compiler": record.compiler,
        "count": record.count,
        "winner": record.winner,
        "candidates": [
            {"backend": r.backend, "config": r.config, "failure": r.failure, "message": r.message}
            for r in record.results
        ],
        # A stream cut between two messages is otherwise a valid, shorter stream.
        "following": following,
    }
    if record.cudnn_version:
        # An engine is no index, so the payload alone must say which time is whose.
        payload["timings"] = [[r.seconds, r.scratch_bytes] for r in record.results]
    # JSON has no infinity or NaN, so they become strings.
    strict = json.dumps(json.loads(json.dumps(payload), parse_constant=str))
    log = AutotuningLog(results=[_result(i, result) for i, result in enumerate(record.results)])
    if record.cudnn_version:
        _describe_gpu(log, record, as_text)
    version = FORMAT_VERSION if record.cudnn_version else CPU_FORMAT_VERSION
    log.instr.Pack(TuningRecord(version=version, json=strict))
    return log


def _describe_gpu(log: Any, record: Record, as_text: bool) -> None:
    log.device_pci_bus_id = record.pci_bus_id or ""
    for message, version in (
        (log.cudnn_version, record.cudnn_version),
        (log.compute_capability, record.compute_capability),
    ):
        numbers = version.split(".") if version else []
        for part, number in zip(("major", "minor", "patch"), numbers, strict=False):
            # XLA has renamed the fields, and TensorFlow refuses text with the new names.
            for name in (part,) if as_text else (part, f"{part}_version"):
                setattr(message, name, int(number))
    for message, result in zip(log.results, record.results, strict=True):
        if result.failure == "disqualified":
            message.failure.kind = AutotuneResult.FailureKind.Value("DISQUALIFIED")
        if result.backend == CUDNN and "engine" in result.config:
            key = message.algorithm
            key.algo_id, key.is_cudnn_frontend = result.config["engine"], True
            key.tuning_knobs.update({int(k): v for k, v in result.config["knobs"].items()})
            key.workspace_size.value = result.scratch_bytes


def _result(index: int, result: Result) -> Any:
    message = AutotuneResult(gemm={"algorithm": index}, scratch_bytes=result.scratch_bytes)
    if result.seconds is not None and math.isfinite(result.seconds):
        message.run_time.FromNanoseconds(round(result.seconds * 1e9))
    text = result.message.encode(errors="backslashreplace").decode()
    if result.failure in ("wrong_result", "redzone_modified"):
        message.failure.kind = AutotuneResult.FailureKind.Value(result.failure.upper())
        message.failure.msg = text
    elif result.failure or not message.HasField("run_time"):
        # The oldest schema lacks DISQUALIFIED, so the kind stays UNKNOWN. An untimed candidate
        # is marked too, or other readers would take its zero for the best time.
        reason = "DISQUALIFIED" if result.failure else "NOT TIMED"
        message.failure.msg = f"{reason}: {text}" if text else reason
    return message
