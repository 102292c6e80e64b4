"""Quantised tensors in the planner's graph, and exact products of them.

An activation is always held in unsigned bytes: a signed one is the `flip` of those, which the next
operator takes off again. Weights have their zero point subtracted beforehand. A product then needs
only Σ a·w from its kernel, since Σ (a − zero)·w is that less a multiple of the columns' sums.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.base.sizes import Dim, product
from shoal.ir.graph import Graph, Node, require, static, unrepeated

BYTES = ("uint8", "int8")
# Sums of this many products of bytes are exact in float32.
MOST_FLOAT_TERMS = 2**24 // 255**2


@dataclass(frozen=True)
class Quantised:
    """(levels − zero)·scale. The last two are float32, and broadcast to the first."""

    levels: Node
    scale: Node
    zero: Node

    @classmethod
    def of(cls, g: Graph, levels: Node, scale: Node | None, zero: Node | None) -> Quantised:
        """From an operator's inputs."""
        require(levels.dtype in (*BYTES, "int32"), "element type")
        require(zero is None or zero.dtype == levels.dtype, "a zero point of another type")
        scale = scale or g.const(1, "float32")
        require(scale.dtype == "float32", "element type")
        offset = floats(g, zero) if zero else g.const(0, "float32")
        if levels.dtype != "int8" or levels.array is not None:
            return cls(levels, scale, offset)
        is_flipped = levels.op == "flip"
        unsigned = levels.inputs[0] if is_flipped else g.map("flip", levels, dtype="uint8")
        return cls(unsigned, scale, g.map("add", offset, 128))

    def value(self, g: Graph) -> Node:
        """As floats. A constant remembers what it was made from."""
        scale, zero = (g.expand(x, self.levels.shape) for x in (self.scale, self.zero))
        y = g.map("dequantise", floats(g, self.levels), scale, zero)
        if y.array is None:
            return y
        return Node("const", (), y.shape, y.dtype, {"quantised": self}, y.array)

    def centred(self, g: Graph) -> Node:
        """levels − zero, as floats."""
        return g.map("sub", floats(g, self.levels), g.expand(self.zero, self.levels.shape))

    def weights(self, g: Graph) -> Node:
        """levels − zero, as a constant of the smallest type that holds it."""
        levels, zero = self.levels.array, self.zero.known()
        require(self.is_weights, "the weights are not constant bytes")
        assert levels is not None and zero is not None
        g.assume_broadcasts(zero.shape, levels.shape)
        centred = levels - zero.astype(np.int16)
        return g.const(centred, "int8" if -128 <= centred.min() <= centred.max() < 128 else "int16")

    @property
    def is_weights(self) -> bool:
        is_known = self.levels.array is not None and self.zero.known() is not None
        return is_known and self.levels.dtype in BYTES

    def varies_only_along(self, axis: int | None) -> bool:
        """Whether the scale is one number, or one for each position along `axis`."""
        shape = (1,) * (self.levels.rank - self.scale.rank) + self.scale.shape
        return product(shape) == (1 if axis is None else shape[axis])


def floats(g: Graph, x: Node) -> Node:
    return g.map("cast", x, dtype="float32")


def quantise(g: Graph, x: Node, scale: Node, zero: Node | None, dtype: str = "uint8") -> Node:
    """To the type of `zero`, or without one to `dtype`."""
    dtype = zero.dtype if zero else dtype
    require(dtype in BYTES and x.dtype == scale.dtype == "float32", "element type")
    offset = floats(g, zero) if zero else g.const(0, "float32")
    offset = g.map("add", offset, 128) if dtype == "int8" else offset
    scale, offset = (g.expand(each, x.shape) for each in (scale, offset))
    levels = g.map("quantise", x, scale, offset, dtype="uint8")
    return g.map("flip", levels, dtype=dtype) if dtype == "int8" else levels


def quantise_by_range(g: Graph, x: Node) -> Quantised:
    """With the scale and zero point that spread the whole tensor, and 0, over a byte."""
    require(x.dtype == "float32", "element type")
    low, high = (g.reshape(g.slice(g.extremes(x), 0, i, 1), ()) for i in (0, 1))
    return quantise_between(g, x, low, high)


def quantise_between(g: Graph, x: Node, low: Node, high: Node) -> Quantised:
    """The bounds broadcast to `x`, and have 0 between them."""
    spread = g.map("div", g.map("sub", high, low), 255)
    scale = g.map("where", g.map("eq", high, low), 1.0, spread)
    zero = floats(g, quantise(g, g.map("neg", low), scale, None))
    return Quantised(g.map("quantise", x, scale, zero, dtype="uint8"), scale, zero)


