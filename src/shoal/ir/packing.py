"""Weights of a few bits with a scale for each block of the depth, laid out for any vector width.

The table is groups of 16 columns × blocks × lines × 16 words. A block's lines are its scales, its
zero points if it has any, and its levels. A word of levels holds planes of four bytes: shifted
right by `bits` × s and masked, its bytes are the levels at depths 4s to 4s + 3.
"""

import numpy as np
from numpy.typing import NDArray

from shoal.ir.attributes import Packing


def unpacked(bytes_: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Along the last axis, with each byte's low bits first."""
    parts = [bytes_ >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*bytes_.shape[:-1], -1)


def table(
    packing: Packing, blobs: NDArray[np.uint8], *notes: NDArray[np.float32]
) -> NDArray[np.int32]:
    """From columns × blocks × bytes, and columns × blocks of scales and perhaps zero points."""
    (columns, blocks, _), bits, group = blobs.shape, packing.bits, Packing.GROUP
    planes = unpacked(blobs, bits).reshape(columns, blocks, -1, 8 // bits, 4)
    levels = np.bitwise_or.reduce([planes[..., s, :] << bits * s for s in range(8 // bits)])
    words = np.zeros((-(-columns // group) * group, blocks, packing.lines), np.int32)
    words[:columns, :, : len(notes)] = np.stack(notes, -1).view(np.int32)
    words[:columns, :, len(notes) :] = levels.view(np.int32)[..., 0]
    return np.moveaxis(words.reshape(-1, group, blocks, packing.lines), 1, -1)
