import dataclasses
import json
import random
from pathlib import Path

import pytest
from google.protobuf import text_format
from onnx import helper
from tuning.logs.examples import DEVICE, XLA_TEXT, tensorflow_log

from shoal.cli.commands.log import log as show_log
from shoal.errors import DataError
from shoal.tuning.logs import formats
from shoal.tuning.logs.reader import read_log
from shoal.wire import text
from shoal.wire.autotuning import (
    AutotuneResult,
    AutotuneResults,
    AutotuningLog,
    AutotuningLogs,
    MatmulProto,
    TuningRecord,
)
from shoal.wire.binary import join_delimited, split_delimited

FIXTURES = Path(__file__).parent / "fixtures"
OURS = (FIXTURES / "version_1.pb").read_bytes()
OURS_TEXT = (FIXTURES / "version_1.textproto").read_bytes()
CHOICE = AutotuneResult(gemm={"algorithm": 4}, run_time={"nanos": 1500})
ENTRY = {"device": DEVICE, "hlo": "{\n p = f32[2] parameter(0)\n ROOT n = negate(p)\n}"}


def as_binary(message):
    return message.SerializeToString()


def as_text(message):
    return text_format.MessageToString(message).encode()


def as_expanded_text(message):
    pool = message.DESCRIPTOR.file.pool
    return text_format.MessageToString(message, descriptor_pool=pool).encode()


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "file").write_bytes(data)
        return read_log(tmp_path / "file")

    return read


