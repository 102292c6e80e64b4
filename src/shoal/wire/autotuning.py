"""The autotuning messages of TensorFlow and XLA: the union of every generation's fields.

Unmarked fields are in the oldest schema. `T` marks what later TensorFlow added, `X` what XLA did.
"""

from shoal.wire.schema import Enum, declare, message_class

declare(
    "stream_executor.dnn",
    {
        "DataType": Enum(
            "kFloat kDouble kHalf kInt8 kInt32 kComplexFloat kComplexDouble kBF16 kF8E5M2"
            " kF8E4M3FN kF8E5M2FNUZ kF8E4M3FNUZ kInt64 kF8E4M3 kF8E3M4 kF4E2M1FN kF8E8M0FNU"
        ),
        "DataLayout": Enum(
            "kYXDepthBatch kYXBatchDepth kBatchYXDepth kBatchDepthYX kBatchDepthYX4 kBatchDepthYX32"
        ),
        "FilterLayout": Enum(
            "kOutputInputYX kOutputYXInput kOutputInputYX4 kInputYXOutput kYXInputOutput"
            " kOutputInputYX32 kOutputInputYX32_CudnnReordered"
        ),
        "ActivationMode": Enum(
            "kNone kSigmoid kRelu kRelu6 kReluX kTanh kBandPass kElu kLeakyRelu kGeluExact"
        ),
        "ConvolutionMode": Enum("CROSS_CORRELATION CONVOLUTION"),
        "ConvolutionKind": Enum(
            "INVALID FORWARD BACKWARD_FILTER BACKWARD_DATA FORWARD_BIAS_ACTIVATION FORWARD_GRAPH"
        ),
        "AlgorithmProto": [
            "int64 algo_id=1",
            "MathType math_type=2",
            "map<int64,int64> tuning_knobs=4",
            "bool is_cudnn_frontend=5",
            "google.protobuf.UInt64Value workspace_size=6",
            "bool is_bf16_fallback=7",
        ],
        "AlgorithmProto.MathType": Enum("DEFAULT_MATH TENSOR_OP_MATH"),
        "TensorDescriptorProto": [
            "repeated int64 dimensions=1",
            "DataType data_type=2",
            "oneof layout_oneof: DataLayout data_layout=3",
            "oneof layout_oneof: FilterLayout filter_layout=4",
        ],
        "ConvolutionDescriptorProto": [
            "repeated int64 paddings=1",
            "repeated int64 strides=2",
            "repeated int64 dilations=3",
            "DataType compute_mode=4",
            "int32 group_count=5",
            "ConvolutionMode convolution_mode=6",
            "string name=7",
        ],
    },
)

