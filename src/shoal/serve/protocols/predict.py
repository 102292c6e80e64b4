"""`predict`: a table in, and the table that a job would write out."""

import io
import json
import re
from collections.abc import Callable, Hashable
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
from starlette.datastructures import UploadFile

from shoal.base.notes import Omission
from shoal.base.options import NO_OPTIONS, Options
from shoal.batching.windows import Window
from shoal.errors import DataError, ShoalError
from shoal.serve.exchange import JSON, Emit, Invocation, Refused, Reply
from shoal.serve.models.lanes import SMALL_BYTES
from shoal.serve.models.records import REQUEST, Record
from shoal.serve.models.rows import RowScorer, Scored
from shoal.serve.models.served import Bound, ServedModel
from shoal.serve.protocols.arrow_body import FILE_MAGIC, STREAM_MAGIC, read_arrow
from shoal.serve.protocols.parsing import check_json, check_values, not_implemented, read_form
from shoal.serve.protocols.truncation import cut_header, reply_for
from shoal.tables.media import MEDIA
from shoal.tables.readers.arrow_source import TableSource
from shoal.tables.readers.csv.csv_source import CsvSource
from shoal.tables.readers.json.json_source import MAX_KEYS, VALUES, JsonSource
from shoal.tables.source import Source
from shoal.tables.storage.files import Content
from shoal.tables.writers.csv_file import CsvSink
from shoal.tables.writers.jsonl_file import json_lines
from shoal.tasks.text.options import TextOptions

ARROW, CSV = "application/vnd.apache.arrow.stream", "text/csv"

_ANSWER_FORMS = {JSON: JSON, CSV: CSV, "arrow": ARROW}
_ANSWER_FORM = re.compile("|".join(_ANSWER_FORMS))
# Proxies refuse a reply whose headers pass 4 KiB or so.
_MOST_WARNINGS_BYTES = 3000
_JSON_START = re.compile(rb"\s*[\[{]")
_WRAPPER = re.compile(rb'\s*\{\s*"rows"\s*:\s*(?=\[)')
# A number may be whole in one row, and missing in the next.
_KINDS = {float: "number", int: "number", type(None): "number", str: "text", bool: "truth"}
_NUMBER_TYPES = frozenset(kind for kind, name in _KINDS.items() if name == "number")

# For each sort of row, the names of its cells and their kinds. One kind may stand for all.
_NUMBERS = ("number",)
_Form = tuple[tuple[tuple[str, ...], tuple[Hashable, ...]], ...]


async def predict(model: ServedModel, call: Invocation, emit: Emit) -> Reply:
    if call.headers.get("content-type", "").startswith("multipart/"):
        call = await _uploaded(call)
    accepted = _ANSWER_FORM.search(call.headers.get("accept", ""))
    form = _ANSWER_FORMS[accepted[0]] if accepted else JSON
    render = _as_lines if form == JSON else _as_batch
    records = _few_records(model, call) if form == JSON else None
    if records == []:
        return reply_for(Scored(), {"rows": []})
    key = _form_of(records) if records else None
    if records and key and (bound := model.known(key)) and bound.has_only_codes(records):
        work = RowScorer(model, bound.binding, render, _as_objects, _cells_in(key))
        return _json_reply(bound.warnings, await work.score(records, len(call.body)))

    def run(is_wanted: Callable[[], bool]) -> Reply:
        source, size = _open(model, call), len(call.body)
        model.check_rows(source.count_rows())
        if len(source.names) > MAX_KEYS:
            raise Refused(413, f"the request has more than {MAX_KEYS:,} columns")
        if source.is_blank:
            raise Refused(400, "the request has no rows")
        bound = model.bound_to(source, size, _options_for(model, source))
        scored = RowScorer(model, bound.binding, render).alone(source, size, is_wanted)
        # A column with no value yet does not show how others of this form would be bound.
        is_full = not any(None in x.values() for x in records or ())
        if key and is_full and _takes_records(bound) and bound.has_only_codes(records or []):
            model.remember(key, bound)
        skipped = [str(note) for note in source.notes if isinstance(note, Omission)]
        warnings = [*skipped, *bound.warnings]
        if form == JSON:
            return _json_reply(warnings, scored)
        body = _written(form, bound.binding.on(source).schema, scored.rows)
        headers = cut_header(scored) | _warnings_header(warnings)
        return Reply(body, form, headers=headers, prompt_tokens=sum(scored.tokens))

    try:
        return await model.lanes.alone(run)
    except ShoalError as error:
        cells = records[0].values() if records and call.body.lstrip().startswith(b"{") else ()
        if not (cells and all(isinstance(cell, list) for cell in cells)):
            raise
        hint = "an object is one row, so send several as an array of objects"
        raise DataError(error.message, hint) from None


