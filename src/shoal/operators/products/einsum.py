"""Einsum."""

from dataclasses import replace

from shoal.base.sizes import Dim, Size
from shoal.model.costs import PRODUCTS, NoCount, Operands, Products
from shoal.model.inference.denotations import no_axes
from shoal.model.inference.facts import Fact, ShapeCall, Undecided
from shoal.model.inference.shapes import broadcast_size, by_library
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist
from shoal.model.spelling import Occurrence, Summed
from shoal.operators.registry import Trait, counts, define, follows_rows, infers_shapes, shards


@infers_shapes("Einsum")
def _einsum_shapes(call: ShapeCall) -> list[Fact]:
    terms = call.word("equation").replace(" ", "").partition("->")[0].split(",")
    seen: dict[str, Size] = {}
    for i, term in enumerate(terms[: len(call.inputs)]):
        shape = call.input(i).shape or ()
        first, _, last = term.partition("...")
        ends = (*zip(first, shape, strict=False), *zip(last[::-1], shape[::-1], strict=False))
        for letter, size in ends:
            operands = f"the axes {letter!r} of {call.word('equation')!r}"
            seen[letter] = broadcast_size(call, seen.get(letter, size), size, operands)
    if call.faults:
        raise Undecided
    return by_library(call)


@follows_rows("Einsum")
def _einsum_rows(site: OutputSite) -> Flow:
    equation = site.node.get("equation").decode().replace(" ", "").replace("...", "*")
    inputs, arrow, result = equation.partition("->")
    if not arrow:
        once = sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1)
        result = ("*" if "*" in inputs else "") + "".join(once)
    return site.spelled(" ".join("+" + word for word in inputs.split(",")), result or "~")


@counts("Einsum", work=PRODUCTS)
def _einsum_cost(x: Operands) -> Products:
    equation = x.attribute("equation").s.decode(errors="replace").replace(" ", "")
    left, arrow, kept = equation.partition("->")
    if left.count(",") > 1:  # The count depends on the order of the products.
        raise NoCount
    sizes: dict[str, Dim | None] = {}
    for position, letters in enumerate(left.split(",")):
        before, _, after = letters.partition("...")
        sizes.update(zip(before, x[position], strict=False))
        sizes.update(zip(reversed(after), reversed(x[position]), strict=False))
    summed = [n for c, n in sizes.items() if (c not in kept if arrow else left.count(c) > 1)]
    if "," in left and summed:
        yield *x.result, *summed


@shards("Einsum")
def _einsum_cuts(site: ShardSite, cut: Cut) -> Takes:
    operands, _, result = site.node.get("equation").decode().replace(" ", "").partition("->")
    insist(result and "." not in operands + result)
    letter, takes = result[cut.axis], list[Cut | None]()
    for place, letters in enumerate(operands.split(",")):
        axes = [axis for axis, each in enumerate(letters) if each == letter]
        insist([site.shape(place)[axis] for axis in axes] in ([], [site.result[cut.axis]]))
        takes.append(replace(cut, axis=axes[0]) if axes else None)
    return takes


def _contracted(equation: str) -> list[list[int]]:
    """For each operand of an Einsum, the axes that the result lacks."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    kept = {".", *(right if arrow else (c for c in left if left.count(c) == 1))}
    return [
        [i - len(term) * ("." in term[:i]) for i, c in enumerate(term) if c not in kept]
        for term in left.split(",")
    ]


def _einsum_sums(use: Occurrence) -> Summed:
    operands = zip(use.node.inputs, _contracted(use.get("equation", "")), strict=True)
    return max(operands, key=lambda pair: len(pair[1]))


define("Einsum", summed=_einsum_sums, denotations=no_axes)
define("Einsum", traits=Trait.LONG_SUM | Trait.IN_EVERY_LAYER)
