"""Gets a model's plan from the cache, or else makes it. A hit imports neither onnx nor ORT."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shoal.backends.ort import OrtSession, OrtSettings
from shoal.cache import Cache, digest, key_of
from shoal.errors import ModelError
from shoal.memory import allocate, release_freed
from shoal.model.signature import Signature
from shoal.model.source import ModelSource
from shoal.plan import codec
from shoal.plan.steps import Plan


class LostConstant(Exception):
    """The cache has a plan, but no longer all that it refers to."""


@dataclass
class Loaded:
    """`ort` runs the whole model. `fresh` holds the constants of a plan that was just made."""

    signature: Signature
    plan: Plan
    ort: OrtSession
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


def from_cache(source: ModelSource, cache: Cache, settings: OrtSettings) -> Loaded | None:
    entry = cache.get_json("plans", key_of(source.digest))
    if entry is None or any(source.neighbour_digest(f) != d for f, d in entry["external"].items()):
        return None
    ort = _whole_model(source, entry["external"], settings)
    return Loaded(Signature.from_json(entry["signature"]), codec.decode(entry["plan"]), ort, cache)


def from_model(source: ModelSource, cache: Cache, settings: OrtSettings) -> Loaded:
    from shoal.model import proto
    from shoal.plan.planner import make_plan

    files = proto.external_files(source)
    if files is None and source.head()[4:8] != b"ORTM":
        raise _not_a_model(source)
    external = {name: source.neighbour_digest(name) for name in files or ()}
    ort = _whole_model(source, external, settings)
    # ONNX Runtime is the judge of what is valid, and of how types and shapes are spelled.
    loaded = Loaded(ort.signature(), Plan((), (), ("not in ONNX's format",)), ort, cache)

    def store(content: memoryview) -> str:
        name = digest(content)
        cache.put("constants", name, content)
        loaded.fresh[name] = np.frombuffer(content, np.uint8)
        return name

    if files is not None:
        ort.unload()  # Planning needs the memory.
        loaded.plan = make_plan(proto.self_contained(source), store)
        release_freed()
    if settings.options is None:  # The user's options may have changed the signature.
        signature, plan = dataclasses.asdict(loaded.signature), codec.encode(loaded.plan)
        entry = {"signature": signature, "plan": plan, "external": external}
        cache.put_json("plans", key_of(source.digest), entry)
    return loaded


def _whole_model(
    source: ModelSource, external: dict[str, str], settings: OrtSettings
) -> OrtSession:
    def model() -> bytes | str:
        if any(source.neighbour_digest(name) != was for name, was in external.items()):
            raise ModelError(
                f"the weights of {source.name} changed after it was loaded", hint="load it again"
            )
        # Given a path, ONNX Runtime finds external data, and keeps no copy of the file.
        return str(source.path) if source.is_in_place() or external else source.read()

    return OrtSession(model, source.name, settings)


def _not_a_model(source: ModelSource) -> ModelError:
    head = source.head().lstrip().lower()
    if head.startswith(b"version https://git-lfs"):
        problem, hint = "is a Git LFS pointer", "fetch the file itself with `git lfs pull`"
    elif head.startswith((b"<!doctype", b"<html")):
        problem, hint = "is a web page", "download the raw file, or name it as hf://OWNER/REPO/PATH"
    elif not head:
        problem, hint = "is empty", "download or export it again"
    elif head.startswith(b"\x08"):
        problem, hint = "is cut short or damaged", "download or export it again"
    else:
        problem, hint = "is not an ONNX model", "export the model to ONNX first"
    return ModelError(f"{source.name} {problem}", hint=hint)
