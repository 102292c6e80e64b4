"""Summarise the messages that TensorFlow and XLA write."""

import base64
import math
import re
from typing import Any

from shoal.tuning.logs.records import Failure, Result
from shoal.tuning.logs.summary import ProblemSummary
from shoal.wire.autotuning import ConvolutionProto, HloInstructionProto, MatmulProto
from shoal.wire.text import SpelledPayload

_FAILURES: dict[int, Failure] = {1: "redzone_modified", 2: "wrong_result", 3: "disqualified"}


def summarise_log(log: Any) -> ProblemSummary:
    """An `AutotuningLog`: every candidate for one operation."""
    results = tuple(map(_candidate, log.results))
    clean = [(r.seconds, i) for i, r in enumerate(results) if r.seconds and not r.failure]
    name, problem = _instruction(log.instr)
    if log.selected_backend:
        problem["selected_backend"] = log.selected_backend
    return ProblemSummary(
        name=log.fusion_name or name,
        results=results,
        winner=min(clean)[1] if clean else None,
        winner_is="fastest",
        problem=problem,
        count=log.fusion_count or None,
        device=log.device_pci_bus_id or None,
        compute_capability=version_of(log.compute_capability, "major", "minor"),
        cudnn_version=version_of(log.cudnn_version, "major", "minor", "patch"),
        blas_version=log.blas_version or None,
        pci_bus_id=log.device_pci_bus_id or None,
    )


def summarise_choice(result: Any, device: str = "", hlo: str = "") -> ProblemSummary:
    """A winner alone, as results files and the per-fusion cache keep it."""
    candidate = _candidate(result)
    return ProblemSummary(
        name=_hlo_title(hlo) or "unnamed operation",
        results=(candidate,),
        winner=None if candidate.failure else 0,
        problem={"hlo": hlo} if hlo else {},
        device=device or None,
        compute_capability=_find(r"(?:CUDA: |sm_)(\d+\.\d+)", device),
        cudnn_version=_find(r"DNN version: (\d+(?:\.\d+)*)", device),
    )


def seconds_of(result: Any) -> float | None:
    if not result.HasField("run_time"):
        return None
    return float((result.run_time.seconds * 10**9 + result.run_time.nanos) / 1e9)


def _candidate(result: Any) -> Result:
    backend = result.WhichOneof("key")
    config = _plain(getattr(result, backend)) if backend else {}
    if backend == "other":
        backend = config.pop("name", backend)
    elif backend in ("conv", "gemm", "algorithm"):
        # Algorithm 0 is a real one, though proto3 does not store it.
        config = {"algo_id" if backend == "algorithm" else "algorithm": 0} | config
    # Kind 0 is a failure too, so only presence tells.
    failed = result.HasField("failure")
    return Result(
        backend=backend or "unnamed",
        config=config,
        # Writers give a zero time to whatever they did not run.
        seconds=seconds_of(result) or None,
        scratch_bytes=result.scratch_bytes,
        failure=_FAILURES.get(result.failure.kind, "unknown") if failed else None,
        message=result.failure.msg,
    )


def version_of(message: Any, *parts: str) -> str | None:
    for suffix in ("_version", ""):
        numbers = [getattr(message, part + suffix) for part in parts]
        if any(numbers):
            return ".".join(map(str, numbers))
    return None


def _find(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1] if match else None


def _hlo_title(hlo: str) -> str:
    """A fusion's key is a whole computation, which its root line describes best."""
    return " ".join((_find(r"ROOT (.*)", hlo) or hlo).split())[:200]


def _instruction(instr: Any) -> tuple[str, dict[str, Any]]:
    """A title and details. Payloads are matched by short name, as their packages have moved."""
    if not instr.type_url:
        return "unnamed operation", {}
    short_name = instr.type_url.rpartition("/")[2].rpartition(".")[2]
    if short_name in _TITLES:
        payload_class, title = _TITLES[short_name]
        payload = payload_class.FromString(instr.value)
        return title(payload) or short_name, _plain(payload)
    problem = _payload(instr)
    return problem["type"], problem


def _convolution_title(conv: Any) -> str:
    kind = _enum(conv, "kind").lower().replace("_", " ")
    sizes = [f"{part} {_sizes(getattr(conv, part))}" for part in ("input", "filter", "output")]
    return f"convolution {kind} {_enum(conv.input, 'data_type')}: {', '.join(sizes)}"


def _matmul_title(matmul: Any) -> str:
    return f"matmul {_enum(matmul, 'ab_dtype')}: m={matmul.m} n={matmul.n} k={matmul.k}"


def _hlo_instruction_title(hlo: Any) -> str:
    # A library call returns its result, then its scratch space.
    shape = hlo.shape.tuple_shapes[0] if hlo.shape.tuple_shapes else hlo.shape
    result = f"{_enum(shape, 'element_type').lower()}[{_sizes(shape)}]" if shape.ByteSize() else ""
    return " ".join(filter(None, (hlo.name, hlo.custom_call_target or hlo.opcode, result)))


_TITLES = {
    "ConvolutionProto": (ConvolutionProto, _convolution_title),
    "MatmulProto": (MatmulProto, _matmul_title),
    "HloInstructionProto": (HloInstructionProto, _hlo_instruction_title),
}


def _sizes(tensor: Any) -> str:
    return "×".join(map(str, tensor.dimensions))


def _enum(message: Any, name: str) -> str:
    return str(_value(message.DESCRIPTOR.fields_by_name[name], getattr(message, name)))


def _payload(holder: Any) -> dict[str, Any]:
    """An Any of a type that we lack: its text if the file spelled it out, else its bytes."""
    if holder.Is(SpelledPayload.DESCRIPTOR):
        spelled = SpelledPayload.FromString(holder.value)
        return {"type": spelled.type_url.rpartition("/")[2], "text": spelled.text}
    return {
        "type": holder.type_url.rpartition("/")[2],
        "base64": base64.b64encode(holder.value).decode(),
    }


def _plain(message: Any) -> dict[str, Any]:
    """JSON data. Protobuf's own mapping quotes 64-bit integers and refuses an unknown Any."""
    if message.DESCRIPTOR.full_name == "google.protobuf.Any":
        return _payload(message)
    plain: dict[str, Any] = {}
    for field, value in message.ListFields():
        if not field.is_repeated:
            plain[field.name] = _value(field, value)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            plain[field.name] = {str(key): value[key] for key in sorted(value)}
        else:
            plain[field.name] = [_value(field, item) for item in value]
    return plain


def _value(field: Any, value: Any) -> Any:
    if field.message_type:
        wrapper = field.message_type.name == "UInt64Value"
        return value.value if wrapper else _plain(value)
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name if known else "unknown"
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
