"""What a rule for rows may ask, and the notation that most of them are written in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from shoal.model.rows import bounds as b
from shoal.model.rows.bounds import Bounds
from shoal.model.rows.flow import Flow, Operand
from shoal.model.rows.graph import FlatNode, NoRule
from shoal.model.rows.ramps import Ramps

# The bounds of a result, from those of the flow's operands.
BoundsRule = Callable[[Flow, Sequence[Bounds]], Bounds]


@dataclass(frozen=True)
class OutputSite:
    """One output of a node, with the flows and ramps of all that came before."""

    node: FlatNode
    place: int
    flows: Mapping[str, Flow]
    ramps: Ramps

    @property
    def output(self) -> str:
        return self.node.outputs[self.place]

    @property
    def rank(self) -> int:
        return len(self.node.shape(self.output))

    def flow(self, operands: Iterable[Operand], **details: Any) -> Flow:
        """Inputs that are neither among the operands nor among the sizes are wholly consumed."""
        operands = list(operands)
        left = Counter(filter(None, self.node.inputs))
        left.subtract([*details.get("sizes", ()), *(operand.name for operand in operands)])
        operands += map(Operand, +left)
        return Flow(self.node, self.output, self.node.shape(self.output), operands, **details)

    def operand(
        self, which: int | str, lanes: Mapping[int, int], *, broadcasts: bool = False
    ) -> Operand:
        name = self.node.inputs[which] if isinstance(which, int) else which
        shape = self.node.shape(name)
        if not all(0 <= own < len(shape) and 0 <= new < self.rank for own, new in lanes.items()):
            raise NoRule("has values of ranks that do not fit it")
        return Operand(name, shape, [((own,), (new,)) for own, new in lanes.items()], broadcasts)

    def broadcast(self, which: int | str) -> Operand:
        rank = len(self.node.shape(which))
        lanes = {axis: axis + self.rank - rank for axis in range(rank)}
        return self.operand(which, lanes, broadcasts=True)

    def all_but(self, which: int | str, consumed: Collection[int]) -> Operand:
        """An operand whose axes stay where they are."""
        rank = len(self.node.shape(which))
        return self.operand(which, {axis: axis for axis in range(rank) if axis not in consumed})

    def stacked(self, which: int | str, new: int) -> Operand:
        """An operand whose axes all stay, with the output's axis `new` put among them."""
        return self.operand(which, {a: a if a < new else a + 1 for a in range(self.rank - 1)})

    def spelled(self, inputs: str, outputs: str, ordered: str = "", **details: Any) -> Flow:
        """A flow from one word for each input and output, with one letter for each axis.

        A letter that the output has is a lane. "." is any other axis, "~" is any number of those,
        and "*" is any number of lanes that broadcast. A word that starts with "+" may broadcast
        along its letters, and "-" stands for an input that has nothing to do with any lane.
        """
        words, results = inputs.split(), outputs.split()
        if any(self.node.inputs[len(words) :]) or self.place >= len(results):
            raise NoRule
        target = _letters(results[self.place], self.rank)
        operands = [
            self.lettered(place, word, target) if word != "-" else Operand(self.node.inputs[place])
            for place, word in enumerate(words)
            if self.node.has(place)
        ]
        axes = tuple(target.index(letter) for letter in ordered if letter in target)
        return self.flow(operands, ordered=axes, **details)

    def lettered(self, place: int, word: str, target: list[str]) -> Operand:
        shape = self.node.shape(place)
        letters = dict(enumerate(_letters(word.removeprefix("+"), len(shape))))
        named = {axis: letter for axis, letter in letters.items() if letter != "."}
        lanes = [((axis,), (target.index(x),)) for axis, x in named.items() if x in target]
        summed = {axis: letter for axis, letter in named.items() if letter not in target}
        return Operand(self.node.inputs[place], shape, lanes, "+" in word or "*" in word, summed)


def _letters(word: str, rank: int) -> list[str]:
    """Those of "*" are numbered from the right, so that they line up as broadcasting does."""
    spare = rank - len(word) + 1
    for mark in "*~":
        before, found, after = word.partition(mark)
        if found and spare >= 0:
            middle = ["." if mark == "~" else str(spare - n) for n in range(spare)]
            return [*before, *middle, *after]
    if len(word) != rank or "*" in word or "~" in word:
        raise NoRule("has values of ranks that do not fit it")
    return list(word)


def along_one_axis(site: OutputSite) -> Flow:
    return site.flow([site.all_but(0, [site.node.axis(site.node.get("axis", -1))])])


def spelled(inputs: str, outputs: str) -> Callable[[OutputSite], Flow]:
    """The rule that is `OutputSite.spelled` and no more."""
    return lambda site: site.spelled(inputs, outputs)


def by_first_axis(site: OutputSite) -> Flow:
    """Only the first axis of the first input is a lane."""
    return site.spelled("b~ - - - - - - - -", "b~")


def of_first(function: Callable[[Bounds], Bounds]) -> BoundsRule:
    return lambda flow, values: function(values[0])


def folded(function: Callable[[Bounds, Bounds], Bounds]) -> BoundsRule:
    return lambda flow, values: reduce(function, values)


def increasing(function: Callable[[Any], Any]) -> BoundsRule:
    return of_first(partial(b.increasing, function))