@pytest.mark.parametrize(
    ("data", "name", "count"),
    [
        (as_binary(tensorflow_log()), "AutotuningLog, binary", 1),
        (as_text(tensorflow_log()), "AutotuningLog, text", 1),
        (as_expanded_text(tensorflow_log()), "AutotuningLog, text", 1),
        (join_delimited([tensorflow_log()] * 3), "AutotuningLog stream, binary", 3),
        (as_binary(AutotuningLogs(logs=[tensorflow_log()])), "AutotuningLogs, binary", 1),
        (as_binary(AutotuningLogs(logs=[tensorflow_log()] * 2)), "AutotuningLogs, binary", 2),
        (as_text(AutotuningLogs(logs=[tensorflow_log()])) * 2, "AutotuningLogs, text", 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensorflow_logs(read, data, name, count):
    log = read(data)
    assert (log.format, len(log.records), log.notes) == (name, count, ())
    record = log.records[-1]
    assert record.name.startswith("convolution forward kFloat: input 1×3×8×8")
    assert (record.cudnn_version, record.compute_capability) == ("7.6.5", "7.0")
    assert record.device == "0000:01:00.0"
    # The fastest has a failure of kind 0.
    assert [result.failure for result in record.results] == [None, "unknown", None]
    assert record.winner == 2
    assert record.results[0].config == {"algorithm": 0}
    assert record.results[2].config == {"algo_id": 3, "tuning_knobs": {"2": 1}}


def test_streams_of_any_first_length_are_told_from_single_messages(read):
    for size in range(300):
        log = AutotuningLog(results=[{"run_time": {"nanos": 1}}], blas_version="v" * size)
        assert read(join_delimited([log])).format == "AutotuningLog stream, binary"
        assert read(as_binary(log)).format == "AutotuningLog, binary"
        assert read(as_binary(AutotuningLogs(logs=[log]))).format == "AutotuningLogs, binary"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_xla_text_with_payloads_of_unknown_types(read, encoding, newline):
    log = read(f"# dumped\n{XLA_TEXT}".replace("\n", newline).encode(encoding))
    (record,) = log.records
    assert (record.name, record.winner, log.notes) == ("dot.7 fusion bf16[5×9]", 1, ())
    assert (record.cudnn_version, record.compute_capability) == ("9.10.1", "9.0")
    _, emitter, failed = record.results
    assert (emitter.backend, emitter.seconds) == ("EMITTER", 700e-9)
    assert emitter.config == {"config": {"type": "some.Config", "text": "tile { size: 8 }"}}
    assert (failed.failure, failed.message, failed.seconds) == ("disqualified", "too big", None)


def test_binary_payloads(read):
    log = tensorflow_log()
    log.instr.Pack(MatmulProto(ab_dtype="kHalf", m=2, n=3, k=4))
    assert read(as_binary(log)).records[0].name == "matmul kHalf: m=2 n=3 k=4"
    log.instr.type_url = "example.org/some.Operation"
    assert read(as_binary(log)).records[0].name == "some.Operation"


@pytest.mark.parametrize("encode", [as_binary, as_text])
@pytest.mark.parametrize(
    ("version", "field"), [(1, "dots"), (1, "convs"), (3, "results"), (0, "results")]
)
def test_results_files(read, encode, version, field):
    log = read(encode(AutotuneResults(version=version, **{field: [ENTRY | {"result": CHOICE}]})))
    (record,) = log.records
    assert log.format.startswith("AutotuneResults,")
    assert (record.name, record.device) == ("n = negate(p)", DEVICE)
    assert (record.cudnn_version, record.compute_capability) == ("9.3.0", "8.6")
    assert record.results[record.winner].seconds == 1.5e-6


@pytest.mark.parametrize("encode", [as_binary, as_text])
def test_a_lone_result(read, encode):
    (record,) = read(encode(CHOICE)).records
    assert record.results[record.winner].config == {"algorithm": 4}
    (record,) = read(encode(AutotuneResult(gemm={}, failure={}))).records
    assert record.winner is None


def test_fields_from_a_later_schema_are_noted(read):
    for data in (as_binary(tensorflow_log()) + b"\x78\x01", b"logs { results { gemm {} } x: 1 }"):
        assert "does not know" in read(data).notes[0]


def with_payload(version=1, **changes):
    log = AutotuningLog.FromString(list(split_delimited(OURS))[-1])
    payload = json.loads(TuningRecord.FromString(log.instr.value).json) | changes
    log.instr.Pack(TuningRecord(version=version, json=json.dumps(payload)))
    return join_delimited([log])


def test_a_later_release_may_add_keys(read):
    assert read(with_payload(novel=[1])).records[0].name == "softmax"


MODEL = helper.make_model(helper.make_graph([], "g", [], []), producer_name="test")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"\n# nothing\n", "is empty"),
        (b"version: 3\n", "no entries"),
        (b'device: "a1"\ncodegen_version: "b2"\ninstruction_profiles {}', "XLA's new"),
        (as_binary(MODEL), "an ONNX model"),
        (as_text(MODEL), "does not know"),
        (b"<!DOCTYPE html><html></html>", "an HTML page"),
        (b"id,text\n1,hello\n", "does not know"),
        (b'{"logs": []}', "does not know"),
        (b"logs { level: 3 }", "does not know"),
        (b"results { score: 3 }", "does not know"),
        (b'version: 3 services { name: "web" }', "does not know"),
        (bytes(1_000_000), "does not know"),
        (as_binary(tensorflow_log()) * 2, "damaged"),
        (as_text(tensorflow_log()) * 2, "given twice"),
        (OURS[:-9], "truncated"),
        (OURS_TEXT[:-9], r"line \d+: it is truncated"),
        (OURS_TEXT[: OURS_TEXT.rindex(b"logs {")], "1 of 2 records"),
        (with_payload(version=3), "newer shoal"),
        (with_payload(winner=5), "winner"),
        (with_payload(candidates=[]), "do not match"),
        (with_payload(problem={"a": json.loads("[" * 99 + "]" * 99)}), "limit of 64"),
        (b"logs {" * 1_000_000, "limit of 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(read, data, words):
    with pytest.raises(DataError) as error:
        read(data)
    assert error.value.hint
    error.match(words)


def test_missing_files_and_folders(tmp_path):
    for path in (tmp_path / "missing", tmp_path):
        with pytest.raises(DataError, match="cannot read"):
            read_log(path)


def test_size_limits(read, monkeypatch):
    with pytest.raises(DataError, match="32 MiB"):
        read(bytes(formats.MAX_BYTES + 1))
    monkeypatch.setattr(formats, "MAX_ITEMS", 100)
    with pytest.raises(DataError, match="limit of 100"):
        read(b"\x12\x00" * 101)
    monkeypatch.setattr(text, "MAX_FIELDS", 100)
    with pytest.raises(DataError, match="limit of 100"):
        read(b"results {}" * 101)


def test_no_prefix_of_our_log_passes_for_a_whole_one(read):
    for size in range(len(OURS)):
        with pytest.raises(DataError):
            read(OURS[:size])


def test_random_bytes_are_never_a_log(read):
    rng = random.Random(0)
    for _ in range(500):
        with pytest.raises(DataError):
            read(rng.randbytes(rng.choice([4, 16, 200])))


def test_mutations_give_a_result_or_an_error(read, tmp_path):
    results = AutotuneResults(version=3, results=[ENTRY | {"result": CHOICE}])
    seeds = [OURS, OURS_TEXT, XLA_TEXT.encode(), XLA_TEXT.encode("utf-16")]
    seeds.append(join_delimited([tensorflow_log()] * 2))
    for message in (tensorflow_log(), AutotuningLogs(logs=[tensorflow_log()]), results, CHOICE):
        seeds += [as_binary(message), as_expanded_text(message)]
    rng = random.Random(0)
    opened = 0
    for _ in range(2000):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at, source, size = rng.randrange(len(data)), rng.choice(seeds), rng.randint(1, 12)
            start = rng.randrange(len(source))
            if rng.random() < 0.5:
                data[at] = rng.choice([rng.randrange(256), *b'{}[]"\\-9'])
            else:
                data[at : at + rng.choice([0, size])] = source[start : start + size]
        try:
            log = read(bytes(data))
        except DataError:
            continue
        assert log.records
        json.dumps(dataclasses.asdict(log), allow_nan=False)
        if opened % 10 == 0:  # What was read must also be printable.
            show_log(tmp_path / "file")
        opened += 1
    assert 100 < opened < 1900
