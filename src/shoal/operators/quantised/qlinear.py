"""ONNX Runtime's operators that dequantise, apply a plain operator, and quantise again."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.ir.quantising import quantise
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite, by_first_axis
from shoal.operators.elementwise.activations import leaky_relu
from shoal.operators.elementwise.broadcasting import broadcast_rows
from shoal.operators.quantised.operands import whole
from shoal.operators.reductions.softmax import softmax, softmax_rows
from shoal.operators.registry import MICROSOFT, Lowering, define, follows_rows, lowers
from shoal.operators.spatial.pooling import average_pool, global_pool

_UNARY: dict[str, Lowering] = {
    "QLinearSigmoid": lambda g, call: g.map("sigmoid", call[0]),
    "QLinearLeakyRelu": leaky_relu,
    "QLinearAveragePool": average_pool,
    "QLinearGlobalAveragePool": global_pool,
    "QLinearSoftmax": softmax,
}


@lowers("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def linear_binary(g: Graph, call: Call) -> Node:
    op = call.op_type.removeprefix("QLinear").lower()
    return _result(g, call, g.map(op, _operand(g, call, 0), _operand(g, call, 3)), 6, call[0])


@lowers(*_UNARY, domain=MICROSOFT)
def linear_unary(g: Graph, call: Call) -> Node:
    x, is_last = _operand(g, call, 0), call.attribute("channels_last")
    opset = call.attribute("opset", 13)
    # In any opset QLinearSoftmax defaults to the last axis, as Softmax does only from 13 on.
    opset = opset if "axis" in call.unread else 13
    inner = call.on([g.move_axis(x, -1, 1) if is_last else x], opset)
    y = _UNARY[call.op_type](g, inner)
    assert isinstance(y, Node)
    return _result(g, call, g.move_axis(y, 1, -1) if is_last else y, 3, call[0])


@lowers("QLinearConcat", domain=MICROSOFT)
def linear_concat(g: Graph, call: Call) -> Node:
    require(len(call.inputs) % 3 == 2, "an input is missing")
    parts = [_operand(g, call, i) for i in range(2, len(call.inputs), 3)]
    axis, scale, zero = call.axis(parts[0].rank), g.reshape(call[0], ()), g.reshape(call[1], ())
    return g.concat([quantise(g, x, scale, zero) for x in parts], axis)


@lowers("QLinearWhere", domain=MICROSOFT)
def linear_where(g: Graph, call: Call) -> Node:
    y = g.map("where", call[0], _operand(g, call, 1), _operand(g, call, 4))
    return _result(g, call, y, 7, call[1])


def _operand(g: Graph, call: Call, first: int) -> Node:
    """The floats that three inputs stand for: levels, a scale and perhaps a zero point."""
    return whole(g, call[first], call[first + 1], call.optional(first + 2)).value(g)


def _result(g: Graph, call: Call, y: Node, first: int, like: Node) -> Node:
    zero = call.optional(first + 1)
    return quantise(g, y, g.reshape(call[first], ()), zero and g.reshape(zero, ()), like.dtype)


@follows_rows("QLinearConcat", domain=MICROSOFT)
def _concat_rows(site: OutputSite) -> Flow:
    axis = site.node.axis(site.node.get("axis"), 2)
    return site.flow(site.all_but(name, [axis]) for name in site.node.inputs[2::3])


define("QLinearAdd", "QLinearMul", "QLinearWhere", domain=MICROSOFT, rows=broadcast_rows)
define("QLinearLeakyRelu", "QLinearSigmoid", domain=MICROSOFT, rows=broadcast_rows)
define("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT, rows=by_first_axis)
define("QLinearSoftmax", domain=MICROSOFT, rows=softmax_rows)