async def _uploaded(call: Invocation) -> Invocation:
    """The same request, with its form's one file for a body."""
    form = await read_form(call)
    if fields := [name for name, value in form.multi_items() if isinstance(value, str)]:
        raise not_implemented(fields[0])
    file = next(iter(form.values()), None)
    if not isinstance(file, UploadFile):
        raise Refused(400, "the form has no file")
    body, headers = await file.read(), call.headers | {"content-type": file.content_type or ""}
    await form.close()
    return msgspec.structs.replace(call, body=body, headers=headers)


def _open(model: ServedModel, call: Invocation) -> Source:
    """By its content where that is clear, since curl calls every body a form."""
    body, declared, options = call.body, call.headers.get("content-type", ""), model.table_options
    if body.startswith((FILE_MAGIC, STREAM_MAGIC)) or "arrow" in declared:
        return TableSource(read_arrow(body, model.limits.body), REQUEST)
    is_file = declared.startswith(("image/", "audio/", "video/"))
    if is_file or any(medium.surely_starts(body) for medium in MEDIA):
        table = pa.table({model.media_column: pa.array([body], pa.binary())})
        return TableSource(table, REQUEST)
    if "json" in declared or (_JSON_START.match(body) and "csv" not in declared):
        check_json(body)
        body = _unwrapped(body)
        is_array = body.lstrip().startswith(b"[")
        if not is_array and _is_one_value(body):  # It may be spread over lines.
            body, is_array = b"[" + body + b"]", True
        return JsonSource(Content(REQUEST, body), is_array, {}, options)
    if body.startswith((b"PAR1", b"PK\3\4", b"\x1f\x8b")):
        raise Refused(415, "the body is not JSON, CSV, Arrow, an image or a recording")
    check_values(sum(map(body.count, (b",", b";", b"\t", b"|", b"\n"))))
    source = CsvSource(Content(REQUEST, body), options=options)
    # It would pass for the header of an empty table. `curl -d @FILE` drops all line ends.
    if b"\n" not in body and not source.count_rows():
        message = 'the body is one line, and has no rows; send a text as ["TEXT"]'
        raise Refused(400, f"{message}, and a CSV file with `curl --data-binary`")
    return source


def _options_for(model: ServedModel, source: Source) -> Options:
    """A client cannot give --text, so a reranker's query is the column of that name."""
    others = [name for name in source.names if name != "query"]
    is_open = model.task == "rerank" and not model.options[TextOptions].text
    is_pair = is_open and (len(source.names), len(others)) == (2, 1)
    return Options.of(TextOptions(text=("query", *others))) if is_pair else NO_OPTIONS


def _unwrapped(body: bytes) -> bytes:
    """The array of {"rows": [...]}. Beside it, any other member would pass for a row's cell."""
    if body.startswith(b"[") or b'"rows"' not in body:
        return body
    try:
        members = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except (ValueError, msgspec.DecodeError):  # Such as JSON Lines, or an object with a NaN.
        start, rest = _WRAPPER.match(body), body.rstrip().removesuffix(b"}").rstrip()
        return rest[start.end() :] if start and rest.endswith(b"]") else body
    if not (rows := bytes(members.pop("rows", b""))).startswith(b"["):
        return body
    if members:
        raise not_implemented(next(iter(members)))
    return rows


