"""Recognises norms, GELU, softmax and rotations by what they compute, in any order of steps.

Attention needs no pattern: once these have run, `fusion` finds a product, a softmax and a
product with any elementwise work between them.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from shoal.ir.graph import VIEWS, Graph, Node, has_weights, unrepeated
from shoal.ir.walks import in_order, rewrite

# A polynomial in x and in one function of x: {(power of x, power of the function): coefficient}.
Terms = dict[tuple[int, int], float]

_TANH_SCALE = math.sqrt(2 / math.pi)
_GELU_OF = {
    "erf": ("gelu", {(1, 0): math.sqrt(0.5)}),
    "tanh": ("gelu_tanh", {(1, 0): _TANH_SCALE, (3, 0): _TANH_SCALE * 0.044715}),
}
_ARITHMETIC = ("add", "mul", "div")
_ON_SCORES = VIEWS | {*_ARITHMETIC, "sub", "min", "max", "where", "tanh", "cast", "halve"}
_LONGEST_SPELLING = 6


def recognise(g: Graph, outputs: Sequence[Node]) -> list[Node]:
    scores = _scores(outputs)

    def visit(old: Node, inputs: list[Node]) -> Node:
        node = g.rebuild(old, inputs)
        if node.dtype == "float64":  # What the rules find has kernels only for float32.
            return node
        rules = _RULES + _RULES_FOR_SCORES if old in scores else _RULES
        return next(filter(None, (rule(g, node) for rule in rules)), node)

    return rewrite(outputs, visit)


def share_heads(g: Graph, outputs: Sequence[Node]) -> list[Node]:
    """Where keys or values are repeated for a group of heads, splits the heads into their groups.

    The repetition is then a stride of 0, where merging it with the heads' axis would be a copy.
    """

    def visit(old: Node, inputs: list[Node]) -> Node:
        node = g.rebuild(old, inputs)
        if node.op != "matmul" or inputs[1].op != "reshape":
            return node
        a, grouped = inputs[0], inputs[1].inputs[0]
        source = grouped.inputs[0] if grouped.op == "transpose" else grouped
        if source.op != "expand" or grouped.shape[-2:] != inputs[1].shape[-2:]:
            return node
        a = g.reshape(a, (*grouped.shape[:-2], *a.shape[-2:]))
        return g.reshape(g.matmul(a, grouped), node.shape)

    return rewrite(outputs, visit)


def _scores(outputs: Sequence[Node]) -> set[Node]:
    """What goes into a softmax, in any spelling."""
    found: set[Node] = set()
    for node in reversed(in_order(outputs)):
        if node.op in ("softmax", "exp") or (node in found and node.op in _ON_SCORES):
            found.update(node.inputs)
    return found


def _norm(g: Graph, node: Node) -> Node | None:
    """x / sqrt(mean(x²) + epsilon), which is a layer norm if x has had its mean taken off."""
    for x, radicand in _over_square_root(node):
        for mean_square, epsilon in _with_number(radicand, "add"):
            square = _averaged(mean_square)
            if square and square.op == "mul" and square.inputs == (x, x):
                center = x.op == "sub" and _averaged(unrepeated(x.inputs[1])) is x.inputs[0]
                source = x.inputs[0] if center else x
                return g.along("norm", source, -1, center=center, epsilon=epsilon)
    return None


def _over_square_root(node: Node) -> Iterator[tuple[Node, Node]]:
    """The ways to read `node` as a / sqrt(b)."""
    if node.op == "div" and (b := _power_of(unrepeated(node.inputs[1]), 0.5)):
        yield node.inputs[0], b
    if node.op == "mul":
        for a, factor in (node.inputs, node.inputs[::-1]):
            if b := _power_of(unrepeated(factor), -0.5):
                yield a, b


def _power_of(node: Node, exponent: float) -> Node | None:
    if node.op == "div" and node.inputs[0].scalar() == 1:
        node, exponent = node.inputs[1], -exponent
    if node.op == "pow" and node.inputs[1].scalar() == exponent:
        return node.inputs[0]
    return node.inputs[0] if node.op == "sqrt" and exponent == 0.5 else None


def _averaged(node: Node) -> Node | None:
    """What `node` is the mean of, along the last axis."""
    for total, factor in _scaled(node):
        x = _reduced(total, "sum")
        if (
            x
            and isinstance(x.shape[-1], int)
            and math.isclose(factor * x.shape[-1], 1, rel_tol=1e-6)
        ):
            return x
    return None


def _softmax(g: Graph, node: Node) -> Node | None:
    """exp(x − max x) / sum(exp(x − max x))."""
    if node.op != "div" or node.inputs[0].op != "exp":
        return None
    power, total = node.inputs
    shifted = power.inputs[0]
    if shifted.op == "sub" and _reduced(unrepeated(total), "sum") is power:
        x, peak = shifted.inputs
        if _reduced(unrepeated(peak), "max") is x:
            return g.along("softmax", x, -1, zeros="never")
    return None


def _softmax_without_nan(g: Graph, node: Node) -> Node | None:
    """where(isnan(p), 0, p), which is how PyTorch gives a fully masked row no weights."""
    if node.op == "where":
        test, zero, p = node.inputs
        if (test.op, test.inputs, zero.scalar(), p.op) == ("isnan", (p,), 0, "softmax"):
            return g.along("softmax", p.inputs[0], -1, zeros="nan")
    return None


def _scale_after_product(g: Graph, node: Node) -> Node | None:
    """(q·s) @ (k·t) = (q @ k)·st, which leaves q and k as views that need no copy."""
    if node.op != "matmul" or has_weights(node):
        return None
    (a, s), (b, t) = (_mildly_scaled(g, x) for x in node.inputs)
    return None if (s, t) == (1, 1) else g.map("mul", g.matmul(a, b), s * t)


def _scale_without_division(g: Graph, node: Node) -> Node | None:
    """A division costs as much as the rest of a softmax."""
    if node.op == "div" and node.inputs[0].op == "matmul":
        x, factor = _mildly_scaled(g, node)
        return None if x is node else g.map("mul", x, factor)
    return None


def _mildly_scaled(g: Graph, node: Node) -> tuple[Node, float]:
    if node.op in ("transpose", "expand"):
        x, factor = _mildly_scaled(g, node.inputs[0])
        return g.rebuild(node, [x]), factor
    # A factor far from 1 may be there to keep the product from overflowing.
    return next(((x, s) for x, s in _scaled(node) if 2**-6 <= s <= 1), (node, 1))


def _rotation(g: Graph, node: Node) -> Node | None:
    """a + concat(−second half of x, first half of x)·b, as exporters spell rotary embeddings.

    With an axis for the halves their swap is a view, so it all takes one pass.
    """
    for a, product in (node.inputs, node.inputs[::-1]) if node.op == "add" else ():
        for turned, b in (product.inputs, product.inputs[::-1]) if product.op == "mul" else ():
            if x := _with_halves_swapped(g, turned):
                shape = (*x.shape[:-1], 2, turned.inputs[0].shape[-1])
                swapped = g.slice(g.reshape(x, shape), x.rank - 1, 1, 2, -1)
                signed = g.map("mul", swapped, g.const([[-1], [1]], x.dtype))
                across = g.map("mul", signed, g.reshape(b, shape))
                return g.reshape(g.map("add", g.reshape(a, shape), across), node.shape)
    return None


def _with_halves_swapped(g: Graph, node: Node) -> Node | None:
    if node.op != "concat" or [part.op for part in node.inputs] != ["neg", "slice"]:
        return None
    second, first = node.inputs[0].inputs[0], node.inputs[1]
    x, last, half = first.inputs[0], node.rank - 1, first.shape[-1]
    if (node.shape, node.attributes["axis"], 2 * half) != (x.shape, last, x.shape[-1]):
        return None
    halves = g.slice(x, last, 0, half), g.slice(x, last, half, half)
    return x if (first, second) == halves else None


def _requantise(g: Graph, node: Node) -> Node | None:
    """Integer sums go to the next layer's bytes by one factor, as in QLinearConv."""
    if node.op != "quantise" or node.inputs[0].op != "rescale":
        return None
    (sums, unit), (scale, zero) = node.inputs[0].inputs, node.inputs[1:]
    scaled = g.map("mul", sums, g.map("div", unit, scale))
    return g.map("quantise", scaled, 1, zero, dtype=node.dtype)


