"""Operators that draw random numbers."""

from onnx import TensorProto

from shoal.base.sizes import Shape, product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.operators.registry import Trait, define, lowers

_DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


@lowers(*_DRAWS)
def draw(g: Graph, call: Call) -> Node:
    like = call.optional(0)
    x = _uniform(g, call, like.shape if like else tuple(call.attribute("shape", ())))
    if "Normal" in call.op_type:
        x, scale, start = g.map("probit", x), call.attribute("scale", 1), call.attribute("mean", 0)
        return g.map("add", g.map("mul", x, scale), start)
    low, high = call.attribute("low", 0), call.attribute("high", 1)
    return g.map("add", g.map("mul", x, high - low), low)


@lowers("Bernoulli")
def bernoulli(g: Graph, call: Call) -> Node:
    return g.map("cast", g.map("lt", _uniform(g, call, call[0].shape), call[0]), dtype="float32")


def _uniform(g: Graph, call: Call, shape: Shape) -> Node:
    """Between 0 and 1, and neither. The node's own name keeps two draws from becoming one."""
    require(call.attribute("seed") is None, "a seed, which stands for ONNX Runtime's numbers")
    like = call.optional(0)
    is_float = like is None or like.dtype == "float32"
    kind = call.attribute("dtype", TensorProto.FLOAT if is_float else None)
    require(kind == TensorProto.FLOAT, "element type")
    return g.reshape(g.node("random", (), (product(shape),), "float32", name=call.result), shape)


define(*_DRAWS, "Bernoulli", "Multinomial", traits=Trait.RANDOM)
