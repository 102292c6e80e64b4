"""Fourier transforms, and the mel filters that follow them."""

import numpy as np

from shoal.base.sizes import floor_divide
from shoal.ir.attributes import Span
from shoal.ir.call import Call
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
    bins = np.arange(length // 2 + 1 if is_halved else length)
    turns = np.outer(np.arange(length), bins) % length
    roots = np.exp(-2j * np.pi * np.arange(length) / length)[turns]
    filters = np.concatenate([roots.real, np.where(2 * turns % length, roots.imag, 0)], 1)
    filters *= np.asarray(window.known())[:, None] if window else 1
    inputs = [g.reshape(x, (batch, 1, samples)), g.const(filters, "float32")]
    windows = Windows([Span(samples, length, step, 1, 0)], [frames], [])
    y = windows.apply(g, "conv", inputs, 2 * len(bins), groups=1)
    y = g.reshape(y, (*y.shape, 1))
    real, imaginary = (g.slice(y, 2, start, len(bins)) for start in (0, len(bins)))
    size = g.map("abs", real)
    is_lost = g.map("lt", g.map("abs", imaginary), g.map("mul", size, ROUNDING))
    return g.concat([real, g.map("where", is_lost, g.map("mul", size, TRACE), imaginary)], 3)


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


define("DFT", "STFT", shapes=by_parameters, traits=Trait.UNCOUNTED)
define("STFT", rows=by_first_axis, traits=Trait.HEAVY)
