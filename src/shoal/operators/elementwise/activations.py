"""Activation functions."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import helper

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.model.inference.shapes import same_shape
from shoal.model.rows import bounds as b
from shoal.model.rows.bounds import Bounds
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import increasing, of_first, spelled
from shoal.operators.elementwise.broadcasting import (
    broadcast_rows,
    define_broadcasting,
    define_unary,
    same_name,
)
from shoal.operators.registry import MICROSOFT, Trait, define, lowers, of

# The activations that ONNX Runtime fuses into products, and the attributes of each in order.
_FUSED: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}


@lowers("Relu")
def relu(g: Graph, call: Call) -> Node:
    return g.map("max", 0, call[0])  # In this order −0 stays −0, as in ONNX Runtime.


@lowers("LeakyRelu")
def leaky_relu(g: Graph, call: Call) -> Node:
    x = call[0]
    return g.map("where", g.map("lt", x, 0), g.map("mul", x, call.attribute("alpha", 0.01)), x)


@lowers("PRelu")
def parametric_relu(g: Graph, call: Call) -> Node:
    x = call[0]
    return g.map("where", g.map("lt", x, 0), g.map("mul", x, g.expand(call[1], x.shape)), x)


@lowers("Elu", "Selu")
def exponential_unit(g: Graph, call: Call) -> Node:
    x, is_scaled = call[0], call.op_type == "Selu"
    alpha = call.attribute("alpha", 1.67326319217681884765625 if is_scaled else 1.0)
    y = g.map("where", g.map("lt", x, 0), g.map("mul", g.map("expm1", x), alpha), x)
    return g.map("mul", y, call.attribute("gamma", 1.05070102214813232421875)) if is_scaled else y


@lowers("Celu")
def continuous_exponential_unit(g: Graph, call: Call) -> Node:
    x, alpha = call[0], call.attribute("alpha", 1.0)
    below = g.map("mul", g.map("expm1", g.map("div", x, alpha)), alpha)
    return g.map("where", g.map("lt", x, 0), below, x)


@lowers("Softsign")
def softsign(g: Graph, call: Call) -> Node:
    return g.map("div", call[0], g.map("add", g.map("abs", call[0]), 1))


@lowers("Mish")
def mish(g: Graph, call: Call) -> Node:
    return g.map("mul", call[0], g.map("tanh", g.map("softplus", call[0])))


@lowers("ThresholdedRelu")
def thresholded_relu(g: Graph, call: Call) -> Node:
    return g.map("where", g.map("lt", call.attribute("alpha", 1.0), call[0]), call[0], 0)


@lowers("HardSigmoid", "HardSwish")
def hard_sigmoid(g: Graph, call: Call) -> Node:
    x, is_gate = call[0], call.op_type == "HardSwish"
    slope, offset = call.attribute("alpha", 1 / 6 if is_gate else 0.2), call.attribute("beta", 0.5)
    line = g.map("min", 1, g.map("max", 0, g.map("add", g.map("mul", x, slope), offset)))
    return g.map("mul", x, line) if is_gate else line


@lowers("Gelu")
def gelu(g: Graph, call: Call) -> Node:
    return g.map("gelu_tanh" if call.attribute("approximate") == "tanh" else "gelu", call[0])


@lowers("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu_with_bias(g: Graph, call: Call) -> Node:
    x, bias = call[0], call.optional(1)
    require(x.dtype == "float32", "element type")
    x = g.map("add", x, g.expand(bias, x.shape)) if bias else x
    return g.map("gelu_tanh" if call.op_type == "FastGelu" else "gelu", x)


@lowers("QuickGelu", domain=MICROSOFT)
def quick_gelu(g: Graph, call: Call) -> Node:
    require(call[0].dtype == "float32", "element type")
    gate = g.map("sigmoid", g.map("mul", call[0], call.attribute("alpha", 1.702)))
    return g.map("mul", call[0], gate)


@lowers("Swish")
def swish(g: Graph, call: Call) -> Node:
    gate = g.map("sigmoid", g.map("mul", call[0], call.attribute("alpha", 1.0)))
    return g.map("mul", call[0], gate)


@lowers("Clip")
def clip(g: Graph, call: Call) -> Node:
    x = call[0]
    limits = np.finfo(x.dtype) if x.dtype.startswith("float") else np.iinfo(x.dtype)
    low = call.optional(1) or g.const(call.attribute("min", limits.min), x.dtype)
    high = call.optional(2) or g.const(call.attribute("max", limits.max), x.dtype)
    low, high = g.reshape(low, ()), g.reshape(high, ())
    # Unlike Min and Max, Clip ignores a bound that is NaN.
    x = g.map("where", g.map("lt", x, low), low, x)
    return g.map("where", g.map("lt", high, x), high, x)


def activated(g: Graph, x: Node, name: str | None, parameters: Sequence[float]) -> Node:
    """After the activation, if any, that one of ONNX Runtime's fused operators names."""
    if not name:
        return x
    require(name in _FUSED and len(_FUSED[name]) == len(parameters), f"the activation {name}")
    node = helper.make_node(name, [], [])
    node.attribute.extend(map(helper.make_attribute, _FUSED[name], parameters))
    lowering = of(node).lowering
    assert lowering
    y = lowering(g, Call(node, [x], 1, {}))
    assert isinstance(y, Node)
    return y


def _clip_bounds(flow: Flow, values: Sequence[Bounds]) -> Bounds:
    node, limits = flow.node, iter(values[1:])
    low = next(limits) if node.has(1) else b.exactly(node.get("min", -math.inf))
    high = next(limits) if node.has(2) else b.exactly(node.get("max", math.inf))
    return b.smaller(b.larger(values[0], low), high)


define_unary("Sigmoid", lowering=same_name, bounds=increasing(lambda x: 1 / (1 + np.exp(-x))))
define_unary("Relu", bounds=of_first(lambda x: b.larger(x, b.ZERO)))
define_unary("Clip", bounds=_clip_bounds)
define_unary("LeakyRelu", "HardSigmoid", "HardSwish", "Gelu", "Swish")
define_unary("Celu", "Elu", "Mish", "Selu", "Softsign")
define_unary("Softplus", lowering=same_name)
define_unary("Shrink", "ThresholdedRelu", traits=Trait.MAGNIFIES_ROUNDING)
define_broadcasting("PRelu")
define("GeGLU", shapes=same_shape, rows=broadcast_rows)
define("SwiGLU", rows=broadcast_rows)
define("BiasGelu", "FastGelu", "Gelu", "QuickGelu", domain=MICROSOFT, rows=broadcast_rows)
define("BiasSplitGelu", domain=MICROSOFT, rows=spelled("*. -", "*."))
