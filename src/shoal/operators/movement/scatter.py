"""Operators that write at given indices."""

from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.operators.registry import follows_rows


@follows_rows("ScatterElements", "Scatter")
def _scatter_elements_rows(site: OutputSite) -> Flow:
    axis = site.node.axis(site.node.get("axis", 0))
    return site.flow(site.all_but(place, [axis]) for place in range(3))


@follows_rows("OneHot")
def _one_hot_rows(site: OutputSite) -> Flow:
    new = site.node.get("axis", -1) % site.rank
    return site.flow([site.stacked(0, new)])
