"""Float32 constants whose every value fits 16 bits, and is stored so without loss.

Many models are trained or published in bfloat16 or float16, and exported as float32. A bfloat16 is
the upper half of a float32. Both formats are held as `uint16`, since NumPy lacks the first.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.ir.parts import parts_of
from shoal.ir.regions import CompiledRegion
from shoal.ir.steps import Access

Bits = NDArray[np.uint16]

# Smaller constants stay in the cache anyway.
_LEAST_SIZE = 1 << 14
# Values are converted this many at a time, so that they stay in the cache meanwhile.
_PIECE = 1 << 15


def narrowest(array: NDArray[Any]) -> tuple[str, NDArray[Any]]:
    """A 16-bit format that holds the array exactly, and its bits. Or else "" and the array."""
    if array.dtype != np.float32 or array.size < _LEAST_SIZE:
        return "", array
    # Weights are often a transposed view, which is cheaper to turn once it is half the size.
    is_turned = array.flags.f_contiguous
    values, bits = (array.T if is_turned else array).ravel(), np.empty(array.size, np.uint16)
    pieces = [slice(start, start + _PIECE) for start in range(0, array.size, _PIECE)]
    for storage, fits in (("bfloat16", _fits_bfloat16), ("float16", _fits_float16)):
        if all(fits(values[piece], bits[piece]) for piece in pieces):
            return storage, bits.reshape(array.shape, order="F" if is_turned else "C")
    return "", array


def widened(content: NDArray[Any], storage: str) -> NDArray[Any]:
    """As float32. Without a `storage`, the content as it is."""
    if storage == "bfloat16":
        return np.left_shift(content.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return content.view(np.float16).astype(np.float32) if storage else content


def float16_scale(content: NDArray[Any]) -> float | None:
    """A power of two by which bfloat16's values all become float16's, if there is one.

    They are given as bits or as float32, and are finite and not all 0.
    """
    unsigned = content.view(f"u{content.itemsize}") << 1
    most = int(unsigned.max())
    unsigned -= 1  # Zeros wrap around, out of the way.
    high, low = (x >> 8 * (content.itemsize - 1) for x in (most, int(unsigned.min()) + 1))
    # The largest gets float16's top exponent. Its subnormals reach 32 lower with all eight bits.
    return 2.0 ** (127 + 15 - high) if high - low <= 32 else None


def float16_table(content: Bits) -> Bits:
    """For any bfloat16's bits, those of the float16 that it becomes under the content's scale."""
    scale = float16_scale(content)
    assert scale
    return _scaled_table(scale)


@cache
def _scaled_table(scale: float) -> Bits:
    with np.errstate(all="ignore"):
        values = widened(np.arange(1 << 16, dtype=np.uint16), "bfloat16") * np.float32(scale)
        bits: Bits = values.astype(np.float16).view(np.uint16)
    return bits


def storages_of(region: CompiledRegion) -> dict[int, str]:
    """By buffer, for the constants that are stored in 16 bits."""
    stored = [
        [access for access in parts_of(op, Access) if access.storage] for op in region.operations
    ]
    return {
        step.operands[access.buffer or 0]: access.storage
        for step in region.steps
        for access in stored[step.operation]
    }


def _fits_bfloat16(values: NDArray[np.float32], bits: Bits) -> bool:
    words = values.view(np.uint32)
    bits[:] = words >> 16
    return not np.bitwise_or.reduce(words) & 0xFFFF


def _fits_float16(values: NDArray[np.float32], bits: Bits) -> bool:
    """NumPy's own conversions take several times as long."""
    with np.errstate(all="ignore"):
        # Scaled so, a float32 has float16's exponent, and is subnormal where that is.
        scaled = values * np.float32(2**-112)
        is_whole = np.array_equal(scaled * np.float32(2**112), values)
    words = scaled.view(np.uint32)
    bits[:] = words >> 13 | words >> 16 & 0x8000
    is_finite = max(values.max(), -values.min()) < 2**16
    return is_whole and is_finite and not np.bitwise_or.reduce(words) & 0x1FFF
