"""Fourier transforms, and the mel filters that follow them."""

import numpy as np
from numpy.typing import NDArray

from shoal.base.sizes import floor_divide, product
from shoal.ir.attributes import Span
from shoal.ir.call import Call, axis_in
from shoal.ir.graph import Graph, Node, require, static
from shoal.model import types
from shoal.model.graph.typed import TypedNode
from shoal.model.inference.dimensions import floor_quotient
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.inference.shapes import by_parameters, scalar_input
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite, by_first_axis
from shoal.operators.registry import Trait, define, departs, follows_rows, infers_shapes, lowers
from shoal.operators.spatial.windows import LARGEST_WINDOW, Windows

# Some bins are real: the first and the middle one, and all of a frame that is mirrored at the edge.
# PyTorch gives a negative one the angle +π, but its exported atan2 gives −π unless the imaginary
# part is above 0. So a part that is lost in the real one's rounding becomes a positive trace.
ROUNDING, TRACE = 2.0**-20, 2.0**-60
# The filters grow with the square of the frame.
_LONGEST_FRAME = 2048
# Past this, a fast transform on another back end wins.
_LONGEST_TRANSFORM = 1024


@lowers("STFT")
def short_time_fourier(g: Graph, call: Call) -> Node:
    """A convolution, whose filters are the window times each bin's cosine and sine."""
    x, window, is_halved = call[0], call.optional(2), call.attribute("onesided", 1)
    require(x.dtype == "float32" and x.rank >= 2 and x.shape[2:] in ((), (1,)), "no real signal")
    require(window is None or window.known() is not None, "the window is not constant")
    (step,), (length,) = static(call.sizes(1) or []), static(call.sizes(3) or call[2].shape)
    require(window is None or window.shape == (length,), "a window unlike the frame")
    require(0 < length <= _LONGEST_FRAME and 0 < step < LARGEST_WINDOW, "a long frame or step")
    batch, samples = x.shape[:2]
    g.assume_at_most(length, samples)
    frames = floor_divide(samples - length + step, step, low=1)
    bins = length // 2 + 1 if is_halved else length
    waves = _waves(length, bins)
    filters = np.concatenate([waves.real, waves.imag], 1)
    filters *= np.asarray(window.known())[:, None] if window else 1
    inputs = [g.reshape(x, (batch, 1, samples)), g.const(filters, "float32")]
    windows = Windows([Span(samples, length, step, 1, 0)], [frames], [])
    y = windows.apply(g, "conv", inputs, 2 * bins, groups=1)
    y = g.reshape(y, (*y.shape, 1))
    real, imaginary = (g.slice(y, 2, start, bins) for start in (0, bins))
    size = g.map("abs", real)
    is_lost = g.map("lt", g.map("abs", imaginary), g.map("mul", size, ROUNDING))
    return g.concat([real, g.map("where", is_lost, g.map("mul", size, TRACE), imaginary)], 3)


@lowers("DFT")
def fourier(g: Graph, call: Call) -> Node:
    """A product with each bin's wave. Real and imaginary parts lie side by side in its rows."""
    x, is_inverse, is_halved = call[0], call.attribute("inverse", 0), call.attribute("onesided", 0)
    (axis,) = static(call.sizes(2) or [call.attribute("axis", -2 if call.opset >= 20 else 1)])
    axis, is_real_result = axis_in(x.rank, axis), is_inverse and is_halved
    require(x.dtype == "float32" and axis < x.rank - 1, "element type or axis")
    given, parts = static([x.shape[axis], x.shape[-1]])
    require(parts in ((1 + is_inverse,) if is_halved else (1, 2)), "no such signal")
    (length,) = static(call.sizes(1) or [2 * given - 2 if is_real_result else given])
    require(0 < length <= _LONGEST_TRANSFORM, "a long signal")
    waves = _waves(length, length // 2 + 1 if is_halved else length)
    waves = waves.conj().T / length if is_inverse else waves
    if is_real_result:  # Each bin also stands for its mirror image, unless it is its own.
        waves = waves * np.where(2 * np.arange(len(waves)) % length, 2, 1)[:, None]
    used, bins = min(given, len(waves)), waves.shape[1]
    waves = np.stack([waves[:used], 1j * waves[:used]][:parts], 1)
    matrix = np.stack([waves.real, waves.imag][: 1 if is_real_result else 2], -1)
    x = g.move_axis(g.slice(x, axis, 0, used), axis, -2)
    rows = g.reshape(x, (product(x.shape[:-2]), used * parts))
    y = g.matmul(rows, g.const(matrix.reshape(used * parts, -1), "float32"))
    return g.move_axis(g.reshape(y, (*x.shape[:-2], bins, matrix.shape[-1])), -2, axis)


def _waves(length: int, bins: int) -> NDArray[np.complex128]:
    """Times × bins. Where a wave is real, it is exactly so."""
    turns = np.arange(length)
    roots = np.exp(-2j * np.pi * turns / length)
    roots.imag[2 * turns % length == 0] = 0
    return np.asarray(roots[np.outer(turns, turns[:bins]) % length])


@infers_shapes("MelWeightMatrix")
def _mel_shapes(call: ShapeCall) -> Fact:
    kind = types.tensor_type(call.integer("output_datatype", 1))
    return Fact((floor_quotient(scalar_input(call, 1), 2) + 1, scalar_input(call, 0)), kind)


@follows_rows("DFT")
def _fourier_rows(site: OutputSite) -> Flow:
    node = site.node
    (axis,) = node.numbers(2, "axis") or [-2 if node.version >= 20 else 1]
    return site.flow([site.all_but(0, [site.node.axis(axis), site.rank - 1])])


@departs("DFT", "STFT", traits=Trait.DEPARTS_IN_DIGITS)
def _fourier_departure(node: TypedNode) -> str:
    return "loses digits, most at lengths that are no power of two"


define("DFT", "STFT", shapes=by_parameters, traits=Trait.UNCOUNTED | Trait.HEAVY)
define("STFT", rows=by_first_axis)
