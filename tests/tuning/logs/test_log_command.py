import json
import subprocess
import sys
from pathlib import Path

from tuning.logs.examples import RECORDS, XLA_TEXT

from shoal.cli.commands.log import log, show_records
from shoal.wire.autotuning import AutotuningLog

OURS = Path(__file__).parent / "fixtures" / "version_1.pb"

REPORT = """\
device: Example CPU; compiler: LLVM 20

matmul 384×1536 + gelu  (used 6 times)
  winner       1.02 ms         cpu rows=6 vectors=4
  runner-up    1.00 ms  0.98×  cpu rows=8 vectors=3  scratch 4,096 B
             noisy
  runner-up  not timed         ort
  failed     500.00 µs         cpu rows=4
             WRONG_RESULT: off by 3×
  failed     not timed         cpu rows=2
             REDZONE_MODIFIED: past y
  failed     not timed         cpu rows=14
             DISQUALIFIED: spills

softmax
  no winner
  runner-up     2.50 s         ort
"""


def test_records_print_the_same_from_memory_and_from_a_file(capsys):
    show_records(RECORDS)
    assert capsys.readouterr().out == REPORT
    log(OURS)
    assert capsys.readouterr().out == "2 records (AutotuningLog stream, binary)\n" + REPORT


def test_json(capsys):
    log(OURS, as_json=True)
    printed = json.loads(capsys.readouterr().out)
    assert printed["version"] == 1
    matmul = printed["records"][0]
    assert (matmul["winner"], matmul["winner_is"], matmul["count"]) == (0, "recorded", 6)
    assert matmul["results"][2] == {
        "backend": "cpu",
        "config": {"rows": 4},
        "seconds": 0.0005,
        "scratch_bytes": 0,
        "failure": "wrong_result",
        "message": "off by 3×",
    }


def test_a_foreign_log(tmp_path, capsys):
    (tmp_path / "log").write_text(XLA_TEXT)
    log(tmp_path / "log")
    out = capsys.readouterr().out
    assert "marks no winners" in out
    assert "device: not recorded; compute capability: 9.0; cuDNN: 9.10.1" in out
    assert "winner       0.70 µs         EMITTER config={tile { size: 8 }}" in out
    assert "DISQUALIFIED: too big" in out


def test_text_from_the_file_stays_text(tmp_path, capsys):
    odd = "[/bold][red]:smile:\x1b[2J\x9b\r\n\u202e"
    result = {"failure": {"msg": odd}, "other": {"name": odd}}
    message = AutotuningLog(results=[result], fusion_name=odd, device_pci_bus_id=odd)
    (tmp_path / "log").write_bytes(message.SerializeToString())
    log(tmp_path / "log")
    assert capsys.readouterr().out.count(r"[/bold][red]:smile:\x1b[2J\x9b\r\n\u202e") == 4


def test_importing_the_command_leaves_protobuf_alone():
    code = "import sys, shoal.cli.commands.log; sys.exit('google.protobuf' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
