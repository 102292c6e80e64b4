"""Einsum."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from shoal.base.sizes import Dim, Shape, Size, product
from shoal.ir.call import Call
from shoal.ir.graph import Graph, Node, require
from shoal.model.costs import PRODUCTS, NoCount, Operands, Products
from shoal.model.inference.denotations import no_axes
from shoal.model.inference.facts import Fact, ShapeCall, Undecided
from shoal.model.inference.shapes import broadcast_size, by_library
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.model.shards.cuts import Cut
from shoal.model.shards.site import ShardSite, Takes, insist
from shoal.model.spelling import Occurrence, Summed
from shoal.operators.products.matmul import multiplied
from shoal.operators.registry import (
    Trait,
    counts,
    define,
    follows_rows,
    infers_shapes,
    lowers,
    shards,
)

_WORD = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
# The letters that an ellipsis stands for, of which it takes the last.
_UNNAMED = "0123456789"


@dataclass(frozen=True)
class _Term:
    """A tensor with a letter for each axis."""

    x: Node
    letters: str

    def dims(self, letters: Sequence[str]) -> Shape:
        """1 for a letter that it lacks."""
        sizes = dict(zip(self.letters, self.x.shape, strict=True))
        return tuple(sizes.get(c, 1) for c in letters)

    def arranged(self, g: Graph, letters: Sequence[str]) -> Node:
        order = [self.letters.index(c) for c in letters if c in self.letters]
        return g.reshape(g.transpose(self.x, order), self.dims(letters))

    def summed(self, g: Graph, kept: Collection[str]) -> "_Term":
        x, letters = self.x, "".join(c for c in self.letters if c in kept)
        for axis, letter in enumerate(self.letters):
            x = x if letter in kept else g.reduce("sum", x, axis)
        return _Term(g.reshape(x, self.dims(letters)), letters)


@lowers("Einsum", traits=Trait.HEAVY)
def einsum(g: Graph, call: Call) -> Node:
    """The operands are multiplied from left to right, and a letter is summed once it is spent."""
    left, arrow, result = call.attribute("equation", "").replace(" ", "").partition("->")
    words, operands = left.split(","), call.all()
    require(all(x.dtype == "float32" for x in operands), "element type")
    require(all(map(_WORD.fullmatch, [*words, result])), "the equation")
    terms = [_Term(x, _spelled(word, x.rank)) for x, word in zip(operands, words, strict=True)]
    given = {letter for term in terms for letter in term.letters}
    unnamed = "".join(sorted(given.intersection(_UNNAMED)))
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if left.count(c) == 1))
    result = result.replace("...", unnamed)
    require(set(unnamed) <= set(result) <= given, "the equation")
    require(len(set(result)) == len(result), "the equation")
    total, *others = terms
    for i, term in enumerate(others, 1):
        total = _multiplied(g, total, term, result + "".join(x.letters for x in others[i:]))
    return total.summed(g, result).arranged(g, result)


def _spelled(word: str, rank: int) -> str:
    count = max(0, rank - len(word.replace("...", "")))
    letters = word.replace("...", _UNNAMED[len(_UNNAMED) - count :])
    require(len(set(letters)) == len(letters) == rank, "a diagonal, or an operand's rank")
    return letters


def _multiplied(g: Graph, a: _Term, b: _Term, kept: str) -> _Term:
    a, b = a.summed(g, kept + b.letters), b.summed(g, kept + a.letters)
    depth = [c for c in a.letters if c not in kept]
    if not depth:
        letters = "".join(c for c in dict.fromkeys(kept) if c in a.letters + b.letters)
        return _Term(g.map("mul", a.arranged(g, letters), b.arranged(g, letters)), letters)
    for first, second in zip(a.dims(depth), b.dims(depth), strict=True):
        g.assume_equal(first, second)
    # Weights are fastest on the right, and so is a vector.
    if b.x.array is None and (a.x.array is not None or set(a.letters) <= set(b.letters)):
        a, b = b, a
    batch = [c for c in a.letters if c in b.letters and c in kept]
    if b.x.array is not None and kept[-1:] == a.letters[-1] and kept[-1] not in b.letters:
        # Channels lie before pixels, and stay there only if the weights go on the left.
        leading = a.letters[: a.letters.index(depth[0])]
        a, b, batch = b, a, [c for c in a.letters if c in leading or c in batch]
    rows, columns = ([c for c in x.letters if c not in batch + depth] for x in (a, b))

    def matrices(term: _Term, down: list[str], across: list[str]) -> Node:
        shape = (*term.dims(batch), product(term.dims(down)), product(term.dims(across)))
        return g.reshape(term.arranged(g, batch + down + across), shape)

    y = multiplied(g, matrices(a, rows, depth), matrices(b, depth, columns))
    shape = (*y.shape[:-2], *a.dims(rows), *b.dims(columns))
    return _Term(g.reshape(y, shape), "".join(batch + rows + columns))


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
        [i - len(term) if "." in term[:i] else i for i, c in enumerate(term) if c not in kept]
        for term in left.split(",")
    ]


def _einsum_sums(use: Occurrence) -> Summed:
    operands = zip(use.node.inputs, _contracted(use.get("equation", "")), strict=True)
    return max(operands, key=lambda pair: len(pair[1]))


define("Einsum", summed=_einsum_sums, denotations=no_axes)
define("Einsum", traits=Trait.LONG_SUM | Trait.IN_EVERY_LAYER)
