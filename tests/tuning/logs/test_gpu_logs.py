"""A GPU's records in the fields that TensorFlow and XLA have for them, and two logs compared."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from shoal.cli import app
from shoal.tuning.logs.formats import decode_file
from shoal.tuning.logs.reader import read_log
from shoal.tuning.logs.records import Record, Result
from shoal.tuning.logs.summary import summarise
from shoal.tuning.logs.writer import write_log


def engine(number, seconds, *rest):
    return Result("cudnn", {"graph": "conv", "engine": number, "knobs": {"2": 5}}, seconds, *rest)


RESULTS = (
    engine(41, 2e-5, 4096),
    Result("shoal-cuda", {}, 9e-5),
    engine(7, None, 0, "disqualified", "banned"),
    engine(8, None, 0, "wrong_result", "relative error 1.0e-02"),
)
OLD = Record("conv", {"n": 1}, "H200", "NVRTC 13.0", 3, RESULTS, 0, "9.19.1", "9.0", "0000:01:00.0")


@pytest.mark.parametrize("name", ["log.pb", "log.textproto"])
def test_a_gpus_record_is_read_back_whole(tmp_path, name):
    write_log(tmp_path / name, [OLD, OLD])
    assert read_log(tmp_path / name).records == (summarise(OLD),) * 2
    log = decode_file(tmp_path / name).message.logs[0]
    version, capability, first = log.cudnn_version, log.compute_capability, log.results[0]
    assert (version.major, version.minor, version.patch, capability.major) == (9, 19, 1, 9)
    assert version.minor_version == (19 if name == "log.pb" else 0)
    assert log.device_pci_bus_id == "0000:01:00.0"
    assert (first.algorithm.algo_id, dict(first.algorithm.tuning_knobs)) == (41, {2: 5})
    assert (first.scratch_bytes, first.run_time.nanos) == (4096, 20_000)
    assert [result.failure.kind for result in log.results[2:]] == [3, 2]


def test_two_logs_show_what_an_upgrade_changed(tmp_path):
    same, gone = replace(OLD, name="same"), replace(OLD, problem={"n": 2})
    results = (engine(41, None, 0, "redzone_modified", "overran"), engine(7, 3e-5, 4096))
    new = [replace(OLD, results=results, winner=1), same, replace(OLD, name="fresh")]
    write_log(tmp_path / "old", [same, OLD, gone])
    write_log(tmp_path / "new", [replace(each, cudnn_version="9.20.0") for each in new])
    command = ["log", str(tmp_path / "old"), str(tmp_path / "new")]
    text = CliRunner().invoke(app, command).stdout
    for part in ("cuDNN: 9.19.1", "cuDNN: 9.20.0", "1.50×", "REDZONE_MODIFIED", "3 changed, 1 un"):
        assert part in text
    changes = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["changes"]
    assert [change["kinds"] for change in changes] == [
        ["another winner", "slower", "new failures", "failures gone"],
        [],
        ["added"],
        ["removed"],
    ]