def activation_behind(g: Graph, x: Node) -> Quantised | None:
    """The bytes that `x` was dequantised from, if they have one scale and one zero point."""
    if x.op in ("reshape", "transpose"):
        inner = activation_behind(g, x.inputs[0])
        return inner and Quantised(g.rebuild(x, [inner.levels]), inner.scale, inner.zero)
    if x.op != "dequantise" or x.inputs[0].op != "cast":
        return None
    (levels,), (scale, zero) = x.inputs[0].inputs, map(unrepeated, x.inputs[1:])
    if levels.dtype != "uint8" or product(scale.shape + zero.shape) != 1:
        return None
    return Quantised(levels, g.reshape(scale, ()), g.reshape(zero, ()))


def weights_behind(x: Node, axis: int) -> Quantised | None:
    """The bytes that constant `x` was dequantised from, if only `axis` has scales of its own."""
    found: Quantised | None = x.attributes.get("quantised")
    if not (found and found.is_weights and found.varies_only_along(axis)):
        return None
    return found if _headroom(found, x.shape[axis]) > 0 else None


def matrix_product(g: Graph, a: Quantised, b: Quantised) -> Node:
    """(a − zero) @ (b − zero), exactly: in int32, or else in float32."""
    require({a.levels.dtype, b.levels.dtype} <= set(BYTES), "element type")
    require(min(a.levels.rank, b.levels.rank) > 1, "a vector")
    if not b.is_weights or b.levels.rank > 2 or a.levels.array is not None:
        g.assume_at_most(a.levels.shape[-1], MOST_FLOAT_TERMS)
        return g.matmul(a.centred(g), b.centred(g))
    require(a.zero.shape[-1:] in ((), (1,)), "a zero point that varies along the depth")
    weights = b.weights(g)
    return less_zero(g, g.matmul(a.levels, weights), a.zero, weights)


def arithmetic_for(weights: NDArray[Any]) -> str:
    """The narrowest of `steps.INTEGER_WEIGHTS` that describes this matrix."""
    if weights.dtype == np.int8:
        return "u8s7" if -64 <= weights.min() <= weights.max() <= 64 else "u8s8"
    return "u8u7" if np.ptp(weights, axis=0).max() <= 128 else "u8u8"


def less_zero(g: Graph, sums: Node, zero: Node, weights: Node) -> Node:
    """From Σ a·w to Σ (a − zero)·w."""
    assert weights.array is not None
    if zero.scalar() == 0:
        return sums
    totals = g.const(-weights.array.sum(0, np.int32))
    offsets = g.map("mul", g.map("cast", zero, dtype="int32"), totals)
    return g.map("add", sums, g.expand(offsets, sums.shape))


def with_bias(g: Graph, sums: Node, bias: Node | None) -> Node:
    """Exact sums plus integers, as floats."""
    if bias is None:
        return floats(g, sums)
    require(bias.dtype == "int32", "element type")
    bias = g.expand(g.map("cast", bias, dtype=sums.dtype), sums.shape)
    if sums.op == "add":  # One addition does for the zero point too.
        sums, bias = sums.inputs[0], g.map("add", sums.inputs[1], bias)
    return floats(g, g.map("add", sums, bias))


def rescaled(g: Graph, sums: Node, a: Quantised, w: Quantised, bias: Node | None = None) -> Node:
    """A product of dequantised tensors plus a float bias, from the sums of their integers."""
    scale = g.map("mul", a.scale, flat(g, w.scale))
    whole: Quantised | None = bias.attributes.get("quantised") if bias else None
    if whole and not _can_join_sums(whole, scale, _headroom(w, sums.shape[-1])):
        whole = None
    y = with_bias(g, sums, whole.levels if whole else None)
    y = g.map("rescale", y, g.expand(scale, y.shape))
    return y if bias is None or whole else g.map("add", y, g.expand(bias, y.shape))


def flat(g: Graph, x: Node) -> Node:
    """As a vector, or as a scalar if it is one number."""
    count = product(static(x.shape))
    return g.reshape(x, () if count == 1 else (count,))


def _headroom(w: Quantised, columns: Dim) -> int:
    """What any sum leaves of 31 bits. The floats that it stands in for would never wrap."""
    size, count = static([product(w.levels.shape), columns])
    return 2**31 - size // count * 255**2


def _can_join_sums(bias: Quantised, unit: Node, headroom: int) -> bool:
    """Quantisers give a bias the units of the sums, which is vast where the weights are tiny."""
    own, wanted = bias.scale.known(), unit.known()
    if own is None or wanted is None or bias.levels.dtype != "int32" or bias.levels.rank != 1:
        return False
    if np.abs(np.asarray(bias.levels.array, np.int64)).max() >= headroom:
        return False
    return not np.any(bias.zero.known()) and np.allclose(own, wanted, rtol=3e-7, atol=0)
