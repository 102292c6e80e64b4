"""Gets a model's plan from the cache, or else makes it. A hit imports neither onnx nor ORT."""

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from shoal.backends.mixed import General, MixedSession
from shoal.backends.ort import OrtSession, OrtSettings
from shoal.cache import Cache, digest, key_of
from shoal.errors import ModelError
from shoal.memory import allocate, release_freed
from shoal.model.signature import Signature
from shoal.model.source import ModelSource
from shoal.plan import codec
from shoal.plan.steps import OrtRegion, Plan

if TYPE_CHECKING:
    import onnx


class LostConstant(Exception):
    """The cache has a plan, but no longer all that it refers to."""


@dataclass
class Loaded:
    """`ort` runs the whole model without kernels. `fresh` holds the constants of a plan that was just made."""

    signature: Signature
    plan: Plan
    ort: General
    cache: Cache
    fresh: dict[str, NDArray[np.uint8]] = field(default_factory=dict)

    def constant(self, name: str) -> NDArray[np.uint8]:
        if name in self.fresh:
            content = allocate(len(self.fresh[name]))
            content[:] = self.fresh[name]
            return content
        found = self.cache.get("constants", name)
        if found is None:
            raise LostConstant(name)
        return found

    def session_of(self, region: OrtRegion, threads: int) -> General:
        """Not yet loaded. A region needs no more than ONNX Runtime unless the whole model does."""
        content, name = bytes(self.constant(region.model)), "a region of the model"
        if isinstance(self.ort, OrtSession):
            return OrtSession(lambda: content, name, OrtSettings(threads))
        import onnx

        return MixedSession(lambda: onnx.ModelProto.FromString(content), name, OrtSettings(threads))


def from_cache(source: ModelSource, cache: Cache, settings: OrtSettings) -> Loaded | None:
    entry = cache.get_json("plans", key_of(source.digest))
    if entry is None or any(source.neighbour_digest(f) != d for f, d in entry["external"].items()):
        return None
    ort = _whole_model(source, entry["external"], settings, entry["mixed"])
    return Loaded(Signature.from_json(entry["signature"]), codec.decode(entry["plan"]), ort, cache)


def from_model(source: ModelSource, cache: Cache, settings: OrtSettings) -> Loaded:
    if source.head()[4:8] == b"ORTM":
        ort = _whole_model(source, {}, settings, mixed=False)
        return Loaded(ort.signature(), Plan((), (), ("the file is in its own format",)), ort, cache)
    from shoal.model import proto
    from shoal.plan.planner import make_plan

    mixed = _needs_more_than_ort(source)
    external = {name: source.neighbour_digest(name) for name in proto.external_files(source) or ()}
    whole = _whole_model(source, external, settings, mixed)
    if not mixed:
        try:
            whole.load()
        except ModelError:
            whole, mixed = _whole_model(source, external, settings, mixed=True), True
    if mixed:  # The reference evaluator would run nonsense that ONNX Runtime refuses.
        _require_sound(source)
    signature, fresh = whole.signature(), {}

    def store(content: memoryview) -> str:
        name = digest(content)
        cache.put("constants", name, content)
        fresh[name] = np.frombuffer(content, np.uint8)
        return name

    whole.unload()  # Planning needs the memory.
    plan = make_plan(_prepared(source), store)
    release_freed()
    if settings.options is None:  # The user's options may have changed the signature.
        entry = {"signature": dataclasses.asdict(signature), "plan": codec.encode(plan)}
        entry |= {"external": external, "mixed": mixed}
        cache.put_json("plans", key_of(source.digest), entry)
    return Loaded(signature, plan, whole, cache, fresh)


def _needs_more_than_ort(source: ModelSource) -> bool:
    """Whether ONNX Runtime would go wrong on this model, even if it loaded it."""
    from shoal.backends.division import is_narrow
    from shoal.model import opsets, proto
    from shoal.model.departures import departures

    model = proto.load(source)
    weights = {tensor.name for tensor in model.graph.initializer}
    edges = (v for v in (*model.graph.input, *model.graph.output) if v.name not in weights)
    return (
        opsets.normalise(model) or any(is_narrow(v.type) for v in edges) or any(departures(model))
    )


def _require_sound(source: ModelSource) -> None:
    from shoal.model.check import faults

    found = [fault for fault in faults(source) if not fault.is_warning]
    if found:
        first, others = (
            found[0],
            f"; `shoal check` lists all {len(found)} faults" * (len(found) > 1),
        )
        place = f"{first.operator} node {first.node!r}: " if first.operator else ""
        raise ModelError(
            f"{source.name} cannot be run: {place}{first.cause}", first.remedy + others
        )


def _prepared(source: ModelSource) -> "onnx.ModelProto":
    from shoal.model import opsets, proto

    model = proto.self_contained(source)
    opsets.normalise(model)
    return model


def _whole_model(
    source: ModelSource, external: dict[str, str], settings: OrtSettings, mixed: bool
) -> General:
    def check_weights() -> None:
        if any(source.neighbour_digest(name) != was for name, was in external.items()):
            raise ModelError(
                f"the weights of {source.name} changed after it was loaded", hint="load it again"
            )

    def prepared() -> "onnx.ModelProto":
        check_weights()
        return _prepared(source)

    def as_it_stands() -> bytes | str:
        check_weights()
        # Given a path, ONNX Runtime finds external data, and keeps no copy of the file.
        return str(source.path) if source.is_in_place() or external else source.read()

    if mixed:
        return MixedSession(prepared, source.name, settings)
    return OrtSession(as_it_stands, source.name, settings)
