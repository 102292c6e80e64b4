"""Operators that rescale or replace each feature."""

import math

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.inference.shapes import same_shape
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.operators.classical.features import feature_rows, row_count
from shoal.operators.elementwise.broadcasting import broadcast_rows
from shoal.operators.registry import ML, define, follows_rows, infers_shapes, lowers


@lowers("Scaler", domain=ML, versions=(1,))
def scaler(g: Graph, call: Call) -> Node:
    require(call[0].dtype == "float32" and call[0].rank == 2, "element type or rank")
    offset, scale = (_by_column(g, call, name) for name in ("offset", "scale"))
    return g.map("mul", g.map("sub", call[0], offset), scale)


@lowers("Imputer", domain=ML, versions=(1,))
def imputer(g: Graph, call: Call) -> Node:
    x, replaced = call[0], call.attribute("replaced_value_float", 0.0)
    require(x.dtype == "float32" and x.rank == 2, "element type or rank")
    call.attribute("replaced_value_int64")
    is_missing = g.map("isnan", x) if math.isnan(replaced) else g.map("eq", x, replaced)
    return g.map("where", is_missing, _by_column(g, call, "imputed_value_floats"), x)


def _by_column(g: Graph, call: Call, name: str) -> Node:
    values = call.attribute(name)
    require(values, f"no {name}")
    return g.expand(g.const(values, "float32"), call[0].shape)


@infers_shapes("Scaler", domain=ML)
def _scaler_shapes(call: ShapeCall) -> Fact:
    if call.length("scale") > 1 and len(call.shape(0)) <= 2:
        row_count(call, "scale", 1)
    return Fact(call.shape(0))


@follows_rows("Imputer", "Scaler", domain=ML)
def _per_feature_rows(site: OutputSite) -> Flow:
    lists = (site.node.get(a.name) for a in site.node.proto.attribute)
    if all(len(values) <= 1 for values in lists if isinstance(values, list)):
        return site.flow([site.broadcast(0)])
    return feature_rows(site)


define("Binarizer", "Imputer", "Normalizer", domain=ML, shapes=same_shape)
define("Binarizer", domain=ML, rows=broadcast_rows)
define("Normalizer", domain=ML, rows=feature_rows)
