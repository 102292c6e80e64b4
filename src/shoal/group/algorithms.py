"""How the data moves. The order of every fold depends only on ranks, sizes and the dtype.

Each operation opens with `meet`, whose pattern depends on nothing that members could disagree on.
`all_reduce` calls it itself, because a small one travels in it and needs nothing more.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

import numpy as np

from shoal.group import arrays
from shoal.group.epoch import Epoch
from shoal.group.errors import OtherCall
from shoal.group.transport.frames import Kind, Label
from shoal.group.transport.links import Array, Link

# `python -m benchmarks.group_algorithms` measures these.
DIRECT_MEMBERS = 4  # Up to here everyone talks to everyone; beyond, they form a tree.
DIRECT_BYTES = 64 << 10  # Beyond this, an all-reduce among more than two takes the tree,
TREE_BYTES = 1 << 20  # and beyond this the ring.

NOTHING = np.empty(0, np.uint8)
_DISSENT: Label = (Kind.TopologySetup, "dissent")


class Disagreement(Exception):
    """The members made different calls. Every one of them finds that out in the same `meet`."""


def meet(
    e: Epoch, label: Label, x: Array = NOTHING, fold: np.ufunc | None = None, out: Array = NOTHING
) -> None:
    """Hear from everyone, and fold their `x` into `out`. All three arrays are flat."""
    if e.size > DIRECT_MEMBERS:
        _meet_in_tree(e, label, x, fold, out)
        return
    links, dtype = e.links.values(), x.dtype
    for link in links:
        link.send(label, x)
    parts = []
    for link in links:
        try:  # noqa: SIM105, since `suppress` would cost a tenth of a small operation
            parts.append(link.receive(label, dtype))
        except OtherCall:
            pass
    if len(parts) < len(links):
        raise Disagreement
    if fold:
        parts.insert(e.rank, x)
        total = parts[0]
        for part in parts[1:]:
            total = fold(total, part, out=out)
        if total is not out:
            out[:] = total


def _meet_in_tree(e: Epoch, label: Label, x: Array, fold: np.ufunc | None, out: Array) -> None:
    parent, children = _tree(e, 0)
    total, agreed = x, True
    for child in children:
        try:
            part = child.receive(label, x.dtype)
            total = fold(total, part, out=out) if fold else total
        except OtherCall:
            agreed = False
    if parent:
        parent.send(label if agreed else _DISSENT, total)
        try:
            parent.receive_into(label, out)
        except OtherCall:
            agreed = False
    for child in children:
        child.send(label if agreed else _DISSENT, out)
    if not agreed:
        raise Disagreement


def _tree(e: Epoch, root: int) -> tuple[Link | None, list[Link]]:
    """This member's parent and children in a binary tree."""
    place = (e.rank - root) % e.size
    parent = e.links[((place - 1) // 2 + root) % e.size] if place else None
    below = range(place * 2 + 1, min(place * 2 + 3, e.size))
    return parent, [e.links[(child + root) % e.size] for child in below]


def _shifts(e: Epoch) -> Iterator[tuple[int, int]]:
    """Whom to send to and whom to receive from, such that nobody gets two frames at once."""
    return (((e.rank + step) % e.size, (e.rank - step) % e.size) for step in range(1, e.size))


def _count(e: Epoch, x: Array) -> int:
    return e.wiring.piece // x.itemsize


def calls_made(e: Epoch, label: Label) -> list[str]:
    """After a disagreement: everyone's call, by rank."""
    texts = all_gather(e, _DISSENT, np.frombuffer(label[1].encode(), np.uint8))
    return [text.tobytes().decode() for text in texts]


def rides_along(e: Epoch, x: Array, fold: np.ufunc) -> bool:
    """Whether to all-reduce in `meet`. Done directly, each member folds for itself."""
    if e.size > DIRECT_MEMBERS:
        return x.nbytes <= TREE_BYTES
    alike = e.size == 1 or arrays.is_exact(fold, x.dtype)
    return alike and (e.size <= 2 or x.nbytes <= DIRECT_BYTES)


def all_reduce(e: Epoch, label: Label, x: Array, fold: np.ufunc, out: Array) -> Array:
    step: Callable[[Epoch, Label, Array, np.ufunc, Array], None] = meet
    count = _count(e, x)
    if not (x.size and rides_along(e, x, fold)):
        meet(e, label)
        step, count = (_meet_in_tree, count) if x.nbytes <= TREE_BYTES else (_ring, count * e.size)
    for window, piece in zip(arrays.windows(out, count), arrays.pieces(x, count), strict=True):
        step(e, label, piece, fold, window)
    return out


def _ring(e: Epoch, label: Label, x: Array, fold: np.ufunc, out: Array) -> None:
    """Each chunk goes round once to be folded, and once more to be handed out."""
    after, before = e.links[(e.rank + 1) % e.size], e.links[(e.rank - 1) % e.size]
    width = -(-len(x) // e.size)

    def chunk(step: int) -> slice:
        start = (e.rank - step) % e.size * width
        return slice(start, start + width)

    passing = x[chunk(0)]
    for step in range(1, e.size):
        after.send(label, passing)
        passing = fold(before.receive(label, x.dtype), x[chunk(step)], out=out[chunk(step)])
    for step in range(e.size - 1):
        after.send(label, passing)
        passing = out[chunk(step)]
        before.receive_into(label, passing)


def reduce(e: Epoch, label: Label, x: Array, fold: np.ufunc, root: int) -> Array | None:
    parent, children = _tree(e, root)
    out = None if parent else np.empty(x.shape, x.dtype)
    targets = iter(()) if out is None else arrays.pieces(out, _count(e, x))
    for total, target in zip_longest(arrays.pieces(x, _count(e, x)), targets):
        if children and target is None:
            target = np.empty_like(total)
        for child in children:
            total = fold(total, child.receive(label, x.dtype), out=target)
        if parent:
            parent.send(label, total)
        elif not children:
            target[:] = total
    return out


def reduce_scatter(e: Epoch, label: Label, x: Array, fold: np.ufunc) -> Array:
    shares, count = np.array_split(x, e.size), _count(e, x)
    out = np.empty(shares[e.rank].shape, x.dtype)
    streams = [arrays.pieces(share, count) for share in (*shares, out)]
    for *round_, target in zip_longest(*streams):
        total = round_[e.rank]
        for to, source in _shifts(e):
            if round_[to] is not None:
                e.links[to].send(label, round_[to])
            if target is not None:
                total = fold(total, e.links[source].receive(label, x.dtype), out=target)
        if total is not target:
            target[:] = total
    return out


def broadcast(e: Epoch, label: Label, x: Array, root: int) -> Array:
    """Down the tree, piece by piece. Only the root's `x` counts, and the root gets a copy."""
    parent, children = _tree(e, root)
    description = parent.receive(label, NOTHING.dtype).copy() if parent else arrays.describe(x)
    for child in children:
        child.send(label, description)
    out = arrays.empty_as(description) if parent else x.copy()
    for piece in arrays.pieces(out, _count(e, out)):
        if parent:
            parent.receive_into(label, piece)
        for child in children:
            child.send(label, piece)
    return out


def exchange(
    e: Epoch, label: Label, outgoing: dict[int, Array], sources: Sequence[int]
) -> dict[int, Array]:
    """Send arrays of any shape straight to their ranks, and receive one from each source."""
    for to, x in outgoing.items():
        e.links[to].send(label, arrays.describe(x))
    got = {rank: arrays.empty_as(e.links[rank].receive(label, NOTHING.dtype)) for rank in sources}
    sending = {rank: arrays.pieces(x, _count(e, x)) for rank, x in outgoing.items()}
    filling = {rank: arrays.pieces(x, _count(e, x)) for rank, x in got.items()}
    while sending or filling:
        for to, source in _shifts(e):
            if (piece := _advance(sending, to)) is not None:
                e.links[to].send(label, piece)
            if (piece := _advance(filling, source)) is not None:
                e.links[source].receive_into(label, piece)
    return got


def _advance(streams: dict[int, Iterator[Array]], rank: int) -> Array | None:
    piece = next(streams[rank], None) if rank in streams else None
    if piece is None:
        streams.pop(rank, None)
    return piece


def all_gather(e: Epoch, label: Label, x: Array) -> list[Array]:
    got = exchange(e, label, dict.fromkeys(e.links, x), list(e.links))
    return [got[rank] if rank in got else x.copy() for rank in range(e.size)]


def gather(e: Epoch, label: Label, x: Array, root: int) -> list[Array] | None:
    if e.rank != root:
        exchange(e, label, {root: x}, [])
        return None
    got = exchange(e, label, {}, list(e.links))
    return [got[rank] if rank in got else x.copy() for rank in range(e.size)]


def scatter(e: Epoch, label: Label, parts: Sequence[Array], root: int) -> Array:
    if e.rank != root:
        return exchange(e, label, {}, [root])[root]
    exchange(e, label, {rank: parts[rank] for rank in e.links}, [])
    return parts[root].copy()