declare(
    "xla",
    {
        # XLA moved both versions to new names and numbers, and reserves the old ones.
        "CudnnVersion": [
            "int32 major=1",
            "int32 minor=2",
            "int32 patch=3",
            "int32 major_version=4",  # X
            "int32 minor_version=5",  # X
            "int32 patch_version=6",  # X
        ],
        "ComputeCapability": [
            "int32 major=1",
            "int32 minor=2",
            "int32 major_version=3",  # X
            "int32 minor_version=4",  # X
        ],
        "AutotuneResult": [
            "FailureResult failure=7",
            "int64 scratch_bytes=8",
            "google.protobuf.Duration run_time=9",
            "oneof key: ConvKey conv=5",
            "oneof key: GemmKey gemm=6",
            "oneof key: CudaConvPlanKey cuda_conv_plan=15",  # T
            "oneof key: stream_executor.dnn.AlgorithmProto algorithm=16",  # T
            "oneof key: TritonGemmKey triton=17",  # T
            "oneof key: CustomKernelFusionKey custom_kernel_fusion=18",  # X
            "oneof key: BackendConfigKey other=19",  # X
        ],
        "AutotuneResult.FailureKind": Enum(
            "UNKNOWN=0 REDZONE_MODIFIED=1 WRONG_RESULT=2 DISQUALIFIED=3"  # T: DISQUALIFIED
        ),
        "AutotuneResult.FailureResult": [
            "FailureKind kind=1",
            "string msg=2",
            "int64 buffer_address=13",
            "oneof key: ConvKey reference_conv=11",
            "oneof key: GemmKey reference_gemm=12",
            "oneof key: CudaConvPlanKey reference_cuda_conv_plan=14",  # T
            "oneof key: stream_executor.dnn.AlgorithmProto reference_algorithm=15",  # T
        ],
        "AutotuneResult.ConvKey": ["int64 algorithm=1", "bool tensor_ops_enabled=2"],
        "AutotuneResult.GemmKey": [
            "int64 algorithm=1",
            "int64 autotune_workspace_size=2",  # X
        ],
        "AutotuneResult.CudaConvPlanKey": ["string exec_plan_id=1"],
        "AutotuneResult.TritonGemmKey": [
            "int64 block_m=1",
            "int64 block_n=2",
            "int64 block_k=3",
            "int64 split_k=4",
            "int64 num_stages=5",
            "int64 num_warps=6",
            "int64 num_ctas=7",  # X, as is the rest
            "bool is_tma_allowed=8",
            "bool is_warp_specialization_allowed=9",
            "int64 waves_per_eu=10",
            "int64 group_size=11",
            "int64 mfma_size=12",
        ],
        "AutotuneResult.CustomKernelFusionKey": ["int64 kernel_index=1"],
        "AutotuneResult.BackendConfigKey": ["string name=1", "google.protobuf.Any config=2"],
        "TritonGemmConfigsProto": ["repeated AutotuneResult.TritonGemmKey config=1"],
        "AutotuningLog": [
            "google.protobuf.Any instr=1",
            "repeated AutotuneResult results=2",
            "CudnnVersion cudnn_version=3",
            "ComputeCapability compute_capability=4",
            "string device_pci_bus_id=5",
            "string blas_version=6",
            "string fusion_name=7",  # X
            "int64 fusion_count=8",  # X
            "string selected_backend=9",  # X
        ],
        "AutotuningLogs": ["repeated AutotuningLog logs=1"],
        "AutotuneResults": [
            "int32 version=1",
            "repeated Entry dots=2",  # Old files only, as is `convs`.
            "repeated Entry convs=3",
            "repeated Entry results=4",
        ],
        "AutotuneResults.Entry": [
            "string device=1",
            "string hlo=2",
            "AutotuneResult result=3",
            "int32 version=4",
        ],
        # XLA's `instr` payload: only the few fields that make a title.
        "HloInstructionProto": [
            "string name=1",
            "string opcode=2",
            "ShapeProto shape=3",
            "string custom_call_target=28",
        ],
        "ShapeProto": [
            "PrimitiveType element_type=2",
            "repeated int64 dimensions=3",
            "repeated ShapeProto tuple_shapes=4",
        ],
        "PrimitiveType": Enum(
            "PRIMITIVE_TYPE_INVALID PRED S8 S16 S32 S64 U8 U16 U32 U64 F16 F32 F64 TUPLE"
            " OPAQUE_TYPE C64 BF16 TOKEN C128 F8E5M2 F8E4M3FN S4 U4"
        ),
    },
)

# TensorFlow's `instr` payloads.
declare(
    "tensorflow",
    {
        "ConvolutionProto": [
            "stream_executor.dnn.ConvolutionKind kind=1",
            "stream_executor.dnn.TensorDescriptorProto input=2",
            "stream_executor.dnn.TensorDescriptorProto filter=3",
            "stream_executor.dnn.TensorDescriptorProto output=4",
            "stream_executor.dnn.ConvolutionDescriptorProto conv_desc=5",
            "double conv_scale=6",
            "double side_value_scale=7",
            "stream_executor.dnn.ActivationMode activation=8",
            "int64 input_address=9",
            "int64 filter_address=10",
            "int64 output_address=11",
            "int64 bias_address=12",
            "int64 side_input_address=13",
        ],
        "MatmulProto": [
            "stream_executor.dnn.DataType ab_dtype=1",
            "stream_executor.dnn.DataType c_dtype=2",
            "bool trans_a=3",
            "bool trans_b=4",
            "uint64 m=5",
            "uint64 n=6",
            "uint64 k=7",
            "int64 lda=8",
            "int64 ldb=9",
            "int64 ldc=10",
            "stream_executor.dnn.ActivationMode activation=11",
            "int64 a_address=12",
            "int64 b_address=13",
            "int64 c_address=14",
            "int64 bias_address=15",
        ],
    },
)

# shoal's `instr` payload. Every later version must keep `version` where it is.
declare("shoal", {"TuningRecord": ["int32 version=1", "string json=2"]})

AlgorithmProto = message_class("stream_executor.dnn.AlgorithmProto")
AutotuneResult = message_class("xla.AutotuneResult")
AutotuneResults = message_class("xla.AutotuneResults")
AutotuningLog = message_class("xla.AutotuningLog")
AutotuningLogs = message_class("xla.AutotuningLogs")
ComputeCapability = message_class("xla.ComputeCapability")
ConvolutionDescriptorProto = message_class("stream_executor.dnn.ConvolutionDescriptorProto")
ConvolutionProto = message_class("tensorflow.ConvolutionProto")
CudnnVersion = message_class("xla.CudnnVersion")
HloInstructionProto = message_class("xla.HloInstructionProto")
MatmulProto = message_class("tensorflow.MatmulProto")
TensorDescriptorProto = message_class("stream_executor.dnn.TensorDescriptorProto")
TritonGemmConfigsProto = message_class("xla.TritonGemmConfigsProto")
TuningRecord = message_class("shoal.TuningRecord")
