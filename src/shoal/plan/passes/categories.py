"""Multiplies one-hot columns by weights by looking the weights' rows up.

The cost then follows the number of categorical features, and not that of their categories.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.base.sizes import product
from shoal.ir.graph import Graph, Node, has_weights, is_static, static, unrepeated
from shoal.ir.walks import rewrite

# A table has a row for each number up to the greatest, which may be this many for each column.
_MOST_SPARSE = 4


class _OneHot(NamedTuple):
    """Column j is 1 in the rows whose `codes` are `categories[j]`."""

    codes: Node
    categories: NDArray[Any]


def look_up_categories(g: Graph, outputs: Sequence[Node]) -> list[Node]:
    def visit(old: Node, inputs: list[Node]) -> Node:
        node = g.rebuild(old, inputs)
        if has_weights(node) and node.rank == 2 and node.dtype == "float32":
            parts, weights = _parts(inputs[0]), np.asarray(inputs[1].array)
            # Zero times an infinite weight is NaN, which a lookup would skip.
            if any(isinstance(part, _OneHot) for part in parts) and np.isfinite(weights).all():
                return _product(g, node, parts, weights)
        return node

    return rewrite(outputs, visit)


def _product(g: Graph, like: Node, parts: Sequence[Node | _OneHot], weights: NDArray[Any]) -> Node:
    rows, terms, dense, dense_weights = like.shape[0], [], [], []
    for part in parts:
        (width,) = static(part.shape[-1:]) if isinstance(part, Node) else part.categories.shape
        own, weights = weights[:width], weights[width:]
        if isinstance(part, Node):
            dense.append(g.reshape(part, (rows, width)))
            dense_weights.append(own)
            continue
        # The first and the last row are for any index that is no category.
        last = int(part.categories.max()) + 1
        table = np.zeros((last + 2, own.shape[1]), np.float32)
        np.add.at(table, part.categories + 1, own)
        index = g.map("add", g.map("min", g.map("max", part.codes, -1), last), 1)
        terms.append(g.take(g.const(table), like.shape, [g.reshape(index, (rows, 1)), 1]))
    if dense:
        terms.insert(0, g.matmul(g.concat(dense, 1), g.const(np.concatenate(dense_weights))))
    return reduce(partial(g.map, "add"), terms)


def _parts(x: Node) -> list[Node | _OneHot]:
    """Its columns, in runs."""
    if not _is_table(x) or not x.inputs or not all(map(_is_table, x.inputs)):
        return [x]
    source, is_along_columns = x.inputs[0], x.attributes.get("axis") == x.rank - 1
    if x.op == "reshape" and source.shape[-1] == x.shape[-1]:
        return _parts(source)
    if x.op == "concat" and is_along_columns:
        return [part for each in x.inputs for part in _parts(each)]
    if (chosen := _chosen_columns(x)) is not None:
        match _parts(source):
            case [_OneHot(index, categories)]:
                return [_OneHot(index, categories[chosen])]
    return [_one_hot(x) or x]


def _is_table(x: Node) -> bool:
    """Whether it has only rows and a fixed number of columns."""
    has_columns = x.rank > 1 and is_static(x.shape[-1:]) and x.shape[-1] != 0
    return has_columns and product(x.shape[1:-1]) == 1


def _chosen_columns(x: Node) -> NDArray[Any] | None:
    """Those that a slice or a take keeps, if that is all it does."""
    (width,), given, last = static(x.shape[-1:]), x.attributes, x.rank - 1
    if x.op == "slice" and given["axis"] == last and is_static([given["start"]]):
        return np.asarray(given["start"] + given["step"] * np.arange(width))
    if x.op != "take" or given["axes"] != (*range(last), None):
        return None
    source, chosen = x.inputs[0], unrepeated(x.inputs[1]).array
    if chosen is None or chosen.dtype == object or source.shape[:-1] != x.shape[:-1]:
        return None
    is_inside = chosen.min() >= 0 and chosen.max() < source.shape[-1]
    return chosen.ravel() if is_inside and chosen.shape[-1] == chosen.size == width else None


def _one_hot(x: Node) -> _OneHot | None:
    if x.op != "cast" or x.inputs[0].op != "eq":
        return None
    index, listed = map(unrepeated, x.inputs[0].inputs)
    categories = listed.array
    if categories is None or categories.dtype.kind != "i" or index.shape != (*x.shape[:-1], 1):
        return None
    is_compact = categories.min() >= 0 and categories.max() < _MOST_SPARSE * categories.size
    is_row = categories.shape[-1:] == (categories.size,) == x.shape[-1:]
    return _OneHot(index, categories.ravel()) if is_compact and is_row else None
