"""A model that can be split, as far as it can be known without its weights.

Everything here comes from the cache if it can, and then imports neither onnx nor ONNX Runtime.
"""

from __future__ import annotations

from dataclasses import asdict
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from shoal.base.cache import Cache, code_digest, key_of
from shoal.errors import InputError, ModelError, UnsupportedError
from shoal.model.reading.skeleton import skeleton_of
from shoal.model.reading.source import ModelRecipe, ModelSource
from shoal.model.signature import Edge, Signature
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.info import ModelInfo
from shoal.sharding.split.program import MemberProgram

if TYPE_CHECKING:
    from shoal.sharding.split.division import MemberShare
    from shoal.sharding.split.graph import UnsplitGraph


class StoredModel(ModelInfo):
    """Refuses a model that cannot be split. Its `source` lacks the large weights."""

    def __init__(self, model: Any, cache: Cache) -> None:
        self.original = ModelSource(model)
        self.source = skeleton_of(self.original)
        self._division: tuple[tuple[int, int], MemberShare] | None = None
        self._made: tuple[tuple[int, int, int], bytes] | None = None
        key = key_of(self.original.digest, code_digest("sharding"))
        entry = cache.get_json("plans", key)
        files = entry["files"] if entry else self._graph.external_files
        self._stamps = self._stamp(files)
        self.external = {name: self.original.neighbour_digest(name) for name in files}
        digests = [self.original.digest, *self.external.values()]
        if entry is None or entry["digests"] != digests:
            from shoal.sharding.split.division import describe

            entry = describe(self._graph) | {"files": files, "digests": digests}
            cache.put_json("plans", key, entry)
        self._core = Signature.from_json(entry["signature"])
        edges = [Edge(**edge) for edge in entry["edges"]]
        super().__init__(self.source, digests, cache, edges, self._core, self.original)
        self.weight_bytes: int = entry["weight_bytes"]
        self._never_empty: list[str] = entry["never_empty"]

    def refuse_replaced_weights(self, ort_options: Any) -> None:
        """Parts are read from the model's files, so would give the old weights' answer."""
        from shoal.backends.ort_options import options_probe, try_on_probe
        from shoal.model.reading import proto

        probe = options_probe(proto.usable(self.source).model)
        if try_on_probe(ort_options, probe).replaces_weights:
            raise UnsupportedError(
                f"{self.source.name} cannot be split: its SessionOptions replace some weights",
                hint="save the model with those weights, or leave out `group`",
            )

    def program(self, rank: int, members: int) -> MemberProgram:
        key = self._key(rank, members)
        entry = self.cache.get_json("plans", key)
        if entry is not None:
            return MemberProgram.from_json(entry)
        program = self._divided(rank, members).program
        self.cache.put_json("plans", key, asdict(program))
        return program

    def segment(self, rank: int, members: int, number: int) -> ModelRecipe:
        make = partial(self._make_segment, rank, members, number)
        return ModelRecipe(self.original, self._key(rank, members, number), make)

    def forget_segment(self) -> None:
        self._made = None

    def sizes(self, feed: Feed) -> dict[str, int]:
        """By name. The split rests on a name's meaning one size, so the feed must bear that out."""
        sizes: dict[str, tuple[int, str]] = {}
        for arg in self._core.inputs:
            shape = getattr(feed.get(arg.name), "shape", ())
            for axis, (dim, size) in enumerate(zip(arg.shape, shape, strict=False)):
                name = dim if isinstance(dim, str) and dim not in "?" else f"{arg.name}[{axis}]"
                before, other = sizes.setdefault(name, (size, arg.name))
                if size != before:
                    raise InputError(
                        f"axis {axis} of {arg.name!r} has size {size}, "
                        f"but {name} is {before} in {other!r}",
                        hint="give axes of one name one size, or rename one with `shoal edit`",
                    )
                if not size and name in self._never_empty:
                    raise InputError(
                        f"axis {axis} of {arg.name!r} is empty, but the model shortens that axis",
                        hint="give it at least one entry, or run the model whole",
                    )
        return {name: size for name, (size, _) in sizes.items()}

    @cached_property
    def _graph(self) -> UnsplitGraph:
        from shoal.sharding.split.graph import UnsplitGraph

        return UnsplitGraph(self.original, self.source)

    def _divided(self, rank: int, members: int) -> MemberShare:
        from shoal.sharding.split.division import MemberShare

        if self._division is None or self._division[0] != (rank, members):
            self._division = (rank, members), MemberShare(self._graph, rank, members)
        return self._division[1]

    def _make_segment(self, rank: int, members: int, number: int) -> bytes:
        """An engine reads a new model several times over, so the last one is kept for it."""
        if self._made and self._made[0] == (rank, members, number):
            return self._made[1]
        self._made = None
        content = self._divided(rank, members).segments.model(number)
        if self._stamp(list(self._stamps)) != self._stamps:
            raise ModelError(
                f"the files of {self.original.name} changed after it was loaded", "load it again"
            )
        self._made = (rank, members, number), content
        return content

    def _stamp(self, files: list[str]) -> dict[str, tuple[int, ...]]:
        statuses = {name: self.original.neighbour(name).stat() for name in files}
        return {name: (s.st_ino, s.st_size, s.st_mtime_ns) for name, s in statuses.items()}

    def _key(self, *parts: int) -> str:
        return key_of(self.digests, code_digest("sharding"), parts)
