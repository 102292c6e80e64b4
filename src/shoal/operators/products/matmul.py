"""MatMul and Gemm."""

from dataclasses import replace

from shoal.base import sizes
from shoal.base.sizes import Size, at_most
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.ir.quantising import activation_behind, flat, matrix_product, rescaled, weights_behind
from shoal.model.costs import PRODUCTS, Operands, Products
from shoal.model.inference.denotations import OutputAxes
from shoal.model.inference.dimensions import bounded_product
from shoal.model.inference.facts import FIX_SHAPES, Fact, Shape, ShapeCall
from shoal.model.inference.shapes import broadcast, stretch
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist
from shoal.model.spelling import Occurrence, Summed
from shoal.operators.elementwise.activations import activated
from shoal.operators.registry import (
    MICROSOFT,
    Trait,
    counts,
    define,
    follows_rows,
    infers_denotations,
    infers_shapes,
    lowers,
    shards,
)

_FEW_COLUMNS = 4


@lowers("MatMul")
def matmul(g: Graph, call: Call) -> Node:
    a, b = call[0], call[1]
    if a.dtype == "float64":
        return _of_doubles(g, a, b)
    require(a.dtype == "float32", "element type")
    if y := _on_integers(g, a, b):
        return y
    y = multiplied(
        g,
        g.reshape(a, (1, *a.shape)) if a.rank == 1 else a,
        g.reshape(b, (*b.shape, 1)) if b.rank == 1 else b,
    )
    rows = y.shape[-2:-1] if a.rank > 1 else ()
    columns = y.shape[-1:] if b.rank > 1 else ()
    return g.reshape(y, y.shape[:-2] + rows + columns)


@lowers("FusedMatMul", domain=MICROSOFT, traits=Trait.HEAVY | Trait.HIDES_ROUNDING)
def fused_matmul(g: Graph, call: Call) -> Node:
    operands = []
    for name, x in zip("AB", call.all(), strict=True):
        require(x.rank > 1 and x.dtype == "float32", "element type or rank")
        x = g.move_axis(x, 0, -2) if call.attribute(f"transBatch{name}") else x
        operands.append(g.move_axis(x, -1, -2) if call.attribute(f"trans{name}") else x)
    return g.map("mul", g.matmul(*operands), call.attribute("alpha", 1.0))


@lowers("Gemm")
def gemm(g: Graph, call: Call) -> Node:
    a, is_turned = turned(g, call[0], call.attribute("transA")), call.attribute("transB")
    alpha, beta, c = call.attribute("alpha", 1.0), call.attribute("beta", 1.0), call.optional(2)
    require(alpha != 0, "alpha is 0")
    require(a.dtype == "float32", "element type")
    if alpha == beta == 1 and (y := _on_integers(g, a, call[1], is_turned, c)):
        return y
    y = _on_integers(g, a, call[1], is_turned) or g.matmul(a, turned(g, call[1], is_turned))
    y = y if alpha == 1 else g.map("mul", y, alpha)
    if c is None or beta == 0:
        return y
    return g.map("add", y, g.expand(c if beta == 1 else g.map("mul", c, beta), y.shape))


@lowers("FusedGemm", domain=MICROSOFT, traits=Trait.HEAVY | Trait.HIDES_ROUNDING)
def fused_gemm(g: Graph, call: Call) -> Node:
    given = (call.attribute(f"activation_{name}") for name in ("alpha", "beta"))
    parameters = [x for x in given if x is not None]
    return activated(g, gemm(g, call), call.attribute("activation"), parameters)


