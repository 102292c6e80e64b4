"""Tensors that are made from attributes or from sizes."""

from typing import Any

import numpy as np

from shoal.base.sizes import product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, is_static, require, static
from shoal.operators.movement.reshape import as_shape
from shoal.operators.registry import lowers


def constant(g: Graph, array: Any) -> Node:
    require(array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1, "element type")
    return g.const(array)


@lowers("Constant")
def literal(g: Graph, call: Call) -> Node:
    for kind, dtype in (("float", "float32"), ("int", "int64")):
        for name in (f"value_{kind}", f"value_{kind}s"):
            if name in call.unread:
                return g.const(call.attribute(name), dtype)
    require("value" in call.unread, "element type")
    return constant(g, call.attribute("value"))


@lowers("ConstantOfShape")
def filled(g: Graph, call: Call) -> Node:
    value = constant(g, call.attribute("value", np.zeros(1, "float32")))
    return g.expand(g.reshape(value, ()), as_shape(g, call.sizes(0) or []))


@lowers("Shape")
def shape(g: Graph, call: Call) -> Node:
    dims = call[0].shape[call.attribute("start") : call.attribute("end")]
    return g.const(np.array(dims, object))


@lowers("Size")
def size(g: Graph, call: Call) -> Node:
    return g.const(np.array(product(call[0].shape), object))


@lowers("Range")
def count_up(g: Graph, call: Call) -> Node:
    call.attribute("stash_type")
    (start,), (limit,), (step,) = (call.sizes(position) or [] for position in range(3))
    if is_static([start, limit, step]):
        require(step != 0, "a step of 0")
        numbers = range(*static([start, limit, step]))
        require(not numbers[2**24 :], "a huge constant")
        # NumPy would work the length out in floats.
        return g.const(np.arange(len(numbers)) * numbers.step + numbers.start, call[0].dtype)
    require(step == 1, "a symbolic range with a step")
    line = g.map("cast", g.iota(as_shape(g, [limit - start]), 0), dtype=call[0].dtype)
    return line if start == 0 else g.map("add", line, g.reshape(call[0], ()))
