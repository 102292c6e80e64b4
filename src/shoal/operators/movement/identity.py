"""Operators that pass a tensor on."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.model.inference.facts import Fact, ShapeCall, contents_of
from shoal.model.inference.shapes import same_shape
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite
from shoal.operators.elementwise.broadcasting import broadcast_cuts
from shoal.operators.registry import Trait, define, follows_rows, infers_shapes, lowers


@lowers("Identity", "Dropout")
def identity(g: Graph, call: Call) -> Node:
    call.attribute("ratio")
    call.attribute("seed")
    training = call.optional(2)
    require(training is None or training.scalar() is False, "training mode")
    return call[0]


@infers_shapes("Identity")
def _identity_shapes(call: ShapeCall) -> Fact:
    return Fact(call.input(0).shape, call.input(0).type)


def same_contents(call: ShapeCall, output: Fact) -> object:
    return contents_of(call)


@follows_rows("Identity")
def _identity_rows(site: OutputSite) -> Flow:
    return site.flow([site.broadcast(0)], copies=1)


@follows_rows("Dropout")
def _dropout_rows(site: OutputSite) -> Flow:
    node = site.node
    if node.has(2) and ((flag := node.graph.array(node.inputs[2])) is None or flag.any()):
        raise NoRule("may be in training mode, where it is random")
    return site.flow([site.broadcast(0)], copies=int(site.place == 0))


define("Identity", contents=same_contents)
define("Identity", "Dropout", sharding=broadcast_cuts, traits=Trait.MOVES)
define("Dropout", traits=Trait.RANDOM)
define("MemcpyFromHost", "MemcpyToHost", shapes=same_shape)
