"""MatMul and Gemm."""

from dataclasses import replace

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.ir.quantising import activation_behind, flat, matrix_product, rescaled, weights_behind
from shoal.operators.registry import lowers


@lowers("MatMul")
def matmul(g: Graph, call: Call) -> Node:
    a, b = call[0], call[1]
    require(a.dtype == "float32", "element type")
    if y := _on_integers(g, a, b):
        return y
    y = g.matmul(
        g.reshape(a, (1, *a.shape)) if a.rank == 1 else a,
        g.reshape(b, (*b.shape, 1)) if b.rank == 1 else b,
    )
    rows, columns = y.shape[-2:-1] * (a.rank > 1), y.shape[-1:] * (b.rank > 1)
    return g.reshape(y, y.shape[:-2] + rows + columns)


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
