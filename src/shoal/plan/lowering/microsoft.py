"""The operators of ONNX Runtime's own domain that its quantiser and optimiser write."""

from shoal.plan.graph import Graph, Node, require
from shoal.plan.lowering import arithmetic, layers, windows
from shoal.plan.lowering.quantised import left, requantised, whole
from shoal.plan.lowering.registry import MICROSOFT, Call, Rule, lowers
from shoal.plan.quantising import (
    Quantised,
    floats,
    matrix_product,
    quantise,
    quantise_by_range,
    with_bias,
)

_UNARY: dict[str, Rule] = {
    "QLinearSigmoid": lambda g, call: g.map("sigmoid", call[0]),
    "QLinearLeakyRelu": arithmetic.leaky_relu,
    "QLinearAveragePool": windows.average_pool,
    "QLinearGlobalAveragePool": windows.global_pool,
    "QLinearSoftmax": layers.softmax,
}


@lowers("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantise_matmul(g: Graph, call: Call) -> Node:
    b = Quantised.of(g, call[1], call[2], call.optional(3))
    return _float_product(g, quantise_by_range(g, call[0]), b, call.optional(4))


@lowers("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(g: Graph, call: Call) -> Node:
    a = left(g, call[0], call[2], call.optional(4))
    return _float_product(
        g, a, Quantised.of(g, call[1], call[3], call.optional(5)), call.optional(6)
    )


def _float_product(g: Graph, a: Quantised, b: Quantised, bias: Node | None) -> Node:
    sums = floats(g, matrix_product(g, a, b))
    y = g.map("mul", sums, g.expand(g.map("mul", a.scale, b.scale), sums.shape))
    return g.map("add", y, g.expand(bias, y.shape)) if bias else y


@lowers("QGemm", domain=MICROSOFT)
def gemm(g: Graph, call: Call) -> Node:
    a = whole(g, layers.turned(g, call[0], call.attribute("transA")), call[1], call[2])
    b = Quantised.of(g, layers.turned(g, call[3], call.attribute("transB")), call[4], call[5])
    sums = with_bias(g, matrix_product(g, a, b), call.optional(6))
    unit = g.map("mul", g.map("mul", a.scale, call.attribute("alpha", 1.0)), b.scale)
    if call.optional(7) is None:
        return g.map("mul", sums, g.expand(unit, sums.shape))
    return requantised(g, sums, unit, call[7], call[8])


@lowers("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def binary(g: Graph, call: Call) -> Node:
    op = call.op_type.removeprefix("QLinear").lower()
    return _result(g, call, g.map(op, _operand(g, call, 0), _operand(g, call, 3)), 6, call[0])


@lowers(*_UNARY, domain=MICROSOFT)
def unary(g: Graph, call: Call) -> Node:
    x, is_last = _operand(g, call, 0), call.attribute("channels_last")
    inner = call.on([g.move_axis(x, -1, 1) if is_last else x], call.attribute("opset", 13))
    y = _UNARY[call.op_type](g, inner)
    assert isinstance(y, Node)
    return _result(g, call, g.move_axis(y, 1, -1) if is_last else y, 3, call[0])


@lowers("QLinearConcat", domain=MICROSOFT)
def concat(g: Graph, call: Call) -> Node:
    require(len(call.inputs) % 3 == 2, "an input is missing")
    parts = [_operand(g, call, i) for i in range(2, len(call.inputs), 3)]
    axis, scale, zero = call.axis(parts[0].rank), g.reshape(call[0], ()), g.reshape(call[1], ())
    return g.concat([quantise(g, x, scale, zero) for x in parts], axis)


@lowers("QLinearWhere", domain=MICROSOFT)
def where(g: Graph, call: Call) -> Node:
    y = g.map("where", call[0], _operand(g, call, 1), _operand(g, call, 4))
    return _result(g, call, y, 7, call[1])


def _operand(g: Graph, call: Call, first: int) -> Node:
    """The floats that three inputs stand for: levels, a scale and perhaps a zero point."""
    return whole(g, call[first], call[first + 1], call.optional(first + 2)).value(g)


def _result(g: Graph, call: Call, y: Node, first: int, like: Node) -> Node:
    zero = call.optional(first + 1)
    return quantise(g, y, g.reshape(call[first], ()), zero and g.reshape(zero, ()), like.dtype)
