"""LSTM, GRU and RNN."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from shoal.ir.attributes import LONGEST_SUM, Activation, RecurrentLayout
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, NoKernel, require
from shoal.model.costs import RECURRENT, Operands, Products
from shoal.model.graph.typed import TypedNode
from shoal.model.inference.denotations import BATCH, FEATURE, TIME, OutputAxes, expect
from shoal.model.inference.facts import Axis, Fact, ShapeCall
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.operators.quantised.conversions import one_scale_rows
from shoal.operators.registry import (
    MICROSOFT,
    Trait,
    counts,
    define,
    departs,
    follows_rows,
    infers_denotations,
    lowers,
)

_DEFAULT_ACTIVATIONS = {
    "RNN": [b"Tanh"],
    "GRU": [b"Sigmoid", b"Tanh"],
    "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"],
}
_BACKWARD = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@lowers("RNN", "GRU", "LSTM", traits=Trait.HEAVY)
def recurrent(g: Graph, call: Call) -> list[Node]:
    """The batch goes first throughout, so that rows can be proven independent."""
    is_batch_first = call.attribute("layout", 0)

    def batch_first(x: Node) -> Node:
        require(x.rank == 3 and x.dtype == "float32", "rank or element type")
        return x if is_batch_first else g.transpose(x, (1, 0, 2))

    cell = call.op_type.lower()
    if cell == "gru" and call.attribute("linear_before_reset", 0):
        cell = "gru reset after"
    require(not call.attribute("input_forget", 0), "coupled gates")
    require(call.optional(7) is None, "peepholes")
    backward = _BACKWARD.get(call.attribute("direction", "forward"), ())
    x, directions, gates = batch_first(call[0]), len(backward), RecurrentLayout.GATES[cell]
    batch, times, features = x.shape
    g.assume_at_most(1, times)
    w, r = _weights(call[1]), _weights(call[2])
    hidden = call.attribute("hidden_size", r.shape[-1])
    require(r.shape == (directions, gates * hidden, hidden), "the weights' shape")
    require(w.shape[:-1] == r.shape[:-1] and hidden <= LONGEST_SUM, "the weights' shape")
    biases = np.zeros((directions, 2 * gates * hidden), np.float32)
    if given := call.optional(3):
        require(given.shape == biases.shape, "the biases' shape")
        biases = _weights(given)
    w_bias, r_bias = np.split(biases[..., None], 2, axis=1)
    w, w_bias, r = (_by_unit(each, gates) for each in (w, w_bias, np.concatenate([r, r_bias], -1)))
    units = r.shape[2]

    g.assume_equal(features, w.shape[-1])
    inputs = g.matmul(x, g.const(w.reshape(-1, w.shape[-1]).T))
    inputs = g.map("add", inputs, g.const(w_bias.ravel()))
    operands = [g.reshape(inputs, (batch, times, directions, gates * units))]
    operands.append(
        g.const(
            r.reshape(directions, gates, -1, RecurrentLayout.GROUP, hidden + 1).transpose(
                0, 2, 1, 4, 3
            )
        )
    )
    for position in (5, 6) if cell == "lstm" else (5,):
        state = g.full((batch, directions, units), 0, "float32")
        if given := call.optional(position):
            state = _exactly(g, batch_first(given), (batch, directions, hidden))
            if units > hidden:
                state = g.concat(
                    [state, g.full((batch, directions, units - hidden), 0, "float32")], 2
                )
        operands.append(g.reshape(state, (batch, 1, directions, units)))
    if lengths := call.optional(4):
        operands.append(g.reshape(_exactly(g, lengths, (batch,)), (batch, 1, 1, 1)))

    shape = (batch, times + RecurrentLayout.STATES, directions, units)
    activations = _activations(call, directions)
    given_as = {"cell": cell, "hidden": hidden, "backward": backward, "activations": activations}
    result = g.slice(g.node("recurrent", operands, shape, "float32", **given_as), 3, 0, hidden)
    y = g.slice(result, 1, 0, times)
    slots = (times, times + 2) if cell == "lstm" else (times,)
    finals = (g.reshape(g.slice(result, 1, slot, 1), (batch, directions, hidden)) for slot in slots)
    return [y if is_batch_first else g.transpose(y, (1, 2, 0, 3)), *map(batch_first, finals)]


def _weights(node: Node) -> NDArray[Any]:
    if (array := node.known()) is None:
        raise NoKernel("weights that are not constant")
    return array


def _exactly(g: Graph, x: Node, shape: tuple[Any, ...]) -> Node:
    """Unlike most operators, these broadcast nothing."""
    require(x.rank == len(shape), "a state's or the lengths' rank")
    for have, want in zip(x.shape, shape, strict=True):
        g.assume_equal(have, want)
    return g.expand(x, shape)


def _by_unit(weights: NDArray[Any], gates: int) -> NDArray[Any]:
    """Directions × gates × units × depth, with zeros for the units that fill the last group."""
    apart = weights.reshape(len(weights), gates, -1, weights.shape[-1])
    return np.pad(apart, [(0, 0), (0, 0), (0, -apart.shape[2] % RecurrentLayout.GROUP), (0, 0)])


def _activations(call: Call, directions: int) -> tuple[Activation, ...]:
    default = _DEFAULT_ACTIVATIONS[call.op_type]
    names = call.attribute("activations", default * directions)
    require(len(names) == len(default) * directions, "the number of activations")
    # Only the functions that have such numbers take one from the lists.
    slopes, offsets = (iter(call.attribute(f"activation_{x}", [])) for x in ("alpha", "beta"))
    found = []
    for name in (name.decode().lower() for name in names):
        require(name in ("sigmoid", "tanh", "relu", "hardsigmoid"), f"the activation {name}")
        numbers = (next(slopes, 0.2), next(offsets, 0.5)) if name == "hardsigmoid" else (0.0, 0.0)
        found.append((name, *numbers))
    require(found == found[: len(default)] * directions, "each direction has its own activations")
    return tuple(found[: len(default)])


@infers_denotations("RNN", "GRU", "LSTM")
def _recurrent_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    if call.integer("layout"):
        batch, time, _ = expect(call, 0, [BATCH, TIME, FEATURE])
        return [batch, None, Axis(FEATURE)] if position else [batch, time, None, Axis(FEATURE)]
    time, batch, _ = expect(call, 0, [TIME, BATCH, ""])
    return [None, batch, Axis(FEATURE)] if position else [time, None, batch, Axis(FEATURE)]


@follows_rows("RNN", "GRU", "LSTM")
def _recurrent_rows(site: OutputSite) -> Flow:
    # Going forward, a step sees only earlier ones.
    step = "t" if site.node.get("direction", b"forward") == b"forward" else "."
    if site.node.get("layout"):
        return site.spelled("bt. - - - b b.. b.. -", f"b{step}.. b.. b..", ordered="t")
    return site.spelled("tb. - - - b .b. .b. -", f"{step}.b. .b. .b.", ordered="t")


@counts("RNN", "GRU", "LSTM", work=RECURRENT)
@counts("DynamicQuantizeLSTM", domain=MICROSOFT, work=RECURRENT)
def _recurrent_cost(x: Operands) -> Products:
    for weights in (x[1], x[2]):
        yield *x[0][:2], *weights


@departs("LSTM", "GRU")
def _recurrent_departure(node: TypedNode) -> str | None:
    return "refuses doubles" if node.tensor(0).elem_type == TensorProto.DOUBLE else None


define("DynamicQuantizeLSTM", domain=MICROSOFT, rows=one_scale_rows)