def _gelu(g: Graph, node: Node) -> Node | None:
    """x/2 + x·f(p(x))/2, multiplied out, for erf or tanh and their own polynomials p."""
    if node.op not in _ARITHMETIC:
        return None
    for function in _beneath(node):
        if function.op in _GELU_OF:
            op, argument = _GELU_OF[function.op]
            for x in _beneath(function.inputs[0]):
                inner, outer = (_terms(y, x, function) for y in (function.inputs[0], node))
                if _close(inner, argument) and _close(outer, {(1, 0): 0.5, (1, 1): 0.5}):
                    return g.map(op, x)
    return None


def _beneath(node: Node) -> list[Node]:
    """The node, and those a few steps of arithmetic below it."""
    found, level = {node: None}, [node]
    for _ in range(_LONGEST_SPELLING):
        level = [x for y in level if y.op in _ARITHMETIC for x in y.inputs if x not in found]
        found |= dict.fromkeys(level)
    return list(found)


def _terms(node: Node, x: Node, function: Node, depth: int = _LONGEST_SPELLING) -> Terms | None:
    if node in (x, function):
        return {(1, 0) if node is x else (0, 1): 1.0}
    if isinstance(node.scalar(), float):
        return {(0, 0): node.scalar()}
    if node.op not in _ARITHMETIC or depth == 0:
        return None
    left, right = (_terms(y, x, function, depth - 1) for y in node.inputs)
    if left is None or right is None:
        return None
    if node.op == "add":
        return {key: left.get(key, 0) + right.get(key, 0) for key in left | right}
    if node.op == "div":
        if list(right) != [(0, 0)] or right[0, 0] == 0:
            return None
        right = {(0, 0): 1 / right[0, 0]}
    result: Terms = {}
    for (i, j), a in left.items():
        for (m, n), b in right.items():
            result[i + m, j + n] = result.get((i + m, j + n), 0) + a * b
    return result


