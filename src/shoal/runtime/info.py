"""What is known of a model without running it, whichever engine runs it."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from shoal.base.cache import Cache, key_of
from shoal.model.reading.source import ModelSource
from shoal.model.signature import Edge, Signature
from shoal.runtime.boundary.feeds import Boundary, Feed
from shoal.runtime.boundary.maps import Edges
from shoal.runtime.boundary.strings import StringInputs


@dataclass(frozen=True)
class Proven:
    """Each is None where the output is proven not to, and otherwise the reason."""

    mixes_rows: str | None
    reads_padding: str | None


class ModelInfo:
    """`original`, `signature` and `digests` are those of the model as it was given.

    `source` and `boundary` are those of its core, which has plain tensors in place of the `edges`.
    Whatever is learned from the source belongs in `cache`, so that a warm start imports no onnx.
    """

    def __init__(
        self,
        source: ModelSource,
        digests: list[str],
        cache: Cache,
        edges: Sequence[Edge],
        core: Signature,
        original: ModelSource | None = None,
    ) -> None:
        self.original = original or source
        self.source, self.digests, self.cache = source, digests, cache
        self.edges, self.boundary = Edges(edges, core, cache), Boundary(core)
        self.signature = self.edges.signature
        coded = [edge for edge in edges if edge.kind == "strings"]
        self.strings = StringInputs(coded, self.signature, cache) if coded else None

    def checked(self, feed: Feed) -> dict[str, Any]:
        """The feed for the core."""
        if self.strings:  # A model with maps for inputs keeps its strings.
            return self.boundary.feed(self.strings.coded(feed))
        return self.boundary.feed(self.edges.to_core(feed) if self.edges.inputs else feed)

    def outputs_from_core(self, names: Sequence[str], results: list[Any]) -> list[Any]:
        """As ONNX Runtime gives them: maps are dicts, and an output named twice is two arrays."""
        if len(names) > 1 and len(set(names)) < len(names):
            results = [copy.copy(x) if names[i] in names[:i] else x for i, x in enumerate(results)]
        return self.edges.from_core(names, results, dicts=True) if self.edges.outputs else results

    @cached_property
    def is_random(self) -> bool:
        """Whether the same feed may get another answer."""
        if self.source.is_in_orts_format():
            return True
        key = key_of(self.source.digest, "random")
        entry = self.cache.get_json("plans", key)
        if entry is None:
            from shoal.analysis.randomness import draws_random_numbers
            from shoal.model.reading import proto

            entry = {"is_random": draws_random_numbers(proto.load(self.source))}
            self.cache.put_json("plans", key, entry)
        return bool(entry["is_random"])

    @cached_property
    def proofs(self) -> dict[str, Proven]:
        """By output. These cover any model, but take a second to make the first time."""
        if self.source.is_in_orts_format():
            reason = "its graph cannot be read as ONNX"
            return dict.fromkeys(self.boundary.names, Proven(reason, reason))
        # The proofs read no external data, so the model's own file decides them.
        key = key_of(self.source.digest, "rows")
        entry = self.cache.get_json("plans", key)
        if entry is None:
            from shoal.analysis.rows import prove
            from shoal.model.reading import proto

            proofs = prove(proto.load(self.source)).items()
            entry = {name: asdict(Proven(p.mixes_rows, p.reads_padding)) for name, p in proofs}
            self.cache.put_json("plans", key, entry)
        return {name: Proven(**fields) for name, fields in entry.items()}
