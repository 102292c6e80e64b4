"""ReverseSequence."""

from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, replaced, require
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.operators.registry import Trait, follows_rows, lowers


@lowers("ReverseSequence", traits=Trait.MOVES)
def reverse_sequence(g: Graph, call: Call) -> Node:
    x, batch, time = call[0], call.attribute("batch_axis", 1), call.attribute("time_axis", 0)
    require({batch, time} == {0, 1} and x.rank > 1 and call[1].rank == 1, "the axes")
    ones = (1,) * x.rank
    lengths = g.reshape(call[1], replaced(ones, batch, x.shape[batch]))
    fits = g.map("and", g.map("le", 0, lengths), g.map("le", lengths, g.size(x.shape[time])))
    lengths = g.checked(fits, lengths)
    now = g.reshape(g.positions(x.shape[time]), replaced(ones, time, x.shape[time]))
    mirrored = g.map("sub", g.map("sub", lengths, 1), now)
    source = g.map("where", g.map("lt", now, lengths), mirrored, now)
    return g.take(x, x.shape, [source if axis == time else axis for axis in range(x.rank)])


@follows_rows("ReverseSequence")
def _reverse_rows(site: OutputSite) -> Flow:
    word = ".b~" if site.node.get("batch_axis", 1) else "b~"
    return site.spelled(f"{word} b", word)
