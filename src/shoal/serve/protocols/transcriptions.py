"""OpenAI's transcriptions."""

from collections.abc import Callable
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
from starlette.datastructures import UploadFile

from shoal.base.options import Options
from shoal.batching.windows import Window
from shoal.serve.exchange import Emit, Invocation, Refused, Reply
from shoal.serve.models.records import REQUEST
from shoal.serve.models.rows import RowScorer, Scored
from shoal.serve.models.served import ServedModel
from shoal.serve.protocols.parsing import not_implemented, parameters, read_form
from shoal.serve.protocols.truncation import cut_header, reply_for
from shoal.tables.readers.arrow_source import TableSource
from shoal.tasks.transcribe.feeder import RECORDING
from shoal.tasks.transcribe.options import AudioOptions

_TEXT = "text/plain; charset=utf-8"
_GRANULARITIES = "timestamp_granularities[]"
_INERT = {_GRANULARITIES: "segment", "prompt": "", "chunking_strategy": "auto"}


class TranscriptionRequest(msgspec.Struct):
    file: bytes
    model: str = ""
    language: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float = 0
    stream: bool = False


async def transcribe(model: ServedModel, call: Invocation, emit: Emit) -> Reply:
    model.require("transcribe")
    asked = await _request(call)
    column = model.media_column
    source = TableSource(pa.table({column: pa.array([asked.file], pa.binary())}), REQUEST)
    options = Options.of(AudioOptions(language=asked.language or None))

    def run(is_wanted: Callable[[], bool]) -> Scored:
        # Bound to an empty file, so that the binding holds on to no recording.
        empty = TableSource(pa.table({column: pa.array([b""])}), REQUEST)
        binding = model.bound_to(empty, 0, options).binding
        return RowScorer(model, binding, _transcripts).alone(source, 0, is_wanted)

    scored = await model.lanes.alone(run)
    [row], form = scored.rows, asked.response_format
    if form not in ("json", "verbose_json"):
        return Reply(_as_text(row, form).encode(), _TEXT, headers=cut_header(scored))
    content = {"text": row["text"], "usage": {"type": "duration", "seconds": row["duration"]}}
    if form == "verbose_json":
        segments = [{"id": at, **each} for at, each in enumerate(row["segments"])]
        content |= {"task": "transcribe", **row, "segments": segments}
    return reply_for(scored, content)


def _as_text(row: dict[str, Any], form: str) -> str:
    if form == "srt":
        return "".join(f"{at}\n{_cue(each, ',')}" for at, each in enumerate(row["segments"], 1))
    if form == "vtt":
        return "WEBVTT\n\n" + "".join(_cue(each, ".") for each in row["segments"])
    return f"{row['text']}\n"


async def _request(call: Invocation) -> TranscriptionRequest:
    form = await read_form(call)
    file = form.get("file")
    if not isinstance(file, UploadFile):
        raise Refused(400, "file must be an uploaded recording", "file")
    if set(form.getlist(_GRANULARITIES)) - {"segment"}:
        raise not_implemented("timestamp_granularities", "timing each word")
    given = {**form, "file": await file.read()}
    await form.close()
    asked = parameters(given, TranscriptionRequest, _INERT, strict=False)
    if asked.temperature or asked.stream:
        raise not_implemented("stream" if asked.stream else "temperature")
    return asked


def _transcripts(batch: pa.RecordBatch, window: Window) -> list[dict[str, Any]]:
    [recording] = window.prepared.feed(np.zeros(1, np.intp))[RECORDING]
    return [row | {"duration": recording.seconds} for row in batch.to_pylist()]


def _cue(segment: dict[str, Any], mark: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"

    return f"{clock(segment['start'])} --> {clock(segment['end'])}\n{segment['text']}\n\n"