def multiplied(g: Graph, a: Node, b: Node) -> Node:
    """One column from the data would leave most of a tile idle, so it takes sums of products."""
    if b.shape[-1] != 1 or b.array is not None or not a.dtype == b.dtype == "float32":
        return g.matmul(a, b)
    g.assume_equal(a.shape[-1], b.shape[-2])
    if _lies_in_rows(a):
        terms = g.map("mul", a, g.move_axis(b, -1, -2))
        return g.reduce("sum", terms, terms.rank - 1)
    if _lies_in_rows(a_turned := g.move_axis(a, -1, -2)):
        terms = g.map("mul", a_turned, b)
        return g.move_axis(g.reduce("sum", terms, terms.rank - 2), -1, -2)
    return g.matmul(a, b)


def _lies_in_rows(x: Node) -> bool:
    """Whether no transpose has moved its last axis since it was computed or given."""
    while x.op != "matmul" and x.inputs:
        if x.op == "transpose" and x.attributes["perm"][-1] != x.rank - 1:
            return False
        x = x.inputs[0]
    return True


def _of_doubles(g: Graph, a: Node, b: Node) -> Node:
    """As sums of products, which keep up with a tiled kernel only for a linear model's columns."""
    require(
        a.rank == b.rank == 2 and at_most(b.shape[1], _FEW_COLUMNS), "a large product of doubles"
    )
    g.assume_equal(a.shape[1], b.shape[0])
    terms = g.map("mul", g.reshape(a, (a.shape[0], 1, a.shape[1])), turned(g, b, True))
    return g.reshape(g.reduce("sum", terms, 2), (a.shape[0], b.shape[1]))


def turned(g: Graph, matrix: Node, is_turned: object) -> Node:
    return g.transpose(matrix, (1, 0) if is_turned else (0, 1))


def _on_integers(
    g: Graph, a: Node, b: Node, is_turned: object = False, bias: Node | None = None
) -> Node | None:
    """a @ b + bias, if both were dequantised in a way that leaves whole sums of integers."""
    if a.rank < 2 or b.rank != 2:
        return None
    x, w = activation_behind(g, a), weights_behind(b, 0 if is_turned else 1)
    if x is None or w is None:
        return None
    w = replace(w, levels=turned(g, w.levels, is_turned), zero=flat(g, w.zero))
    return rescaled(g, matrix_product(g, x, w), x, w, bias)


def _columns(call: ShapeCall, a: Shape, b: Shape, position: int) -> Size:
    """Of the product of two matrices."""
    call.same(a[-1], b[-2], "the inner sizes of {} and {} must be equal", 0, position)
    # If the second is only the wrong way round, its last size would mislead the nodes that follow.
    return sizes.unknown() if call.faults and a[-1] == b[-1] else b[-1]


@infers_shapes("MatMul")
def matmul_shapes(call: ShapeCall) -> Fact:
    position = 3 if call.proto.op_type == "QLinearMatMul" else 1
    a, b = call.shape(0), call.shape(position)
    if not a or not b:
        raise call.invalid(f"{call.named(position if a else 0)} is a scalar, not a matrix")
    columns = _columns(call, a, b if len(b) > 1 else (*b, 1), position)
    operands = f"the leading axes of {call.proto.input[0]!r} and {call.proto.input[position]!r}"
    stack = broadcast(call, [a[:-2], b[:-2]], operands)
    return Fact(stack + a[-2:-1] + ((columns,) if len(b) > 1 else ()))


@infers_shapes("Gemm")
@infers_shapes("FusedGemm", domain=MICROSOFT)
def _gemm_shapes(call: ShapeCall) -> Fact:
    # From version 29 the first may have any rank, as in MatMul.
    is_free = call.version >= 29
    shapes = []
    for position, flag in enumerate(("transA", "transB")):
        own = call.shape(0) if is_free and not position else call.input(position).shape
        if own is not None and len(own) != 2 and (position or not is_free or not own):
            raise call.invalid(f"{call.named(position)} has rank {len(own)}, not 2", FIX_SHAPES)
        own = own or (sizes.unknown(), sizes.unknown())
        shapes.append(own[:-2] + own[-2:][:: -1 if call.integer(flag) else 1])
    a, b = shapes
    shape = (*a[:-1], _columns(call, a, b, 1))
    stretch(call, 2, shape)
    return Fact(shape)


