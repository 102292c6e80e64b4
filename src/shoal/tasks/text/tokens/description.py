"""The content of a tokenizer.json, in which single parts can be read and changed.

Nearly all of the file is the vocabulary, which would take Python longer to parse than a small job.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from shoal.tasks.text.recipe import Tokenizing

_DECODER = json.JSONDecoder()


class Description:
    def __init__(self, content: str) -> None:
        self.content = content

    def __getitem__(self, name: str) -> Any:
        return self._find(name)[0]

    def __setitem__(self, name: str, part: Any) -> None:
        was, start, stop = self._find(name)
        if part != was:
            self.content = self.content[:start] + json.dumps(part) + self.content[stop:]

    def _find(self, name: str) -> tuple[Any, int, int]:
        # A vocabulary may have the same key, but with a number.
        key = re.search(rf'"{name}"\s*:\s*(?=[{{\[n])', self.content)
        if key is None:
            self.content = self.content.replace("{", f'{{"{name}": null, ', 1)
            return self._find(name)
        part, stop = _DECODER.raw_decode(self.content, key.end())
        return part, key.end(), stop

    def steps(self, name: str) -> list[dict[str, Any]]:
        """Those of a part, which may be a Sequence of them."""
        return list(_flattened(self[name]))

    def adjust(self, settings: Tokenizing) -> None:
        normalizer, splitter = self["normalizer"] or {}, self["pre_tokenizer"] or {}
        if normalizer.get("type") == "BertNormalizer":
            stated = {k: v for k, v in settings.bert_normalizer if v is not None or "accents" in k}
            self["normalizer"] = normalizer | stated
        steps = self.steps("normalizer")
        has_lower_case = any(each["type"] == "Lowercase" or each.get("lowercase") for each in steps)
        if settings.lower_case and not has_lower_case:
            self["normalizer"] = {
                "type": "Sequence",
                "normalizers": [{"type": "Lowercase"}, *steps],
            }
        if settings.prefix_space is not None and splitter.get("type") == "ByteLevel":
            self["pre_tokenizer"] = splitter | {"add_prefix_space": settings.prefix_space}
        if settings.ends and (any(settings.ends) or self._has_template):
            self["post_processor"] = self._template(*settings.ends)

    @property
    def _has_template(self) -> bool:
        return any(x.get("special_tokens") or "cls" in x for x in self.steps("post_processor"))

    def _template(self, first: str | None, last: str | None) -> dict[str, Any]:
        def around(text: str, kind: int) -> list[Any]:
            parts = [("SpecialToken", first), ("Sequence", text), ("SpecialToken", last)]
            return [{part: {"id": name, "type_id": kind}} for part, name in parts if name]

        ids = {each["content"]: each["id"] for each in self["added_tokens"] or ()}
        special = {x: {"id": x, "ids": [ids[x]], "tokens": [x]} for x in (first, last) if x}
        return {
            "type": "TemplateProcessing",
            "single": around("A", 0),
            "pair": around("A", 0) + around("B", 1),
            "special_tokens": special,
        }


def _flattened(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if part and part.get("type") == "Sequence":
        [steps] = (value for value in part.values() if isinstance(value, list))
        for step in steps:
            yield from _flattened(step)
    elif part:
        yield part
