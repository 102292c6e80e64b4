"""Divides a model among some members. All of this is done once, and kept in the cache."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict
from typing import Any

from onnx import helper

from shoal.analysis.rows import prove
from shoal.backends.mixed import MixedSession
from shoal.backends.ort import OrtSession, OrtSettings
from shoal.base.plurals import counted
from shoal.errors import ModelError, UnsupportedError
from shoal.model.inference.dimensions import shape_text
from shoal.model.reading import tensors
from shoal.model.signature import Signature
from shoal.sharding.split.annotations import Annotations
from shoal.sharding.split.derivation import Placements, derive, split_bytes
from shoal.sharding.split.graph import RUN_IT_WHOLE, UnsplitGraph
from shoal.sharding.split.member_graph import MemberGraph
from shoal.sharding.split.program import MemberProgram
from shoal.sharding.split.rewriting import rewrite
from shoal.sharding.split.segments import Segments

# With less of the weights split, every member would hold and run most of the model.
_LEAST_SPLIT = 0.25


def describe(graph: UnsplitGraph) -> dict[str, Any]:
    """What a member must know of the whole model, as JSON data."""
    place_nodes(graph, 1)
    if any(edge.name in graph.fed for edge in graph.edges):
        for proof in prove(graph.model).values():
            if proof.mixes_rows:
                raise graph.refusal(f"it takes maps, and {proof.mixes_rows}")
    return {
        "signature": asdict(_signature(graph)),
        "edges": list(map(asdict, graph.edges)),
        "weight_bytes": graph.weight_bytes,
        "never_empty": graph.never_empty(),
    }


class MemberShare:
    """One member's `program`, and the `segments` that it runs."""

    def __init__(self, graph: UnsplitGraph, rank: int, members: int) -> None:
        placements, basis, ignored = place_nodes(graph, members)
        own = rewrite(graph, placements, rank, members)
        self.segments = Segments(own)
        split = [basis, *_weights(graph, own), *_owners(graph, placements)]
        self.program = MemberProgram(self.segments.steps, split, ignored)


def place_nodes(graph: UnsplitGraph, members: int) -> tuple[Placements, str, list[str]]:
    """The placements, what they rest on, and which annotations they ignore."""
    configurations = [each for each in graph.model.configuration if each.num_devices > 0]
    configurations.sort(key=lambda each: abs(each.num_devices - members))
    readings = [(each, Annotations(graph, each, members)) for each in configurations]
    ignored = readings[0][1].notes if readings else []
    readings = [x for x in readings if any(any(p.gives) for p in x[1].placements.values())]
    if not readings or readings[0][0].num_devices != members:
        placements = derive(graph, members, {})
        split = split_bytes(graph, placements)
        if split and split >= _LEAST_SPLIT * graph.weight_bytes:
            basis = "the split is derived from the graph"
            if readings:
                basis += f", as no annotations are for {counted(members, 'device')}"
            return placements, basis, ignored
        if not readings:
            for name, value in graph.fed.items():
                if value.type.HasField("tensor_type") and graph.shape(name) is None:
                    raise UnsupportedError(
                        f"{graph.name} cannot be split: its input {name!r} has no declared shape",
                        hint=f"declare its axes, which may have any size; or {RUN_IT_WHOLE}",
                    )
            found = (
                f"only {split / graph.weight_bytes:.0%} of its weights are in"
                if split
                else "it has no"
            )
            reason = f"{found} attention heads, feed-forward layers or embedding tables"
            raise graph.refusal(", and ".join([reason, *ignored[:1]]))
    configuration, annotations = readings[0]
    basis = (
        f"the split follows the annotations of configuration {configuration.name!r}, "
        f"for {counted(configuration.num_devices, 'device')}"
    )
    return derive(graph, members, annotations.placements), basis, annotations.notes


def _weights(graph: UnsplitGraph, own: MemberGraph) -> Iterator[str]:
    # The pieces of a part come after it.
    cuts = {(name, cut.axis): cut for name, cut in reversed(own.weights.values()) if cut}
    for (name, axis), cut in reversed(cuts.items()):
        if len(shape := graph.shape(name) or ()) > 1:
            shares = ", ".join(f"{start}:{stop}" for start, stop in cut.shares)
            spelled = shape_text(shape)
            yield f"  {name} {spelled}: axis {axis} in {cut.units} units, by rank {shares}"


def _owners(graph: UnsplitGraph, placements: Placements) -> Iterator[str]:
    owners = [placement.owner for placement in placements.values()]
    for rank in sorted({owner for owner in owners if owner is not None}):
        yield f"  rank {rank} alone runs {counted(owners.count(rank), 'node')}"


def _signature(graph: UnsplitGraph) -> Signature:
    """As ONNX Runtime spells it, which is asked with inputs in place of the large weights."""
    model = deepcopy(graph.model)
    large = {name: t for name, t in graph.weights.items() if tensors.is_external(t)}
    inputs = [value for value in graph.model.graph.input if value.name in graph.fed]
    inputs += (helper.make_tensor_value_info(x, t.data_type, t.dims) for x, t in large.items())
    del model.graph.input[:], model.graph.initializer[:]
    model.graph.input.extend(inputs)
    model.graph.initializer.extend(t for name, t in graph.weights.items() if name not in large)
    settings = OrtSettings(1, optimise=False)
    try:
        found = OrtSession(model.SerializeToString, graph.name, settings).signature()
    except ModelError:
        found = MixedSession(lambda: model, graph.name, settings).signature()
    own = [arg for arg in found.inputs if arg.name not in large]
    return Signature(own, found.outputs, [], found.metadata)
