"""Records and foreign files, all made up, that the log tests share."""

from shoal.tuning.logs.records import Record, Result
from shoal.wire.autotuning import AutotuningLog, ConvolutionProto

# The files in `fixtures/` hold exactly these.
RECORDS = (
    Record(
        name="matmul 384×1536 + gelu",
        problem={"k": 384, "n": 1536, "epilogue": ["bias", "gelu"]},
        device="Example CPU",
        compiler="LLVM 20",
        count=6,
        results=(
            Result("cpu", {"rows": 6, "vectors": 4}, 0.00102),
            Result("cpu", {"rows": 8, "vectors": 3}, 0.001, scratch_bytes=4096, message="noisy"),
            Result("cpu", {"rows": 4}, 0.0005, failure="wrong_result", message="off by 3×"),
            Result("cpu", {"rows": 2}, None, failure="redzone_modified", message="past y"),
            Result("cpu", {"rows": 14}, None, failure="disqualified", message="spills"),
            Result("ort", {}, None),
        ),
        winner=0,
    ),
    Record("softmax", {}, "Example CPU", "LLVM 20", 1, (Result("ort", {}, 2.5),), None),
)

XLA_TEXT = r"""
logs {
  instr {
    [type.googleapis.com/xla.HloInstructionProto] {
      name: "dot.7"
      opcode: "fusion"
      shape { element_type: BF16 dimensions: 5 dimensions: 9 layout { minor_to_major: 1 } }
      backend_config: "{\"queue\":\"}\"}"
    }
  }
  results { run_time { nanos: 900 } gemm {} }
  results {
    run_time { nanos: 700 }
    other { name: "EMITTER" config { [type.googleapis.com/some.Config] { tile { size: 8 } } } }
  }
  results { failure { kind: DISQUALIFIED msg: "too big" } run_time {} triton { block_m: 512 } }
  cudnn_version { major_version: 9 minor_version: 10 patch_version: 1 }
  compute_capability { major_version: 9 }
}
"""

DEVICE = "CUDA: 8.6, Cores: 10, L2 cache: 4 MB, DNN version: 9.3.0"


def tensorflow_log():
    log = AutotuningLog(
        results=[
            {"conv": {}, "run_time": {"nanos": 4000}},
            {"conv": {"algorithm": 1}, "run_time": {"nanos": 1000}, "failure": {}},
            {"algorithm": {"algo_id": 3, "tuning_knobs": {2: 1}}, "run_time": {"nanos": 2000}},
        ],
        cudnn_version={"major": 7, "minor": 6, "patch": 5},
        compute_capability={"major": 7},
        device_pci_bus_id="0000:01:00.0",
    )
    sizes = {part: {"dimensions": [1, 3, 8, 8]} for part in ("input", "filter", "output")}
    log.instr.Pack(ConvolutionProto(kind="FORWARD", **sizes))
    return log