def _close(terms: Terms | None, expected: Terms) -> bool:
    """Equal but for the rounding of constants to float32."""
    if terms is None or terms.keys() != expected.keys():
        return False
    return all(math.isclose(terms[key], value, rel_tol=1e-6) for key, value in expected.items())


def _reduced(node: Node, kind: str) -> Node | None:
    matches = node.op == "reduce" and node.attributes == {"kind": kind, "axis": node.rank - 1}
    return node.inputs[0] if matches else None


def _with_number(node: Node, op: str) -> Iterator[tuple[Node, float]]:
    if node.op == op:
        for x, other in (node.inputs, node.inputs[::-1]):
            if isinstance(other.scalar(), float):
                yield x, other.scalar()


def _scaled(node: Node) -> Iterator[tuple[Node, float]]:
    yield from _with_number(node, "mul")
    if node.op == "div" and isinstance(divisor := node.inputs[1].scalar(), float) and divisor:
        yield node.inputs[0], 1 / divisor


_RULES: tuple[Callable[[Graph, Node], Node | None], ...] = (
    _norm,
    _softmax,
    _softmax_without_nan,
    _rotation,
    _requantise,
    _gelu,
)
# These round differently. Elsewhere a product may be an exact count, whose quotient is exact too.
_RULES_FOR_SCORES = (_scale_after_product, _scale_without_division)
