"""ReverseSequence."""

from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.operators.registry import follows_rows


@follows_rows("ReverseSequence")
def _reverse_rows(site: OutputSite) -> Flow:
    word = ".b~" if site.node.get("batch_axis", 1) else "b~"
    return site.spelled(f"{word} b", word)
