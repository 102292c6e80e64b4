"""Finds a split for a model that comes with none.

Going backwards, each product with a matrix of weights is tried as the end of a *block*: its sum is
cut into units, and the cut is followed back through the graph. If it arrives at the columns of
other weights, the members can run all that lies between on their own, and add up one result.
Attention and feed-forward layers are such blocks, however they are spelled. The number of units
that spares each member the most weights turns out to be the number of heads.

Tables and matrices that are in no block are split on their own, at one exchange each.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from shoal.model.shards.cuts import Cut, Sharding, even_shares
from shoal.sharding.split import rules
from shoal.sharding.split.graph import UnsplitGraph

# The smallest lone matrices stay whole up to this share of the weights, to save their exchanges.
_LEFT_WHOLE = 0.01

Placements = dict[int, Sharding]


@dataclass(frozen=True)
class _SplitBlock:
    """`spared` are the bytes of its matrices that its busiest member need not hold.

    It `is_closed` if all that it takes cut is its own or a weight.
    """

    placements: Placements
    matrices: int
    spared: int
    is_closed: bool


def derive(graph: UnsplitGraph, members: int, given: Placements) -> Placements:
    """The given placements, and others for whatever else can be split."""
    placed = dict(given)
    heavy = [i for i in reversed(range(len(graph.nodes))) if _matrix(graph, i) is not None]
    for i in heavy:
        may_end_block = i not in placed and graph.nodes[i].op in rules.PRODUCTS
        if may_end_block and (blocks := list(_blocks(graph, i, members, placed))):
            placed |= max(blocks, key=lambda block: block.spared).placements
    spare = _LEFT_WHOLE * graph.weight_bytes
    for i in sorted(heavy, key=lambda i: _matrix_bytes(graph, i)):
        if i in placed:
            continue
        spare -= _matrix_bytes(graph, i)
        # Joining columns is exact and moves less than a sum, but there may be too few of them.
        seeds = [*_columns(graph, i, members), *islice(_sums(graph, i, members), 1)]
        if spare < 0 and seeds:
            fine = (seed for seed in seeds if any(x and x.units >= members for x in seed.takes))
            placed |= _grow(graph, i, next(fine, seeds[-1]), placed).placements
    return placed


def split_bytes(graph: UnsplitGraph, placements: Placements) -> int:
    """How much of the weights lies in matrices that are split."""
    names = {
        graph.nodes[i].inputs[place]
        for i, placement in placements.items()
        if (place := _matrix(graph, i)) is not None and placement.takes[place]
    }
    return sum(graph.constants[name] for name in names)


def _blocks(
    graph: UnsplitGraph, last: int, members: int, placed: Placements
) -> Iterator[_SplitBlock]:
    for seed in _sums(graph, last, members):
        block = _grow(graph, last, seed, placed)
        if block.matrices > 1:
            yield block
            if block.is_closed:  # Fewer units could reach no further.
                return


def _matrix(graph: UnsplitGraph, i: int) -> int | None:
    """Which input is the node's matrix of weights, or its table."""
    node = graph.nodes[i]
    if node.op not in ("Gather", *rules.PRODUCTS):
        return None
    fixed = [place for place, name in enumerate(node.inputs[:2]) if name in graph.constants]
    if len(fixed) != 1 or (node.op_type == "Gather" and fixed != [0]):
        return None
    return fixed[0] if len(graph.shape(node.inputs[fixed[0]]) or ()) > 1 else None


def _matrix_bytes(graph: UnsplitGraph, i: int) -> int:
    place = _matrix(graph, i)
    return 0 if place is None else graph.constants[graph.nodes[i].inputs[place]]


def _sums(graph: UnsplitGraph, i: int, members: int) -> Iterator[Sharding]:
    """With the most units first."""
    node = graph.nodes[i]
    axes = rules.summed_axes(graph, node)
    depth = (graph.shape(node.inputs[0]) or ())[axes[0]] if axes else None
    if isinstance(depth, int):
        for width in range(1, depth // 2 + 1):
            if depth % width == 0:
                cut = Cut(0, depth // width, (width,), even_shares(depth // width, members))
                yield from filter(None, [rules.summing(graph, node, cut)])


def _columns(graph: UnsplitGraph, i: int, members: int) -> Iterator[Sharding]:
    node, place = graph.nodes[i], _matrix(graph, i) or 0
    shape = graph.shape(node.outputs[0]) or ()
    axis = len(shape) - (1 if place or node.op_type == "Gather" else 2)
    if axis >= 0 and isinstance(units := shape[axis], int) and units > 1:
        placement = rules.giving(graph, node, [Cut(axis, units, (1,), even_shares(units, members))])
        if placement and placement.takes[place]:
            yield placement


def _grow(graph: UnsplitGraph, last: int, seed: Sharding, placed: Placements) -> _SplitBlock:
    """Add each earlier node whose outputs are needed only in the block, and cut in one way."""
    block: Placements = {}
    waiting: list[int] = []

    def add(i: int, placement: Sharding) -> None:
        block[i] = placement
        for name, cut in zip(graph.nodes[i].inputs, placement.takes, strict=True):
            if cut and name in graph.producer:
                heapq.heappush(waiting, -graph.producer[name])

    def wanted(name: str) -> Cut | None:
        readers = graph.users(name)
        if name in graph.outputs or not all(i in block for i in readers):
            return None
        uses = (zip(graph.nodes[i].inputs, block[i].takes, strict=True) for i in readers)
        cuts = {cut for use in uses for read, cut in use if read == name}
        return cuts.pop() if len(cuts) == 1 else None

    add(last, seed)
    while waiting:
        i = -heapq.heappop(waiting)
        if i not in block and i not in placed:
            node = graph.nodes[i]
            if placement := rules.giving(graph, node, [wanted(name) for name in node.outputs]):
                add(i, placement)
    cuts = {i: block[i].takes[place] for i in block if (place := _matrix(graph, i)) is not None}
    split = [(_matrix_bytes(graph, i), cut) for i, cut in cuts.items() if cut]
    # A group of one is planned as a pair, so that it too finds what could be split.
    spared = sum(
        size * (1 - min(cut.own_units(0), -(-cut.units // 2)) / cut.units) for size, cut in split
    )
    taken = (
        x
        for i in block
        for x, cut in zip(graph.nodes[i].inputs, block[i].takes, strict=True)
        if cut
    )
    is_closed = all(name in graph.weights or graph.producer.get(name) in block for name in taken)
    return _SplitBlock(block, len(split), round(spared), is_closed)
