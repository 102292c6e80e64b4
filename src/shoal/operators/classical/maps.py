"""Operators that read or make maps. At a model's edge, `model.edges` takes them off."""

from shoal.base import sizes
from shoal.model import types
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.operators.classical.features import label_type, row_count
from shoal.operators.registry import ML, follows_rows, infers_shapes


@infers_shapes("DictVectorizer", domain=ML)
def _from_dictionary_shapes(call: ShapeCall) -> Fact:
    key, _, value = types.inside(call.input(0).type, "map").partition(",")
    if key and not call.length(f"{key}_vocabulary"):
        call.fault(f"the map has {key} keys, but the node has no '{key}_vocabulary'")
    return Fact((1, call.length("string_vocabulary") or call.length("int64_vocabulary")), value)


@infers_shapes("CastMap", domain=ML)
def _from_map_shapes(call: ShapeCall) -> Fact:
    kinds = {f"TO_{name.upper()}": f"tensor({name})" for name in ("float", "string", "int64")}
    width = call.integer("max_map", 1) if call.word("map_form") == "SPARSE" else sizes.unknown()
    return Fact((1, width), kinds.get(call.word("cast_to", "TO_FLOAT"), ""))


@infers_shapes("ZipMap", domain=ML)
def _to_maps_shapes(call: ShapeCall) -> Fact:
    row_count(call, f"classlabels_{label_type(call)}s", 1)
    return Fact(None, f"seq(map({label_type(call)},tensor(float)))")


@follows_rows("ZipMap", domain=ML)
def _to_maps_rows(site: OutputSite) -> Flow:
    # The sequence has a map for each row.
    site.node.graph.assume_shape(site.output, site.node.shape(0)[:1])
    return site.spelled("b.", "b")
