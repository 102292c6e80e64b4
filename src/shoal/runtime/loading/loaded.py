"""Gets a model's plan from the cache, or else makes it. A hit imports neither onnx nor ORT."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from shoal.backends.mixed import General, MixedSession
from shoal.backends.ort import OrtSession, OrtSettings
from shoal.base.cache import Cache, digest, key_of
from shoal.base.memory import allocate, release_freed
from shoal.errors import ModelError
from shoal.ir import codec
from shoal.ir.regions import OrtRegion, Plan
from shoal.model.reading.source import ModelSource
from shoal.model.signature import Edge, Signature
from shoal.runtime.loading.fallback import core_of, fallback_session

T = TypeVar("T")


class LostConstant(Exception):
    """The cache has a plan, but no longer all that it refers to."""


class ConstantStore:
    """Bytes by their digest. Those just made stay in memory if told to `hold`, or not cached."""

    def __init__(self, cache: Cache, *, hold: bool = False) -> None:
        self.cache, self._hold = cache, hold
        self._fresh: dict[str, NDArray[np.uint8]] = {}
        self._stored: set[str] = set()

    def store(self, content: memoryview | bytes) -> str:
        name = digest(content)
        if name in self._stored:  # Renaming over a file makes some systems wait for the disk.
            return name
        if not self.cache.put("constants", name, content) or self._hold:
            self._fresh[name] = np.frombuffer(content, np.uint8)
        self._stored.add(name)
        return name

    def read(self, name: str, *, mapped: bool = False) -> NDArray[np.uint8]:
        if name in self._fresh:
            content = allocate(len(self._fresh[name]))
            content[:] = self._fresh[name]
            return content
        found = self.cache.get("constants", name, mapped=mapped)
        if found is None:
            raise LostConstant(name)
        return found


class Rereader:
    """Reads constants again long after loading. If the cache has lost them, they are made anew."""

    def __init__(self, source: ModelSource, cache: Cache, settings: OrtSettings) -> None:
        self._source, self._settings = source, settings
        self._constants = ConstantStore(cache, hold=True)

    def __call__(self, name: str) -> NDArray[np.uint8]:
        with suppress(LostConstant):
            return self._constants.read(name)
        from shoal.runtime.loading.preparing import prepare

        prepare(self._source, self._constants.store, self._settings)
        try:
            return self._constants.read(name)
        except LostConstant:
            raise ModelError(
                f"the files of {self._source.name} changed after it was loaded", "load it again"
            ) from None


@dataclass(frozen=True)
class Loaded:
    """The model's core: all of it but the `edges`. `general` runs it whole, without kernels.

    `digests` are the original file's, then those of its external data in order of their names.
    `probe` names the model of `options_probe`, and `rewrites_off` are as in `OrtSettings`.
    `region_sessions` are those from `session_of` that are still in use.
    """

    original: ModelSource
    source: ModelSource
    digests: list[str]
    edges: list[Edge]
    signature: Signature
    plan: Plan
    general: General
    constants: ConstantStore
    probe: str | None
    reread: Rereader
    rewrites_off: list[str] | None = None
    region_sessions: WeakSet[General] = field(default_factory=WeakSet)

    def session_of(self, region: OrtRegion, threads: int) -> General:
        """Not yet loaded. A region needs no more than ONNX Runtime unless the whole model does."""
        content, name = bytes(self.constants.read(region.model)), "a region of the model"
        settings = OrtSettings(threads, rewrites_off=self.rewrites_off)
        session: General
        if isinstance(self.general, OrtSession):
            session = OrtSession(lambda: content, name, settings)
        else:
            import onnx

            session = MixedSession(lambda: onnx.ModelProto.FromString(content), name, settings)
        self.region_sessions.add(session)
        return session


def load(source: ModelSource, cache: Cache, settings: OrtSettings, use: Callable[[Loaded], T]) -> T:
    """Returns `use(the model)`, which is called again if the cache has lost a constant."""
    key = key_of(source.digest)
    entry = cache.get_json("plans", key)
    if entry and all(source.neighbour_digest(f) == d for f, d in entry["external"].items()):
        try:
            return use(_from_entry(source, entry, ConstantStore(cache), settings))
        except LostConstant:
            pass
    from shoal.runtime.loading.preparing import prepare

    def anew(constants: ConstantStore) -> T:
        entry = prepare(source, constants.store, settings)
        release_freed()
        cache.put_json("plans", key, entry)
        return use(_from_entry(source, entry, constants, settings))

    return with_new_constants(cache, anew)


def with_new_constants(cache: Cache, build: Callable[[ConstantStore], T]) -> T:
    """If somebody cleans the cache meanwhile, it is built again with its constants in memory."""
    with suppress(LostConstant):
        return build(ConstantStore(cache))
    return build(ConstantStore(cache, hold=True))


def left_to_ort(reason: str) -> Plan:
    return Plan((), (), (reason,))


def as_it_stands(source: ModelSource, ort: General, cache: Cache, reason: str) -> Loaded:
    """The model left wholly to a session of ONNX Runtime, edges and all."""
    plan = left_to_ort(reason)
    constants, reread = ConstantStore(cache), Rereader(source, cache, OrtSettings(1))
    return Loaded(
        source, source, [source.digest], [], ort.signature(), plan, ort, constants, None, reread
    )


def _from_entry(
    source: ModelSource, entry: dict[str, Any], constants: ConstantStore, settings: OrtSettings
) -> Loaded:
    external = entry["external"]
    digests = [source.digest, *(external[name] for name in sorted(external))]
    original, settings = source, replace(settings, rewrites_off=entry["rewrites_off"])
    if entry["core"]:
        source, external = core_of(source, bytes(constants.read(entry["core"]))), {}
    return Loaded(
        original,
        source,
        digests,
        [Edge(**edge) for edge in entry["edges"]],
        Signature.from_json(entry["signature"]),
        codec.decode(entry["plan"]),
        fallback_session(source, external, settings, entry["mixed"], entry["respell"]),
        constants,
        entry["probe"],
        Rereader(original, constants.cache, settings),
        entry["rewrites_off"],
    )
