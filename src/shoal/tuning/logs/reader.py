"""Read any autotuning file, shoal's or not, into summaries."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from google.protobuf.message import DecodeError

from shoal.errors import DataError
from shoal.tuning.logs.foreign import seconds_of, summarise_choice, summarise_log, version_of
from shoal.tuning.logs.formats import DAMAGED_HINT, decode_file
from shoal.tuning.logs.records import FORMAT_VERSION, Failure, Record, Result
from shoal.tuning.logs.summary import ProblemSummary, summarise
from shoal.wire.autotuning import AutotuneResult, AutotuneResults, AutotuningLog, TuningRecord
from shoal.wire.text import MAX_DEPTH

_NEWEST_RESULTS_VERSION = 3

# Seconds, and bytes of scratch.
_Timing = tuple[float | None, int]


@dataclass(frozen=True)
class Log:
    """A file's contents. `notes` warn of whatever may be missing from `records`."""

    format: str
    records: tuple[ProblemSummary, ...]
    notes: tuple[str, ...]


def read_log(path: Path) -> Log:
    """Raises DataError for a file that is unreadable, damaged, empty or of an unknown format."""
    decoded = decode_file(path)
    message, notes = decoded.message, []
    if decoded.skipped_fields:
        notes.append("the file has fields that this shoal does not know, which are not shown")
    try:
        if isinstance(message, AutotuneResult):
            records = [summarise_choice(message)]
        elif isinstance(message, AutotuneResults):
            entries = [*message.dots, *message.convs, *message.results]
            records = [summarise_choice(e.result, e.device, e.hlo) for e in entries]
            if message.version > _NEWEST_RESULTS_VERSION:
                notes.append(f"results version {message.version} is newer than this shoal knows")
        elif isinstance(message, AutotuningLog):
            # Someone may have picked this one out of a longer file.
            records = [_summarise(path, message)[0]]
        else:
            summaries = [_summarise(path, log) for log in message.logs]
            records = [summary for summary, _ in summaries]
            if missing := summaries[-1][1]:
                raise DataError(
                    f"{path} is truncated: it holds {len(records)} of"
                    f" {len(records) + missing} records",
                    DAMAGED_HINT,
                )
    except DecodeError as error:
        raise DataError(f"{path} is damaged: a payload cannot be decoded", DAMAGED_HINT) from error
    if not records:
        raise DataError(
            f"{path} is an AutotuneResults file with no entries",
            "nothing was tuned, or the writer was interrupted",
        )
    return Log(decoded.format, tuple(records), tuple(notes))


def _summarise(path: Path, log: Any) -> tuple[ProblemSummary, int]:
    """A log's summary, and how many more logs its writer said would follow."""
    if not log.instr.Is(TuningRecord.DESCRIPTOR):
        return summarise_log(log), 0
    envelope = TuningRecord.FromString(log.instr.value)
    if envelope.version > FORMAT_VERSION:
        raise DataError(
            f"{path} is from a newer shoal: its log format is version {envelope.version},"
            f" and this one reads up to version {FORMAT_VERSION}",
            "upgrade shoal",
        )
    try:
        if envelope.version < 1:
            raise ValueError("it has no version")
        payload = json.loads(envelope.json, parse_constant=str)
        _check_json(payload, depth=0)
        timings = _by_key(log.results) if envelope.version == 1 else _in_payload(payload)
        return summarise(_record(payload, log, timings)), _get(payload, "following", int)
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{path} has a truncated or damaged record: {error}", DAMAGED_HINT
        ) from error


def _by_key(messages: Any) -> dict[int, _Timing]:
    """Not by position, since another program may have sorted them."""
    keyed = (m for m in messages if m.HasField("gemm"))
    return {m.gemm.algorithm: (seconds_of(m), m.scratch_bytes) for m in keyed}


def _in_payload(payload: Any) -> dict[int, _Timing]:
    timings = {}
    for i, timing in enumerate(_get(payload, "timings", list)):
        match timing:
            case [float() | None as seconds, int(scratch)]:
                timings[i] = seconds, scratch
    return timings


def _record(payload: Any, log: Any, by_index: dict[int, _Timing]) -> Record:
    candidates, messages = _get(payload, "candidates", list), log.results
    if len(messages) != len(candidates) or by_index.keys() != set(range(len(candidates))):
        raise ValueError(f"its {len(messages)} results do not match {len(candidates)} candidates")
    winner = _get(payload, "winner", int, type(None))
    if winner is not None and winner not in by_index:
        raise ValueError("its winner is not among its candidates")
    return Record(
        name=_get(payload, "name", str),
        problem=_get(payload, "problem", dict),
        device=_get(payload, "device", str),
        compiler=_get(payload, "compiler", str),
        count=_get(payload, "count", int),
        results=tuple(_result(entry, *by_index[i]) for i, entry in enumerate(candidates)),
        winner=winner,
        cudnn_version=version_of(log.cudnn_version, "major", "minor", "patch"),
        compute_capability=version_of(log.compute_capability, "major", "minor"),
        pci_bus_id=log.device_pci_bus_id or None,
    )


def _result(candidate: Any, seconds: float | None, scratch_bytes: int) -> Result:
    failure = _get(candidate, "failure", str, type(None))
    if failure is not None and failure not in get_args(Failure):
        raise ValueError("a failure is of no known kind")
    return Result(
        backend=_get(candidate, "backend", str),
        config=_get(candidate, "config", dict),
        seconds=seconds,
        scratch_bytes=scratch_bytes,
        failure=failure,
        message=_get(candidate, "message", str),
    )


def _get(data: Any, key: str, *types: type) -> Any:
    if not isinstance(data, dict) or key not in data or type(data[key]) not in types:
        raise ValueError(f"`{key}` is missing or of the wrong type")
    return data[key]


def _check_json(data: Any, depth: int) -> None:
    """Refuse what could be parsed but not printed again."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH}")
    if isinstance(data, float) and not math.isfinite(data):
        raise ValueError("a number is out of range")
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            _check_json(item, depth + 1)
