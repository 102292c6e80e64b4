"""Operators that rescale or replace each feature."""

import math

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.inference.shapes import same_shape
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.operators.classical.features import feature_matrix, feature_rows, row_count
from shoal.operators.elementwise.broadcasting import broadcast_rows
from shoal.operators.reductions.norms import length_of
from shoal.operators.registry import ML, define, follows_rows, infers_shapes, lowers


@lowers("Scaler", domain=ML, versions=(1,))
def scaler(g: Graph, call: Call) -> Node:
    x = call[0] if call[0].dtype == "float64" else g.map("cast", call[0], dtype="float32")
    offset, scale = (_by_column(g, call, name, x) for name in ("offset", "scale"))
    return g.map("cast", g.map("mul", g.map("sub", x, offset), scale), dtype="float32")


@lowers("Imputer", domain=ML, versions=(1,))
def imputer(g: Graph, call: Call) -> Node:
    x = call[0]
    missing = {kind: call.attribute(f"replaced_value_{kind}", 0) for kind in ("float", "int64")}
    kind = "float" if x.dtype.startswith("float") else "int64"
    is_missing = g.map("isnan", x) if math.isnan(missing[kind]) else g.map("eq", x, missing[kind])
    return g.map("where", is_missing, _by_column(g, call, f"imputed_value_{kind}s", x), x)


@lowers("Binarizer", domain=ML, versions=(1,))
def binarizer(g: Graph, call: Call) -> Node:
    x = call[0]
    require(x.dtype == "float32", "element type")
    y = g.map("cast", g.map("lt", call.attribute("threshold", 0.0), x), dtype=x.dtype)
    return g.checked(g.map("eq", x, x), y)  # A NaN is an error.


@lowers("Normalizer", domain=ML, versions=(1,))
def normalizer(g: Graph, call: Call) -> Node:
    """A row whose norm is 0 stays as it is."""
    x, kind = feature_matrix(g, call[0]), call.attribute("norm", "MAX")
    require(kind in ("MAX", "L1", "L2"), f"the norm {kind}")
    if kind == "MAX":
        norm = g.reduce("max", g.map("where", g.map("isnan", x), -math.inf, x), 1)
    else:
        norm = length_of(g, x, 1, int(kind[1]))
    return g.reshape(g.map("div", x, g.map("where", g.map("eq", norm, 0), 1, norm)), call[0].shape)


def _by_column(g: Graph, call: Call, name: str, x: Node) -> Node:
    values = call.attribute(name)
    require(values and x.rank in (1, 2), f"no {name}, or the rank")
    return g.expand(g.const(values, x.dtype), x.shape)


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
