"""Messages of each kind. `java/Peer.java` builds the same ones."""

from shoal import wire

Dimension, Map = wire.TensorShapeProto.Dimension, wire.TypeProto.Map

_SCORES = Map(
    key_type=7, value_type={"tensor_type": {"elem_type": 1, "shape": {"dim": [{"dim_param": "n"}]}}}
)
_RESULTS = [
    {
        "scratch_bytes": 1 << 40,
        "run_time": {"seconds": 1, "nanos": 500},
        "conv": {"algorithm": 3, "tensor_ops_enabled": True},
    },
    {"failure": {"kind": "WRONG_RESULT", "msg": "off", "buffer_address": 64, "reference_gemm": {}}},
]

EXAMPLES = {
    "opset": [
        wire.OperatorSetIdProto(domain="", version=21),
        wire.OperatorSetIdProto(domain="ai.onnx.ml", version=2**63 - 1),
        wire.OperatorSetIdProto(),
    ],
    "dimension": [
        Dimension(dim_value=0),
        Dimension(dim_value=-1, denotation="DATA_BATCH"),
        Dimension(dim_param='länge "🐟"\n'),
        Dimension(),
    ],
    "map": [
        _SCORES,
        Map(key_type=8, value_type={"sequence_type": {"elem_type": {"map_type": _SCORES}}}),
    ],
    "old_cudnn": [wire.CudnnVersion(major=8, minor=9, patch=7)],
    "new_cudnn": [wire.CudnnVersion(major_version=9, minor_version=10, patch_version=1)],
    "log": [
        wire.AutotuningLog(
            results=_RESULTS,
            cudnn_version={"major": 7},
            compute_capability={"major": 8, "minor": 6},
            device_pci_bus_id="0:1",
            blas_version="12",
        )
    ],
    "group": [
        wire.GroupCommMessage(
            type=name,
            srcid=name,
            destid="",
            groupname="all",
            operatorname="sum",
            version=0,
            srcVersion=-number,
            msgs=[{"data": bytes(range(256))}, {"data": b""}],
        )
        for name, number in wire.GroupCommMessage.Type.items()
    ],
}

FORMS = {
    "binary": (wire.to_binary, wire.from_binary),
    "text": (lambda message: wire.to_text(message).encode(), wire.from_text),
    "json": (lambda message: wire.to_json(message).encode(), wire.from_json),
}
