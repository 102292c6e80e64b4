"""Compiles a generated kernel. This needs NVRTC, but no GPU.

CuPy's own way to compile flushes subnormal numbers to zero, and keeps a cache of its own.
"""

from typing import Any

from cuda.bindings import nvrtc

from shoal.backends.cuda.expressions import HALVES, HELPERS
from shoal.errors import UnsupportedError


def version() -> str:
    try:
        return "NVRTC {}.{}".format(*_checked(nvrtc.nvrtcVersion()))
    except RuntimeError as error:  # The library is looked for at the first call.
        raise UnsupportedError(
            f"CUDA's compiler NVRTC cannot be loaded: {error}",
            "run `pip install '.[cuda]'` in shoal's folder",
        ) from None


def compile_kernel(source: str, capability: str) -> bytes:
    """Machine code for GPUs of this compute capability."""
    text = (HALVES + HELPERS + source).encode()
    (program,) = _checked(nvrtc.nvrtcCreateProgram(text, b"step.cu", 0, [], []))
    # A product fused with a sum could move an index that a formula rounds down.
    options = [f"-arch=sm_{capability.replace('.', '')}".encode(), b"-std=c++17", b"-fmad=false"]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise UnsupportedError(
                f"CUDA's compiler cannot build a kernel for compute capability {capability}: "
                + log.rstrip(b"\0").decode(errors="replace").strip(),
                hint="leave out the device to run on the CPU",
            )
        return _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(program: Any, measure: Any, fetch: Any) -> bytes:
    content = bytearray(*_checked(measure(program)))
    _checked(fetch(program, content))
    return bytes(content)


def _checked(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    if answer[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(answer[0].name)
    return answer[1:]