def _is_one_value(body: bytes) -> bool:
    return not re.search(rb"\}[ \t\r]*\n\s*+\{", body)


def _few_records(model: ServedModel, call: Invocation) -> list[Record] | None:
    """None for anything but a little plain JSON, which is then for the readers of tables."""
    body = call.body
    if len(body) > SMALL_BYTES or not model.can_gather or model.table_options.decimal:
        return None
    try:
        given = msgspec.json.decode(_unwrapped(body))
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    if not isinstance(given, list):
        return [given] if isinstance(given, dict) else None
    if (kinds := set(map(type, given))) == {dict}:
        return given
    return None if dict in kinds else [{VALUES: each} for each in given]


def _form_of(records: list[Record]) -> _Form | None:
    """All that their binding depends on. None if their cells are nested too far to say."""
    forms = []
    for record in records:
        cells = record.values()
        are_numbers = _NUMBER_TYPES.issuperset(map(type, cells))
        kinds = _NUMBERS if are_numbers else tuple(map(_kind_of, cells))
        if None in kinds:
            return None
        forms.append((tuple(record), kinds))
    return tuple(dict.fromkeys(forms) if forms[1:] else forms)


def _kind_of(cell: object) -> Hashable:
    if not isinstance(cell, list):
        return _KINDS.get(type(cell))
    inner = frozenset(map(type, cell))
    return inner if inner <= _KINDS.keys() else None


def _cells_in(form: _Form) -> Literal["texts", "numbers"] | None:
    if len(form) == 1 and form[0][1] is _NUMBERS:
        return "numbers"
    kinds = {kind for _, own in form for kind in own}
    inner = {_KINDS[each] for kind in kinds if isinstance(kind, frozenset) for each in kind}
    if inner | {kind for kind in kinds if isinstance(kind, str)} == {"number"}:
        return "numbers"
    return "texts" if kinds == {"text"} else None


def _takes_records(bound: Bound) -> bool:
    """Whether its columns have types that suit all rows of that form, and each gives one row."""
    setup = bound.binding.setup
    has_types = not any(pa.types.is_null(field.type) for field in setup.feeder.reads)
    is_plain = not (setup.kept or setup.layout.combines or setup.task.rows_at_once)
    return has_types and is_plain and not bound.cells_chose


def _as_lines(batch: pa.RecordBatch, window: Window) -> list[msgspec.Raw]:
    return list(map(msgspec.Raw, json_lines(batch)))


def _as_objects(values: dict[str, Any]) -> list[dict[str, Any]]:
    def spelled(cells: Any) -> Any:
        array = np.asarray(cells)
        # As a job has them, with no more digits than a float32 needs.
        return (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()

    rows = zip(*map(spelled, values.values()), strict=True)
    return [dict(zip(values, row, strict=True)) for row in rows]


def _as_batch(batch: pa.RecordBatch, window: Window) -> list[pa.RecordBatch]:
    return [batch]


def _json_reply(warnings: list[str], scored: Scored) -> Reply:
    return reply_for(scored, {"rows": scored.rows} | ({"warnings": warnings} if warnings else {}))


def _warnings_header(warnings: list[str]) -> dict[str, str]:
    """As JSON in ASCII, so that a column's name stays text there."""
    most = _MOST_WARNINGS_BYTES
    while len(text := json.dumps(warnings)) > _MOST_WARNINGS_BYTES:
        most //= 2
        warnings = [x if len(x) <= most else f"{x[:most]}..." for x in warnings[:most]]
    return {"shoal-warnings": text} if warnings else {}


def _written(form: str, schema: pa.Schema, batches: list[pa.RecordBatch]) -> bytes:
    file = io.BytesIO()
    sink = pa.ipc.new_stream(file, schema) if form == ARROW else CsvSink(file, schema)
    for batch in batches:
        sink.write(batch)
    sink.close()
    return file.getvalue()
