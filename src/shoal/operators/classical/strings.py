"""Operators on text."""

from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite
from shoal.operators.classical.features import feature_rows
from shoal.operators.elementwise.broadcasting import (
    broadcast_rows,
    define_broadcasting,
    define_unary,
)
from shoal.operators.registry import MICROSOFT, define, follows_rows


@follows_rows("StringNormalizer")
def _normalize_strings_rows(site: OutputSite) -> Flow:
    if site.node.get("stopwords"):
        raise NoRule("removes stop words, which moves the elements after them")
    site.node.graph.assume_shape(site.output, site.node.shape(0))
    return site.flow([site.broadcast(0)])


@follows_rows("StringSplit")
def _split_strings_rows(site: OutputSite) -> Flow:
    if site.place == 0:
        raise NoRule("pads each row to the longest in the batch")
    return site.flow([site.broadcast(0)])


define_broadcasting("StringConcat")
define_unary("RegexFullMatch")
define("TfIdfVectorizer", rows=feature_rows)
define("MurmurHash3", domain=MICROSOFT, rows=broadcast_rows)
