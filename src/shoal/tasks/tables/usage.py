"""What a model does with its input columns, remembered so that a warm job imports no onnx."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from shoal.base.cache import code_digest, key_of
from shoal.runtime.loading.fallback import normalised
from shoal.tasks.feeder import Use

if TYPE_CHECKING:
    from shoal.runtime.model import Model


class InputUsage:
    """The graph is not read until something is asked."""

    def __init__(self, engine: Model) -> None:
        self._engine = engine

    @property
    def classical(self) -> bool:
        """Whether the model is a forest, a linear model or the like."""
        return bool(self._entry["classical"])

    def column(self, name: str, place: int) -> Use:
        """An input whose columns are not told apart has one use for all of them."""
        uses = self._entry["inputs"].get(name, [{}])
        return Use(**uses[place if len(uses) > 1 else 0])

    def apart(self, name: str) -> list[Use]:
        """The use of each of an input's columns, or none unless they are told apart."""
        return (
            [Use(**use) for use in self._entry["inputs"][name]]
            if name in self._entry["exact"]
            else []
        )

    @property
    def codes(self) -> dict[tuple[str, int], list[int]]:
        """By input and place, the values of the features that forests split only by equality."""
        return {(name, place): codes for name, place, codes in self._entry["codes"]}

    @property
    def ranks(self) -> dict[tuple[str, int], int]:
        """Likewise, the highest code of those that are split as an ordered category would be."""
        return {(name, place): top for name, place, top in self._entry["ranks"]}

    @property
    def features(self) -> list[tuple[str, int] | None]:
        """The input and place of each of the first forest's features, as far as that is known."""
        return [at and tuple(at) for at in self._entry["features"]]

    def overall(self, name: str) -> Use:
        """The worst that happens to a NaN anywhere in the input."""
        uses = [Use(**use) for use in self._entry["inputs"].get(name, [{}])]
        fates = {use.nan for use in uses}
        return Use(
            "misread" if "misread" in fates else "spread" if "spread" in fates else "handled",
            misreads_infinity=any(use.misreads_infinity for use in uses),
        )

    @cached_property
    def _entry(self) -> Any:
        info = self._engine.info
        # The core of a model with strings has lost the names of its categories.
        source, cache = info.original if info.strings else info.source, info.cache
        if source.is_in_orts_format():
            lists = ("exact", "codes", "ranks", "features")
            return {"classical": False, "inputs": {}, **dict.fromkeys(lists, ())}
        # A key covers the engine's code, but not the tracer's.
        key = key_of(source.digest, "uses", code_digest("tasks"))
        entry = cache.get_json("plans", key)
        if entry is None:
            from shoal.model.reading import proto
            from shoal.tasks.tables.tracing import trace

            entry = trace(normalised(source) if info.strings else proto.load(source))
            cache.put_json("plans", key, entry)
        return entry
