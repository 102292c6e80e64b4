"""Losses for classification."""

from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.operators.registry import Trait, define, follows_rows


@follows_rows("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def _loss_rows(site: OutputSite) -> Flow:
    return site.spelled("b~ b~ -", "b~ b~" if site.node.get("reduction") == b"none" else "~ b~")


define(
    "SoftmaxCrossEntropyLoss",
    departure=lambda node: "rounds a small loss to 0",
    traits=Trait.DEPARTS_IN_DIGITS,
)
