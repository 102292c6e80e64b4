"""Fourier transforms, and the mel filters that follow them."""

from shoal.model import types
from shoal.model.graph.typed import TypedNode
from shoal.model.inference.dimensions import floor_quotient
from shoal.model.inference.facts import Fact, ShapeCall
from shoal.model.inference.shapes import by_parameters, scalar_input
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite, by_first_axis
from shoal.operators.registry import Trait, define, departs, follows_rows, infers_shapes


@infers_shapes("MelWeightMatrix")
def _mel_shapes(call: ShapeCall) -> Fact:
    kind = types.tensor_type(call.integer("output_datatype", 1))
    return Fact((floor_quotient(scalar_input(call, 1), 2) + 1, scalar_input(call, 0)), kind)


@follows_rows("DFT")
def _fourier_rows(site: OutputSite) -> Flow:
    node = site.node
    (axis,) = node.numbers(2, "axis") or [-2 if node.version >= 20 else 1]
    return site.flow([site.all_but(0, [site.node.axis(axis), site.rank - 1])])


@departs("DFT", "STFT", traits=Trait.DEPARTS_IN_DIGITS)
def _fourier_departure(node: TypedNode) -> str:
    return "loses digits, most at lengths that are no power of two"


define("DFT", "STFT", shapes=by_parameters, traits=Trait.UNCOUNTED)
define("STFT", rows=by_first_axis)
