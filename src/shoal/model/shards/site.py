"""What a rule for sharding may ask about a node.

A rule is given a cut of the output, and says how the inputs must be cut. It holds only if each
member, running the node on its own parts, gets exactly its part of the outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from shoal.base import sizes
from shoal.model.graph.view import OnnxNode
from shoal.model.inference.dimensions import bounded_product
from shoal.model.inference.facts import Fact, Shape
from shoal.model.shards.cuts import Cut

Takes = Sequence[Cut | None]


class Unsplittable(Exception):
    """The node cannot be split in this way."""


def insist(condition: object) -> None:
    if not condition:
        raise Unsplittable


@dataclass(frozen=True)
class ShardSite:
    """A node whose outputs are to be cut as `cuts` say, and what is known of each value."""

    node: OnnxNode
    fact: Callable[[str], Fact]
    cuts: Takes

    def has(self, place: int) -> bool:
        return self.node.has(place)

    def shape(self, place: int) -> Shape:
        return self._known(self.node.inputs[place])

    @property
    def result(self) -> Shape:
        return self._known(self.node.outputs[0])

    def axis(self, default: int) -> int:
        return int(self.node.get("axis", default)) % max(1, len(self.shape(0)))

    def axes(self, place: int) -> list[int] | None:
        """From an input or else the attribute. None if they are left out."""
        if self.has(place):
            axes = self.fact(self.node.inputs[place]).integers()
            insist(axes is not None)
        else:
            axes = self.node.get("axes")
        return [axis % len(self.shape(0)) for axis in axes] if axes else None

    def broadcast(self, place: int, cut: Cut, result: Shape | None = None) -> Cut | None:
        """The cut of an input whose last axes line up with the result's."""
        if not self.has(place):
            return None
        shape, result = self.shape(place), result or self.result
        axis = cut.axis - len(result) + len(shape)
        if axis < 0 or shape[axis] == 1 != result[cut.axis]:
            return None
        insist(shape[axis] == result[cut.axis])
        return replace(cut, axis=axis)

    def _known(self, name: str) -> Shape:
        shape = self.fact(name).shape
        if shape is None:
            raise Unsplittable
        return shape


def reshaped(cut: Cut, shape: Shape, new_shape: Shape) -> Cut | None:
    """The cut that selects the same elements under another shape, if they lie along one axis."""
    periods = sizes.fraction(bounded_product(shape[: cut.axis + 1]), cut.period)
    for axis, size in enumerate(new_shape):
        before = bounded_product(new_shape[:axis])
        own_periods = sizes.fraction(periods, before)
        if not own_periods or not sizes.is_whole(own_periods):
            continue
        period = sizes.fraction(size, own_periods)
        if period == cut.period:
            return replace(cut, axis=axis)
        if isinstance(period, int) and period > 0:
            widths = [divmod(width * period, cut.period) for width in cut.sections]
            if not any(rest for _, rest in widths):
                return replace(cut, axis=axis, sections=tuple(width for width, _ in widths))
    return None
