"""Operators that choose and join columns."""

from shoal.base.sizes import product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require, static
from shoal.model.inference.denotations import kept_axes
from shoal.model.inference.dimensions import bounded_product
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.rows.flow import Flow, Operand
from shoal.model.rows.rules import OutputSite
from shoal.operators.classical.features import feature_matrix, feature_rows, table_size
from shoal.operators.registry import ML, Trait, define, follows_rows, infers_shapes, lowers


@lowers("ArrayFeatureExtractor", domain=ML, versions=(1,))
def columns(g: Graph, call: Call) -> Node:
    """Along the last axis. A vector counts as one row: so positions of classes become labels."""
    x, indices = call[0], g.reshape(call[1], (product(call[1].shape),))
    require(x.rank, "rank")
    x, last = g.reshape(x, (1, *x.shape)[-max(x.rank, 2) :]), max(x.rank, 2) - 1
    if indices.known() is None:
        inside = g.map("and", g.map("le", 0, indices), g.map("lt", indices, g.size(x.shape[last])))
        indices = g.checked(inside, indices)
    else:
        chosen = static(call.sizes(1) or [])
        require(chosen and min(chosen) >= 0, "the columns")
        g.assume_at_most(max(chosen) + 1, x.shape[last])
        if chosen == tuple(range(chosen[0], chosen[0] + len(chosen))):
            return g.slice(x, last, chosen[0], len(chosen))
    return g.take(x, (*x.shape[:last], *indices.shape), [*range(last), indices])


@lowers("FeatureVectorizer", domain=ML, versions=(1,))
def joined(g: Graph, call: Call) -> Node:
    parts = [feature_matrix(g, x) for x in call.all()]
    for part, width in zip(parts, call.attribute("inputdimensions", []), strict=True):
        g.assume_equal(part.shape[1], width)
    return g.concat(parts, 1)


@infers_shapes("ArrayFeatureExtractor", domain=ML)
def _extractor_shapes(call: ShapeCall) -> Fact:
    shape, indices = call.shape(0), call.input(1).contents
    if shape and isinstance(shape[-1], int) and indices is not None:
        last = max((index for index in indices.flat if isinstance(index, int)), default=-1)
        if last >= shape[-1]:
            call.conflict(shape[-1], last + 1, f"{call.named(0)} has no feature {last}")
    return Fact((*(shape[:-1] or (1,)), bounded_product(call.shape(1))))


@infers_shapes("FeatureVectorizer", domain=ML)
def _joined_shapes(call: ShapeCall) -> Fact:
    return Fact((table_size(call)[0], sum(call.integers("inputdimensions") or ())))


@follows_rows("ArrayFeatureExtractor", domain=ML)
def _extractor_rows(site: OutputSite) -> Flow:
    node = site.node
    if len(node.shape(0)) > 1:
        return site.spelled("*. -", "*.")
    # From a vector it makes one row, of an element for each index: so classes become labels.
    indices = Operand(node.inputs[1], node.shape(1), [(tuple(range(len(node.shape(1)))), (1,))])
    return site.flow([Operand(node.inputs[0]), indices], copies=1)


define("ArrayFeatureExtractor", domain=ML, denotations=kept_axes, traits=Trait.MOVES)
define("FeatureVectorizer", domain=ML, rows=feature_rows)
