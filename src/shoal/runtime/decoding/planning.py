"""Plans a decoder's step for one sequence. This is done once for a model, and needs onnx."""

from collections.abc import Sequence

import onnx

from shoal.analysis.inference import analyse
from shoal.base.sizes import Shape
from shoal.ir.graph import Graph, Node, require
from shoal.ir.parts import symbols_in
from shoal.ir.regions import CompiledRegion
from shoal.ir.steps import Tensor
from shoal.model.graph import opsets
from shoal.model.reading import proto
from shoal.model.reading.tensors import MappedData
from shoal.model.signature import NodeArg, numpy_dtype
from shoal.plan.decoding.last_tokens import every_token, last_tokens
from shoal.plan.decoding.sharing import with_equal_slots
from shoal.plan.decoding.step import Lowered, grown_in_place, past_in, unrounded
from shoal.plan.planner import Store
from shoal.runtime.decoding import roles
from shoal.runtime.decoding.files import DecoderFiles, GraphFile
from shoal.runtime.decoding.roles import CAPACITY, ENCODER_LENGTH, NEW, PAST, WANTED, CacheTensor
from shoal.runtime.loading.preparing import without_matrices


def plan_step(files: DecoderFiles, cache: Sequence[CacheTensor], store: Store) -> CompiledRegion:
    """It gives the wanted logits, and writes to its inputs. Raises `NoKernel` if there is none."""
    require(all(each.axis is not None for each in cache), "it has a recurrent state")
    given = _given(files.step, cache, has_past=True)
    lowered = Lowered(*_read(files.step), given, NEW)
    g = lowered.g
    logits = every_token(g, lowered.output(roles.LOGITS), NEW)
    growing = [(given[x.past], lowered.output(x.present)) for x in cache if not x.is_cross]
    logits = grown_in_place(g, logits, growing)
    logits = g.map("cast", last_tokens(g, logits, 0, WANTED), dtype="float32")
    region = lowered.region({roles.LOGITS: logits}, store)
    start = {str(NEW): 1, str(PAST): 0}
    for guard in region.guards:
        is_known = start.keys() >= set(symbols_in(guard))
        require(not is_known or guard.holds(start), f"it cannot start, as it needs that {guard}")
    return with_equal_slots(region)


def plan_cross(files: DecoderFiles, cache: Sequence[CacheTensor], store: Store) -> CompiledRegion:
    """It gives cross-attention's cache, under the names of the pasts, from the encoder's output."""
    graph = files.first or files.step
    lowered = Lowered(*_read(graph), _given(graph, cache, has_past=False), NEW)
    outputs = {x.past: unrounded(lowered.output(x.present)) for x in cache if x.is_cross}
    region = lowered.region(outputs, store)
    from_encoder = {roles.ENCODED, roles.ENCODER_MASK}
    require(from_encoder.issuperset(x.name for x in region.inputs), "its cross-attention changes")
    shapes = [each.shape_at(ENCODER_LENGTH) for each in cache if each.is_cross]
    require([x.shape for x in region.outputs] == shapes, "its cross-attention has other sizes")
    return region


def _read(graph: GraphFile) -> tuple[onnx.ModelProto, MappedData]:
    stored = MappedData(graph.source)
    model, _ = without_matrices(graph.source, stored)
    # Loading the graph as it stands has the words for any fault.
    require(all(fault.is_warning for fault in analyse(model).faults), "the model has a fault")
    opsets.normalise(model)
    for node in model.graph.node:
        # A cache that keeps every token gives the same logits, since the window hides the rest.
        for attribute in [x for x in node.attribute if x.name == "sliding_window_cache"]:
            node.attribute.remove(attribute)
    return proto.inlined(model, graph.source.name), stored


def _given(graph: GraphFile, cache: Sequence[CacheTensor], *, has_past: bool) -> dict[str, Node]:
    """What each input is for one sequence. Its mask hides nothing, since there is no padding."""
    g, tensors = Graph(), {each.past: each for each in cache}
    past = PAST if has_past else 0

    def node(arg: NodeArg) -> Node:
        name, dtype = arg.name, str(numpy_dtype(arg))
        by_token: Shape = (*[1] * (len(arg.shape) - 1), NEW)
        if name in roles.MASKS:
            require(len(arg.shape) == 2, "its mask is not a row of tokens")
            return g.full((1, past + NEW), 1, dtype)
        if name == roles.BRANCH:
            return g.const([has_past])
        if name in roles.KEPT_LOGITS:
            return g.full((1,) * len(arg.shape), 1, dtype)
        if name == roles.ZEROS:
            return g.full(by_token, 0, dtype)
        if name in roles.TOKENS or name in roles.POSITIONS:
            return g.node("input", (), by_token, dtype, name=name)
        if name not in tensors:
            width = arg.shape[2:]
            require(all(isinstance(x, int) for x in width), "the encoder's width is not stated")
            return g.node("input", (), (1, ENCODER_LENGTH, *width), dtype, name=name)  # type: ignore[arg-type]
        kept = cached(tensors[name])
        return kept if kept.dtype == dtype else g.map("halve", kept, dtype=dtype)

    def cached(x: CacheTensor) -> Node:
        if x.is_cross:
            return g.node("input", (), x.shape_at(ENCODER_LENGTH), x.dtype, name=x.past)
        assert x.axis is not None
        return past_in(g, Tensor(x.past, x.dtype, x.shape_at(CAPACITY)), x.axis, past)

    return {arg.name: node(arg) for arg in graph.inputs}
