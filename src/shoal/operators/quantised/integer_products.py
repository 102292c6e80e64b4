"""Matrix products of bytes."""

from dataclasses import replace

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node
from shoal.ir.quantising import Quantised, floats, matrix_product, quantise_by_range, with_bias
from shoal.model.costs import PRODUCTS
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite
from shoal.operators.products.matmul import (
    gemm_cost,
    matmul_axes,
    matmul_cost,
    matmul_cuts,
    matmul_shapes,
    product_words,
    turned,
)
from shoal.operators.quantised.conversions import one_scale_rows
from shoal.operators.quantised.operands import left, requantised, whole
from shoal.operators.registry import MICROSOFT, Trait, define, follows_rows, lowers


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
    return float_product(g, quantise_by_range(g, call[0]), b, call.optional(4))


@lowers("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(g: Graph, call: Call) -> Node:
    a = left(g, call[0], call[2], call.optional(4))
    return float_product(
        g, a, Quantised.of(g, call[1], call[3], call.optional(5)), call.optional(6)
    )


def float_product(g: Graph, a: Quantised, b: Quantised, bias: Node | None) -> Node:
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


def _require_scalars(site: OutputSite, *places: int) -> None:
    """Scales for each row of a product would have to move with those rows."""
    shapes = (site.node.shape(place) for place in places if site.node.has(place))
    if any(size != 1 for shape in shapes for size in shape):
        raise NoRule


def _per_column(site: OutputSite, place: int) -> str:
    rank = len(site.node.shape(place)) if site.node.has(place) else 0
    return ("-", "+n", "*.n")[min(rank, 2)]


@follows_rows("MatMulInteger")
def _integer_product_rows(site: OutputSite) -> Flow:
    _require_scalars(site, 2)
    left, right, result = product_words(site, 1)
    return site.spelled(f"{left} {right} - {_per_column(site, 3)}", result)


@follows_rows("MatMulIntegerToFloat", domain=MICROSOFT)
def _scaled_integer_product_rows(site: OutputSite) -> Flow:
    _require_scalars(site, 2, 4)
    left, right, result = product_words(site, 1)
    scale, zero, bias = (_per_column(site, place) for place in (3, 5, 6))
    return site.spelled(f"{left} {right} - {scale} - {zero} {bias}", result)


@follows_rows("QLinearMatMul")
@follows_rows("QGemm", domain=MICROSOFT)
def _linear_product_rows(site: OutputSite) -> Flow:
    has_bias = site.node.op != "QLinearMatMul"
    _require_scalars(site, 1, 2, *((7, 8) if has_bias else (6, 7)))
    left, right, result = product_words(site, 3)
    scale, zero = _per_column(site, 4), _per_column(site, 5)
    flow = site.spelled(f"{left} - - {right} {scale} {zero} - - -", result)
    added = [site.broadcast(6)] if has_bias and site.node.has(6) else []
    return replace(flow, operands=[*flow.operands, *added])


for _domain, _names in {
    "": ("MatMulInteger", "QLinearMatMul"),
    MICROSOFT: ("DynamicQuantizeMatMul", "MatMulIntegerToFloat"),
}.items():
    define(*_names, domain=_domain, shapes=matmul_shapes, denotations=matmul_axes)
    define(*_names, domain=_domain, cost=matmul_cost, work=PRODUCTS, traits=Trait.HEAVY)
define("QGemm", domain=MICROSOFT, cost=gemm_cost, work=PRODUCTS, traits=Trait.HEAVY)
define("MatMulInteger", sharding=matmul_cuts)
define("DynamicQuantizeMatMul", domain=MICROSOFT, rows=one_scale_rows)
