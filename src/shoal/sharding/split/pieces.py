"""Runs a node with a very large matrix as several nodes, each with some of the member's units.

Loading a segment takes about three times its weights for a moment. So that a member's peak memory
stays near what it holds in the end, no segment should have more than a small share of that.
"""

from copy import deepcopy
from dataclasses import replace

import onnx
from onnx import helper

from shoal.model.graph.nodes import attributes_of, op_of, set_attribute
from shoal.model.inference.facts import Fact
from shoal.model.shards.cuts import Cut, Partial, Sharding, even_shares
from shoal.sharding.split.member_graph import MemberGraph

_LEAST_BYTES, _MOST_BYTES = 8 << 20, 512 << 20
_SHARE_OF_PART = 0.1


def segment_bytes(weight_bytes: int, members: int) -> int:
    """The most weights that a segment should have."""
    return min(max(_LEAST_BYTES, int(_SHARE_OF_PART * weight_bytes / members)), _MOST_BYTES)


def in_pieces(member: MemberGraph, node: onnx.NodeProto, placement: Sharding) -> onnx.NodeProto:
    """The node as it is, or one that puts together the pieces that this adds."""
    spread = placement.gives[0]
    cut = spread.over if isinstance(spread, Partial) else spread
    if not isinstance(cut, Cut) or op_of(node) not in ("MatMul", "Gemm", "Gather"):
        return node
    own = cut.own_units(member.rank)
    taken = {place: each for place, each in enumerate(placement.takes) if each}
    chains = {place: _from_weight(member, node.input[place]) for place in taken}
    size = max((member.bytes(chain[0]) for chain in chains.values() if chain), default=0)
    count = min(own, -(-size // member.segment_bytes))
    # In a fused matrix, a range of units is not one range of columns.
    ends = [(node.input[place], each) for place, each in taken.items()]
    if cut is spread:
        ends.append((node.output[0], cut))
    ends += [(x[0], member.weights[x[0]][1] or cut) for x in chains.values() if x]
    if count < 2 or not all(_length(member, x, each) == own * each.sections[0] for x, each in ends):
        return node
    results: list[str] = []
    for start, stop in even_shares(own, count):
        piece = deepcopy(node)
        piece.ClearField("name")
        for place, each in taken.items():
            piece.input[place] = _piece(member, node.input[place], each, chains[place], start, stop)
        fact = member.fact(node.output[0])
        piece.output[0] = member.declare(
            _narrowed(fact, cut, stop - start) if cut is spread else fact
        )
        if start and cut is not spread and node.op_type == "Gemm":
            set_attribute(piece, "beta", 0.0)
        member.append(piece, may_repeat=False)
        results += piece.output
    if cut is spread:
        return helper.make_node("Concat", results, node.output, node.name, axis=cut.axis)
    return helper.make_node("Sum", results, node.output, node.name)


def _from_weight(member: MemberGraph, name: str) -> tuple[str, list[onnx.NodeProto]] | None:
    """The part of a weight that a value is, and the nodes that only turn or convert it."""
    nodes: list[onnx.NodeProto] = []
    while (maker := member.makers.get(name)) and maker.op in ("Transpose", "Identity", "Cast"):
        nodes, name = [maker.proto, *nodes], maker.proto.input[0]
    return (name, nodes) if name in member.weights and member.weights[name][1] else None


def _piece(
    member: MemberGraph,
    name: str,
    cut: Cut,
    chain: tuple[str, list[onnx.NodeProto]] | None,
    start: int,
    stop: int,
) -> str:
    """Some of a member's units of a value, counted from its first."""
    if chain is None:
        [width] = cut.sections
        piece = member.declare(_narrowed(member.fact(name), cut, stop - start))
        return member.slice(name, start * width, stop * width, cut.axis, into=piece)
    weight, stored = member.weights[chain[0]]
    assert stored
    first = stored.shares[member.rank][0]
    piece = member.declare(_narrowed(member.fact(chain[0]), stored, stop - start))
    shares = ((first + start, first + stop),) * len(stored.shares)
    member.weights[piece] = weight, replace(stored, shares=shares)
    for node in chain[1]:
        piece = member.add(node.op_type, piece, into=member.declare(Fact()), **attributes_of(node))
    return piece


def _length(member: MemberGraph, name: str, cut: Cut) -> object:
    return (member.fact(name).shape or ())[cut.axis]


def _narrowed(fact: Fact, cut: Cut, units: int) -> Fact:
    shape = list(fact.shape or ())
    shape[cut.axis] = units * cut.sections[0]
    return Fact(tuple(shape), fact.type)
