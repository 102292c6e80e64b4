"""Reads ONNX's multi-device annotations. Device d is the member of rank d.

They are hints, which no checker looks at. So one that is invalid, or that cannot be followed, is
passed over with a note, and never changes an answer.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import onnx

from shoal.model.graph.view import OnnxNode
from shoal.model.shards.cuts import Cut, Owned, Sharding, Spread, even_shares
from shoal.model.shards.site import reshaped
from shoal.sharding.split import rules
from shoal.sharding.split.derivation import Placements
from shoal.sharding.split.graph import UnsplitGraph


class _Unusable(Exception):
    """Its text completes "it ..."."""


class Annotations:
    """The `placements` under one configuration. One for another number of devices is stretched."""

    def __init__(
        self, graph: UnsplitGraph, configuration: onnx.DeviceConfigurationProto, members: int
    ) -> None:
        self._graph, self._members, self._devices = graph, members, configuration.num_devices
        self.placements: Placements = {}
        self.notes: list[str] = []
        self._spreads: dict[str, Spread] = {}
        entries = [
            [
                e
                for e in node.proto.device_configurations
                if e.configuration_id == configuration.name
            ]
            for node in graph.nodes
        ]
        staged = (e for own in entries for e in own if e.HasField("pipeline_stage"))
        self._stages = sorted({entry.pipeline_stage for entry in staged})
        for i, (node, own) in enumerate(zip(graph.nodes, entries, strict=True)):
            try:
                placement = self._stated(node, own[0]) if own else None
            except _Unusable as reason:
                self.notes.append(f"the annotation of {node.label} is ignored: it {reason}")
                placement = None
            if placement := placement or self._inherited(i):
                self.placements[i] = placement
                self._spreads |= zip(node.outputs, placement.gives, strict=True)

    def _stated(self, node: OnnxNode, entry: onnx.NodeDeviceConfigurationProto) -> Sharding | None:
        specs = {spec.tensor_name: self._spread(node, spec) for spec in entry.sharding_spec}
        cuts = {name: cut for name, cut in specs.items() if isinstance(cut, Cut)}
        owners = [spread.rank for spread in specs.values() if isinstance(spread, Owned)]
        if cuts:
            gives = [cuts.get(name) for name in node.outputs]
            takes = [cuts.get(name) for name in node.inputs]
            if placement := self._taking(node, takes) or rules.giving(self._graph, node, gives):
                return placement
            raise _Unusable("splits the node in a way that its operator does not allow")
        if owners:
            return owned_by(node, owners[-1])
        if entry.HasField("pipeline_stage"):
            stage = self._stages.index(entry.pipeline_stage)
            return owned_by(node, stage * self._members // max(len(self._stages), self._members))
        if specs and specs.keys() >= {x for x in node.inputs if x in self._graph.constants}:
            return Sharding((None,) * len(node.inputs), (None,) * len(node.outputs))
        return None

    def _inherited(self, i: int) -> Sharding | None:
        node = self._graph.nodes[i]
        spreads = [self._spreads.get(name) for name in node.inputs]
        if node.op == "Shape":
            return None
        if owners := [spread.rank for spread in spreads if isinstance(spread, Owned)]:
            return owned_by(node, max(owners))
        return self._taking(node, [x if isinstance(x, Cut) else None for x in spreads])

    def _taking(self, node: OnnxNode, takes: list[Cut | None]) -> Sharding | None:
        """A placement that takes these inputs so cut, and the others as it needs them."""
        given = {place: cut for place, cut in enumerate(takes) if cut}
        options = (x for place, cut in given.items() for x in self._options(node, place, cut))
        for placement in filter(None, options):
            if all(placement.takes[place] == cut for place, cut in given.items()):
                return placement
        return None

    def _options(self, node: OnnxNode, place: int, cut: Cut) -> Iterator[Sharding | None]:
        graph = self._graph
        shapes = [graph.shape(name) or () for name in node.outputs]
        if rules.summed_axes(graph, node).get(place) == cut.axis:
            yield rules.summing(graph, node, cut)
        if node.op in rules.RESHAPES:
            before = graph.shape(node.inputs[0]) or ()
            yield rules.giving(graph, node, [reshaped(cut, before, shapes[0])])
        for axis in range(min(map(len, shapes))):
            yield rules.giving(graph, node, [replace(cut, axis=axis)] * len(shapes))
            if all(isinstance(shape[axis], int) for shape in shapes):
                widths = [shape[axis] // cut.units for shape in shapes]
                cuts = [replace(cut, axis=axis, sections=(width,)) for width in widths]
                yield rules.giving(graph, node, cuts)

    def _spread(self, node: OnnxNode, spec: onnx.ShardingSpecProto) -> Spread:
        name = spec.tensor_name
        if name not in (*node.inputs, *node.outputs):
            raise _Unusable(f"names {name!r}, which is neither an input nor an output")
        groups = {entry.key: list(entry.value) for entry in spec.index_to_device_group_map}
        holders = [groups.get(device, [device]) for device in spec.device]
        devices = [device for group in holders for device in group]
        if not all(holders) or not all(0 <= device < self._devices for device in devices):
            raise _Unusable(f"names a device other than 0 to {self._devices - 1}")
        split = [
            (dim, at)
            for dim in spec.sharded_dim
            for at, simple in enumerate(dim.simple_sharding)
            if simple.num_shards != 1
        ]
        if not split:
            is_alone = len(set(devices)) == 1 < self._devices
            return Owned(devices[0] * self._members // self._devices) if is_alone else None
        if len(split) > 1:
            raise _Unusable(f"splits {name!r} along more than one axis")
        return self._cut(name, *split[0], holders or [[d] for d in range(self._devices)])

    def _cut(self, name: str, dim: onnx.ShardedDimProto, at: int, holders: list[list[int]]) -> Cut:
        shape, count = self._graph.shape(name) or (), dim.simple_sharding[at].num_shards
        if not -len(shape) <= dim.axis < len(shape):
            raise _Unusable(f"splits axis {dim.axis} of {name!r}, which has {len(shape)} axes")
        shard_of = {device: shard for shard, group in enumerate(holders) for device in group}
        if count != len(holders) or len(shard_of) < sum(map(len, holders)):
            raise _Unusable(f"does not give each of the {count} shards of {name!r} its own devices")
        # Several entries tell of axes that were merged into one.
        merged = [simple.dim_value for simple in dim.simple_sharding]
        size, width = shape[dim.axis], math.prod(merged[at + 1 :])
        size = merged[at] if len(merged) > 1 else size
        if not isinstance(size, int) or size < count or width < 1:
            raise _Unusable(f"splits an axis of {name!r} that has no fixed size of {count} or more")
        count = count if self._devices == self._members else min(size, self._members)
        units = size if size % count else count
        shards = even_shares(units, count)
        if self._devices != self._members:
            shard_of = {}
        shares = tuple(shards[shard_of.get(rank, rank % count)] for rank in range(self._members))
        cut = Cut(dim.axis % len(shape), units, (size // units * width,), shares)
        if not rules.fits(self._graph, name, cut):
            raise _Unusable(f"does not fit the type and shape of {name!r}")
        return cut


def owned_by(node: OnnxNode, rank: int) -> Sharding:
    return Sharding((None,) * len(node.inputs), (Owned(rank),) * len(node.outputs), rank)