@infers_denotations("MatMul")
def matmul_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    a, b = call.input(0).axes, call.input(3 if call.proto.op_type == "QLinearMatMul" else 1).axes
    if len(a) < 2 or len(b) < 2:
        return ()
    # The columns of a weight are new axes, however often that weight is used.
    columns = b[-1] if b[-1].denotation or len(b) > 2 else None
    return [*(a if len(a) >= len(b) else b)[:-2], a[-2], columns]


@infers_denotations("Gemm")
@infers_denotations("FusedGemm", domain=MICROSOFT)
def _gemm_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    axes = call.input(0).axes
    return [axes[1 if call.integer("transA") else 0], None] if len(axes) == 2 else ()


@infers_shapes("GroupedMatMul")
def _grouped_shapes(call: ShapeCall) -> Fact:
    weights = call.shape(1)
    return Fact(call.shape(2) + (weights[1:2] if call.integer("transB") else weights[2:]))


def product_words(site: OutputSite, second: int) -> tuple[str, str, str]:
    node = site.node
    left = "k" if len(node.shape(0)) == 1 else "*km" if node.get("transA") else "*mk"
    right = "k" if len(node.shape(second)) == 1 else "*nk" if node.get("transB") else "*kn"
    return left, right, "*" + "".join(letter for letter in "mn" if letter in left + right)


@follows_rows("MatMul", "Gemm")
@follows_rows("FusedGemm", "FusedMatMul", domain=MICROSOFT)
def _product_rows(site: OutputSite) -> Flow:
    if site.node.get("transBatchA") or site.node.get("transBatchB"):
        raise NoRule
    left, right, result = product_words(site, 1)
    flow = site.spelled(f"{left} {right} -", result)
    added = [site.broadcast(2)] if site.node.has(2) else []
    return replace(flow, operands=[*flow.operands[:2], *added])


@counts("MatMul", "GroupedMatMul", work=PRODUCTS)
def matmul_cost(x: Operands) -> Products:
    yield *x.result, x[0][-1]


@counts("Gemm", work=PRODUCTS)
@counts("FusedGemm", domain=MICROSOFT, work=PRODUCTS)
def gemm_cost(x: Operands) -> Products:
    yield *x[0], x.result[-1]


@counts("FusedMatMul", domain=MICROSOFT, work=PRODUCTS)
def _fused_matmul_cost(x: Operands) -> Products:
    rows = 0 if x.attribute("transBatchA").i else -2
    yield *x.result, x[0][rows if x.attribute("transA").i else -1]


@shards("MatMul")
def matmul_cuts(site: ShardSite, cut: Cut) -> Takes:
    ranks = len(site.shape(0)), len(site.shape(1))
    insist(min(ranks) > 1 or ranks == (1, 2))
    from_end = len(site.result) - cut.axis
    left = None if from_end == 1 else site.broadcast(0, cut)
    right = None if from_end == 2 else site.broadcast(1, cut)
    # Zero points: one for all, or one for each column.
    insist(not site.has(2) or bounded_product(site.shape(2)) == 1)
    return [left, right, None, site.broadcast(3, cut)]


@shards("Gemm")
def _gemm_cuts(site: ShardSite, cut: Cut) -> Takes:
    is_turned = site.node.get("transB" if cut.axis else "transA")
    operand = replace(cut, axis=1 - cut.axis) if is_turned else cut
    return [*([None, operand] if cut.axis else [operand, None]), site.broadcast(2, cut)]


def _product_sums(use: Occurrence) -> Summed:
    return use.node.inputs[0], [0 if use.get("transA", 0) else -1]


define("MatMul", "Gemm", summed=_product_sums)
define("MatMul", "Gemm", traits=Trait.HEAVY | Trait.HIDES_ROUNDING | Trait.LONG_SUM)
define("MatMul", traits=Trait.IN_EVERY_LAYER)
