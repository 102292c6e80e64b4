"""All that is done once for a model. The result is JSON data for the cache."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import onnx
from onnx import TensorProto

from shoal import operators
from shoal.analysis.strings import strip_edges
from shoal.analysis.workarounds import rewrites
from shoal.analysis.workarounds.aborts import aborting_layers
from shoal.analysis.workarounds.departures import departures
from shoal.analysis.workarounds.summing import inexact_sums
from shoal.backends.ort import OrtSettings
from shoal.backends.ort_options import options_probe
from shoal.base.side_threads import side_threads
from shoal.errors import ModelError
from shoal.ir import codec
from shoal.ir.regions import OrtRegion, Plan
from shoal.model.graph import opsets
from shoal.model.graph.value_types import is_narrow
from shoal.model.reading import proto, tensors
from shoal.model.reading.foreign import refuse_foreign
from shoal.model.reading.skeleton import skeleton_of
from shoal.model.reading.source import OWN_FILE, ModelSource
from shoal.operators.registry import Trait
from shoal.operators.spatial.exact_resize import inexact_resizes
from shoal.plan.planner import make_plan
from shoal.runtime.loading.fallback import core_of, fallback_session
from shoal.runtime.loading.soundness import Outline, judge

Store = Callable[[memoryview | bytes], str]

# No message holds 2 GiB, so a larger model can be changed only in pieces.
_MOST_MESSAGE_BYTES = 3 << 29
# Parsing a smaller file takes no longer than finding its weights.
_LEAST_SKELETON_BYTES = 16 << 20
# Only the planner reads such weights, straight from their files.
_LEAST_MATRIX_BYTES = 1 << 19
_MATRIX_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT8, TensorProto.UINT8)


def prepare(source: ModelSource, store: Store, settings: OrtSettings) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "external": {},
        "core": None,
        "edges": [],
        "mixed": False,
        "respell": False,
        "probe": None,
        "rewrites_off": sorted(rewrites.ALWAYS_OFF),
    }
    # These sessions only show that the model loads, and what it takes and gives.
    settings = replace(settings, rewrites_off=entry["rewrites_off"], will_run=False)
    if source.is_in_orts_format():
        signature = fallback_session(source, {}, settings, mixed=False).signature()
        plan = Plan((), (), ("the file is in ONNX Runtime's own format",))
        return entry | {"signature": asdict(signature), "plan": codec.encode(plan)}

    original, stored = source, tensors.ExternalData(source)
    model, files = without_matrices(source, stored)
    entry["probe"] = store(options_probe(model))
    external = entry["external"] = {name: source.neighbour_digest(name) for name in files}
    mixed = opsets.normalise(model) or proto.functions_differ(model)
    has_functions, model = bool(model.functions), proto.inlined(model, source.name)
    if edges := strip_edges(model):
        stored.embed(model.graph.initializer)
        source, external, mixed = core_of(source, model.SerializeToString()), {}, False
        entry |= {"core": store(bytes(source.read())), "edges": list(map(asdict, edges))}
    departing = [each.node for each in departures(model)]
    # Where ONNX Runtime only loses digits, it still shows that the model is sound, and far sooner.
    is_doubted = not all(operators.has(node, Trait.DEPARTS_IN_DIGITS) for node in departing)
    mixed = mixed or _has_narrow_edge(model) or is_doubted

    outline = None if mixed or has_functions else Outline.of(model)
    with side_threads(1) as aside:
        verdict = aside.submit(judge, original, source, external, outline, settings, mixed)
        if not outline:  # The weights would be in memory twice.
            verdict.result()
        try:
            entry |= _planned(model, store, stored)
        finally:  # A faulty model may have made the planner fail, and the verdict says why.
            signature, mixed = verdict.result()
    mixed = mixed or entry["mixed"] or bool(departing)
    return entry | {"mixed": mixed, "signature": asdict(signature)}


def _planned(model: onnx.ModelProto, store: Store, stored: tensors.ExternalData) -> dict[str, Any]:
    """The plan, and how the general back ends must run what it leaves to them."""
    weights = sum(tensors.byte_size(t.data_type, t.dims) for t in model.graph.initializer)
    fits, resizes = weights <= _MOST_MESSAGE_BYTES, bool(inexact_resizes(model))
    respell = resizes or (fits and bool(inexact_sums(model) or aborting_layers(model)))
    plan = make_plan(model, store, stored)
    # Few feeds of a wholly compiled model ever reach ONNX Runtime, whose session then finds them.
    needs_ort = not plan.regions or any(isinstance(each, OrtRegion) for each in plan.regions)
    return {
        "plan": codec.encode(plan),
        "mixed": resizes and not fits,
        "respell": respell,
        "rewrites_off": rewrites.to_turn_off(model) if needs_ort else None,
    }


def without_matrices(
    source: ModelSource, stored: tensors.ExternalData
) -> tuple[onnx.ModelProto, list[str]]:
    """And the files of its external data. Parsing copies each weight, and so does reading one."""
    parsed = parsed_lightly(source)
    files = [name for name in parsed.external_files if name != OWN_FILE]
    left = {id(t): t for t in parsed.model.graph.initializer if _is_large_matrix(t)}
    stored.embed(tensor for tensor in parsed.external if id(tensor) not in left)
    return parsed.model, files


def parsed_lightly(source: ModelSource) -> proto.Parsed:
    """The weights of a large file stay there, as external data in `OWN_FILE`."""
    if not source.recipe and source.size >= _LEAST_SKELETON_BYTES:
        refuse_foreign(source.name, source.head())
        with suppress(ModelError):  # The whole file has the right words for what is wrong.
            return proto.usable(skeleton_of(source))
    return proto.usable(source)


def _is_large_matrix(tensor: TensorProto) -> bool:
    is_large = tensors.byte_size(tensor.data_type, tensor.dims) >= _LEAST_MATRIX_BYTES
    return is_large and len(tensor.dims) > 1 and tensor.data_type in _MATRIX_TYPES


def _has_narrow_edge(model: onnx.ModelProto) -> bool:
    weights = {tensor.name for tensor in model.graph.initializer}
    values = (*model.graph.input, *model.graph.output)
    return any(is_narrow(value.type) for value in values if value.name not in weights)
