"""Kernels that set a word if an answer in float16 cannot be trusted. They run in the CUDA graph."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from shoal.backends.cuda.expressions import C_TYPES
from shoal.backends.cuda.graphs import CudnnOperand
from shoal.backends.cuda.kernels import THREADS

if TYPE_CHECKING:
    from shoal.backends.cuda.device import Call, Device

# Below this a mask begins to swallow the scores, and engines differ in what they make of that.
_MASKED = -1e5


def if_not_finite(device: Device, address: int, dtype: str, count: int, alarm: int) -> Call:
    """Past 65,504 float16 has only infinity."""
    source = _kernel(dtype, "", "if (!(fabsf(at(i)) < INF)) *alarm = 1;")
    return device.kernel(source, count, [address, alarm, count])


def if_all_masked(device: Device, address: int, mask: CudnnOperand, alarm: int) -> Call:
    """cuDNN promises nothing for a query whose keys are all masked. `address` is the buffer's."""
    sizes = ", i64 heads, i64 queries, i64 keys, i64 s0, i64 s1, i64 s2, i64 s3"
    body = f"""
    const i64 row = i / queries / heads * s0 + i / queries % heads * s1 + i % queries * s2;
    for (i64 j = 0; j < keys; j++) if (at(row + j * s3) > {_MASKED}f) return;
    *alarm = 1;"""
    rows, start = math.prod(mask.dims[:-1]), address + mask.offset * np.dtype(mask.dtype).itemsize
    arguments = [start, alarm, rows, *mask.dims[1:], *mask.strides]
    return device.kernel(_kernel(mask.dtype, sizes, body), rows, arguments)


def _kernel(dtype: str, sizes: str, body: str) -> str:
    parameters = f"const {C_TYPES[dtype]} *x, int *alarm, i64 count{sizes}"
    return f"""extern "C" __global__ void step({parameters}) {{
    auto at = [&](i64 j) {{ return {"widen" if dtype == "float16" else ""}(x[j]); }};
    const i64 i = (i64)blockIdx.x * {THREADS} + threadIdx.x;
    if (i >= count) return;
    {body}
}}
"""
