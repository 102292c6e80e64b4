"""shoal's logs as seen by a reader that has only the oldest schema, declared here afresh."""

import dataclasses
import io
import json
import os
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, proto, text_format
from tuning.logs.examples import RECORDS

from shoal.errors import DataError
from shoal.tuning.logs.reader import read_log
from shoal.tuning.logs.summary import summarise
from shoal.tuning.logs.writer import TEXT_SUFFIXES, check_log_path, write_log

FIXTURES = Path(__file__).parent / "fixtures"

OLDEST = """
name: "oldest.proto" package: "oldest" syntax: "proto3"
enum_type { name: "FailureKind"
  value { name: "UNKNOWN" number: 0 }
  value { name: "REDZONE_MODIFIED" number: 1 }
  value { name: "WRONG_RESULT" number: 2 } }
message_type { name: "Any"
  field { name: "type_url" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type: TYPE_BYTES } }
message_type { name: "Duration"
  field { name: "seconds" number: 1 type: TYPE_INT64 }
  field { name: "nanos" number: 2 type: TYPE_INT32 } }
message_type { name: "GemmKey" field { name: "algorithm" number: 1 type: TYPE_INT64 } }
message_type { name: "FailureResult"
  field { name: "kind" number: 1 type: TYPE_ENUM type_name: ".oldest.FailureKind" }
  field { name: "msg" number: 2 type: TYPE_STRING } }
message_type { name: "AutotuneResult"
  field { name: "gemm" number: 6 type: TYPE_MESSAGE type_name: ".oldest.GemmKey" }
  field { name: "failure" number: 7 type: TYPE_MESSAGE type_name: ".oldest.FailureResult" }
  field { name: "scratch_bytes" number: 8 type: TYPE_INT64 }
  field { name: "run_time" number: 9 type: TYPE_MESSAGE type_name: ".oldest.Duration" } }
message_type { name: "AutotuningLog"
  field { name: "instr" number: 1 type: TYPE_MESSAGE type_name: ".oldest.Any" }
  field { name: "results" number: 2 label: LABEL_REPEATED
          type: TYPE_MESSAGE type_name: ".oldest.AutotuneResult" } }
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(OLDEST, descriptor_pb2.FileDescriptorProto()))
OldLog = message_factory.GetMessageClass(_pool.FindMessageTypeByName("oldest.AutotuningLog"))


def read_as_oldest(path):
    if path.suffix in TEXT_SUFFIXES:
        blocks = path.read_text("ascii").split("logs {\n")[1:]
        return [text_format.Parse(block.removesuffix("}\n"), OldLog()) for block in blocks]
    stream = io.BytesIO(path.read_bytes())
    logs = list(iter(lambda: proto.parse_length_prefixed(OldLog, stream), None))
    sizes = [log.ByteSize() for log in logs]
    for log in logs:
        log.DiscardUnknownFields()
    assert [log.ByteSize() for log in logs] == sizes, "a field that the oldest schema lacks"
    return logs


@pytest.mark.parametrize("suffix", [".pb", "", *TEXT_SUFFIXES])
def test_the_oldest_schema_sees_every_candidate(tmp_path, suffix):
    path = tmp_path / f"log{suffix}"
    write_log(path, RECORDS)
    matmul, softmax = read_as_oldest(path)
    assert [r.gemm.algorithm for r in matmul.results if r.HasField("gemm")] == list(range(6))
    assert [r.run_time.nanos for r in matmul.results] == [1_020_000, 1_000_000, 500_000, 0, 0, 0]
    assert matmul.results[1].scratch_bytes == 4096
    assert [(r.failure.kind, r.failure.msg) for r in matmul.results if r.HasField("failure")] == [
        (2, "off by 3×"),
        (1, "past y"),
        (0, "DISQUALIFIED: spills"),
        (0, "NOT TIMED"),
    ]
    time = softmax.results[0].run_time
    assert (time.seconds, time.nanos) == (2, 500_000_000)
    assert read_log(path).records == tuple(map(summarise, RECORDS))
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("name", ["version_1.pb", "version_1.textproto"])
def test_stored_logs_still_open(name):
    """Users keep such files, so these are never regenerated."""
    assert read_log(FIXTURES / name).records == tuple(map(summarise, RECORDS))


def test_values_that_json_or_utf8_cannot_hold(tmp_path):
    result = dataclasses.replace(RECORDS[0].results[2], seconds=float("inf"), message="a\udcffb")
    record = dataclasses.replace(RECORDS[1], problem={"mask": float("-inf")}, results=(result,))
    write_log(tmp_path / "log", [record])
    (summary,) = read_log(tmp_path / "log").records
    assert json.dumps(summary.problem) == '{"mask": "-Infinity"}'
    assert (summary.results[0].seconds, summary.results[0].message) == (None, "a\udcffb")


@pytest.mark.parametrize("name", ["missing/log.pb", "folder", "pipe"])
def test_unwritable_paths(tmp_path, name):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DataError, match="cannot write the log"):
        check_log_path(tmp_path / name)
    with pytest.raises(DataError, match="cannot write the log"):
        write_log(tmp_path / name, RECORDS)
    assert sorted(os.listdir(tmp_path)) == ["folder", "pipe"]


def test_a_failed_write_leaves_the_old_log(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "log.pb"
    path.write_bytes(b"old")
    check_log_path(path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(DataError, match="No space"):
        write_log(path, RECORDS)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["log.pb"], b"old")
