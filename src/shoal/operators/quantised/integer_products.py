"""Matrix products of bytes."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node
from shoal.ir.quantising import Quantised, floats, matrix_product, quantise_by_range, with_bias
from shoal.operators.products.matmul import turned
from shoal.operators.quantised.operands import left, requantised, whole
from shoal.operators.registry import MICROSOFT, lowers


@lowers("MatMulInteger")
def matmul_integer(g: Graph, call: Call) -> Node:
    a, b = (
        left(g, call[0], None, call.optional(2)),
        Quantised.of(g, call[1], None, call.optional(3)),
    )
    return g.map("cast", matrix_product(g, a, b), dtype="int32")


@lowers("QLinearMatMul")
def linear_matmul(g: Graph, call: Call) -> Node:
    a, b = left(g, call[0], call[1], call[2]), Quantised.of(g, call[3], call[4], call[5])
    sums = floats(g, matrix_product(g, a, b))
    return requantised(g, sums, g.map("mul", a.scale, b.scale), call[6], call[7])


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
def linear_gemm(g: Graph, call: Call) -> Node:
    a = whole(g, turned(g, call[0], call.attribute("transA")), call[1], call[2])
    b = Quantised.of(g, turned(g, call[3], call.attribute("transB")), call[4], call[5])
    sums = with_bias(g, matrix_product(g, a, b), call.optional(6))
    unit = g.map("mul", g.map("mul", a.scale, call.attribute("alpha", 1.0)), b.scale)
    if call.optional(7) is None:
        return g.map("mul", sums, g.expand(unit, sums.shape))
    return requantised(g, sums, unit, call[7], call[8])
