"""Evens out the channels of a product between its rows and its weights, as SmoothQuant does.

A narrowed row shares one step among its channels, so a large one drowns the rest even if its
weights are tiny. Scaling a channel by a power of two, and its weights by the inverse, changes no
product. Rounding costs least when the two are then of one size.
"""

from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import as_strided

from shoal.backends.cpu.execution.program import Array
from shoal.base.sizes import evaluate
from shoal.ir.steps import Conv, Product

# A channel that matters less than this share of the mean is scaled by its weights alone, so one
# that the samples left idle still has room.
_LEAST_PART = 0.5
_MOST_SHIFT = 30


def shifts_for(op: Product, a: Array, weights: Array, sizes: Mapping[str, int]) -> bytes:
    """A power of two for each channel. `a` and `weights` are the bytes of those buffers."""
    channels = op.channels if isinstance(op, Conv) else op.depth
    filters = weights.view(np.float32).reshape(-1, channels, op.groups, op.columns)
    with np.errstate(all="ignore"):
        reach = np.sqrt(np.einsum("tcgj,tcgj->gc", filters, filters, dtype=np.float64))
        parts = reach * _magnitudes(op, a, channels * op.groups, sizes).reshape(reach.shape)
        least = np.maximum(_LEAST_PART * parts.mean(1, keepdims=True), 1e-300)
        powers = np.log2(reach / np.sqrt(np.maximum(parts, least)))
    usual = powers[np.isfinite(powers)]
    powers = np.nan_to_num(powers - (np.median(usual) if usual.size else 0))
    return bytes(np.rint(powers.clip(-_MOST_SHIFT, _MOST_SHIFT)).astype(np.int8).data)


def _magnitudes(op: Product, a: Array, channels: int, sizes: Mapping[str, int]) -> Array:
    """Each channel's length over all rows, leaving out what is not finite."""
    rows = (
        (op.shape[0], *(span.size for span in op.spans)) if isinstance(op, Conv) else op.shape[:-1]
    )
    x = as_strided(
        a.view(np.float32)[evaluate(op.a.offset, sizes) :],
        [*(evaluate(dim, sizes) for dim in rows), channels],
        [4 * evaluate(stride, sizes) for stride in op.a.strides],
    ).reshape(-1, channels)
    x = x if np.isfinite(x).all() else np.where(np.isfinite(x), x, 0)
    lengths: Array = np.sqrt(np.einsum("ic,ic->c", x, x, dtype=np.float64))
    return lengths
