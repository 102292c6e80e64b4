"""Normalisations."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.operators.movement.reshape import flatten_from
from shoal.operators.registry import lowers


@lowers("BatchNormalization")
def batch_normalization(g: Graph, call: Call) -> Node:
    x = call[0]
    call.attribute("momentum")
    require(not call.attribute("training_mode") and call.attribute("spatial", 1), "training mode")
    require(x.dtype == "float32" and x.rank >= 2, "element type or rank")
    gain, bias, mean, variance = (_by_channel(g, call[i], x) for i in range(1, 5))
    deviation = g.map("sqrt", g.map("add", variance, call.attribute("epsilon", 1e-5)))
    scale = g.map("div", gain, deviation)
    return g.map("add", g.map("mul", x, scale), g.map("sub", bias, g.map("mul", mean, scale)))


@lowers("InstanceNormalization")
def instance_normalization(g: Graph, call: Call) -> Node:
    x = call[0]
    require(x.dtype == "float32" and x.rank > 2, "element type or rank")
    epsilon = call.attribute("epsilon", 1e-5)
    y = g.reshape(g.along("norm", flatten_from(g, x, 2), -1, center=True, epsilon=epsilon), x.shape)
    return g.map("add", g.map("mul", y, _by_channel(g, call[1], x)), _by_channel(g, call[2], x))


def _by_channel(g: Graph, values: Node, x: Node) -> Node:
    require(values.rank == 1, "not one number for each channel")
    g.assume_equal(values.shape[0], x.shape[1])
    return g.reshape(values, (*values.shape, *[1] * (x.rank - 2)))


@lowers("LayerNormalization", "RMSNormalization")
def normalization(g: Graph, call: Call) -> Node:
    x, bias = call[0], call.optional(2)
    require(call.attribute("stash_type", 1) == 1 and x.dtype == "float32", "element type")
    rows = flatten_from(g, x, call.axis(x.rank, -1))
    center, epsilon = call.op_type == "LayerNormalization", call.attribute("epsilon", 1e-5)
    y = g.reshape(g.along("norm", rows, -1, center=center, epsilon=epsilon), x.shape)
    y = g.map("mul", y, g.expand(call[1], x.shape))
    return g.map("add", y, g.expand(bias, x.shape)) if bias else y
