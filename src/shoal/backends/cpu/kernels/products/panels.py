"""How a panel holds its weights: in 32-bit words, or in 16 bits that are widened as they are read.

A row of float16 is in the columns' order. In a row of bfloat16, two vectors alternate four columns
at a time, so that interleaving their bits with zeros gives both, in one instruction each.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.kernels.kernel import LINE
from shoal.backends.cpu.language import Pointer, Value
from shoal.ir import steps


def storage_of(op: steps.Product, pairs: int = 0) -> str:
    """The panels' 16-bit format, or "" if they hold words. For `pairs`, bfloat16 is scaled."""
    storage = op.weights.storage if op.arithmetic == "float32" else ""
    return "float16" if storage and pairs else storage


def per_line(panel: Pointer) -> int:
    """How many of its elements fill a cache line."""
    return LINE if panel.dtype == "float32" else 2 * LINE


def arranged(bits: NDArray[np.uint16], storage: str, lanes: int) -> NDArray[Any]:
    """Depth × columns, with the columns in the order in which `row_of` reads them."""
    if storage != "bfloat16":
        return bits
    fours = bits.view(np.uint64).reshape(len(bits), -1, 2, lanes // 4)
    places = np.arange(fours[0].size).reshape(fours.shape[1:]).swapaxes(1, 2).ravel()
    return fours.reshape(len(bits), -1).take(places, 1).view(np.uint16)


def row_of(row: Pointer, vectors: int) -> list[Value]:
    """A panel's vectors for one step of the depth, as 32-bit words."""
    k, lanes = row.k, row.k.lanes
    if row.dtype != "bfloat16":
        return [(row + j * lanes).load().cast("float32") for j in range(vectors)]
    found, zeros = [], k.constant(0, "int16").vector(2 * lanes)
    for j in range(0, vectors, 2):
        bits = (row.view("int16") + j * lanes).load(lanes=2 * lanes)
        for half in (0, 4):
            places = (i // 4 * 8 + half + i % 4 for i in range(lanes))
            picks = [pick for place in places for pick in (place, 2 * lanes + place)]
            found.append(zeros.shuffle(bits, picks).reinterpret("float32"))
    return found
