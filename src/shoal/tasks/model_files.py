"""Reads the small files that go with a model, such as its config.json."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Any, Self

from shoal.errors import DataError, UnsupportedError
from shoal.model.reading.hub import find_beside
from shoal.tables.readers.encoding import decode
from shoal.tables.source import brief, listed
from shoal.tables.storage.files import File

# All that any task reads from beside a model. No command writes over one of them.
NAMES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("generation_config.json", "genai_config.json", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json"),
)
_MOST_BYTES = 64 << 20


def beside(model: Any, filename: str) -> Path | None:
    """A model that was given as bytes has no neighbours."""
    return find_beside(model, filename) if isinstance(model, str | os.PathLike) else None


@dataclass(frozen=True)
class JsonSettings:
    """An object in a JSON file, whose values are checked as they are asked for."""

    path: Path | None
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path | None) -> Self:
        """A file that is not there has none."""
        return cls(path, read_object(path) if path else {})

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, kind: type | UnionType, among: Collection[str] | None = None) -> Any:
        """None if it is null or not there. Of a list, each entry must be `among` these."""
        value = self.values.get(key)
        if value is None:
            return None
        if not isinstance(value, kind):
            raise DataError(
                f"{key} in {self.path} cannot be {brief(value)}",
                hint="correct the file, or fetch it again",
            )
        entries = value if isinstance(value, list) else [value]
        if among is not None and any(str(each) not in among for each in entries):
            raise UnsupportedError(
                f"{key} in {self.path} is {brief(value)}, which shoal does not know",
                hint=f"it can be {listed(list(among))}" if among else "remove it from the file",
            )
        return value

    def refuse_others(self, known: Collection[str], hint: str) -> None:
        """A key that is switched off, or starts with an underscore, asks for nothing."""
        asked = (key for key, value in self.values.items() if value and key[:1] != "_")
        if unknown := [key for key in asked if key not in known]:
            raise UnsupportedError(
                f"{self.path} asks for {listed(unknown)}, which shoal does not do", hint=hint
            )

    def part(self, key: str) -> Self:
        return replace(self, values=self.get(key, dict) or {})

    def updated(self, values: Mapping[str, Any]) -> Self:
        return replace(self, values={**self.values, **values})

    def has_head(self, head: str) -> bool:
        """Whether it is the config.json of a class such as BertForTokenClassification."""
        return head in str(self.values.get("architectures"))


def settings_beside(model: Any, filename: str) -> JsonSettings:
    return JsonSettings.read(beside(model, filename))


def model_config(model: Any) -> JsonSettings:
    return settings_beside(model, "config.json")


def readable_config(model: Any) -> JsonSettings:
    """Empty if the file is damaged, which is left for a task that needs it to say."""
    try:
        return model_config(model)
    except DataError:
        return JsonSettings(None, {})


def tokenizer_file(model: Any, named: Path | None) -> Path:
    if path := named or beside(model, "tokenizer.json"):
        return path
    raise no_tokenizer(model)


def no_tokenizer(model: Any) -> DataError:
    return DataError(
        f"there is no tokenizer.json beside {os.fspath(model)}",
        hint="name the model's tokenizer.json with --tokenizer",
    )


def read_text(path: Path) -> str:
    if not os.path.isfile(path) or os.path.getsize(path) > _MOST_BYTES:
        raise DataError(
            f"{path} is not a file, or is larger than {_MOST_BYTES >> 20} MiB",
            hint="check the path",
        )
    with File(str(path), 0).explained():
        content = path.read_bytes()
    try:
        return decode(content, str(path))
    except DataError:
        raise DataError(f"{path} is not UTF-8 text", hint="save it as UTF-8") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{path} is not valid JSON: {error}", hint="correct the file, or fetch it again"
        ) from None


def read_object(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(path), dict):
        raise DataError(f"{path} holds no JSON object", hint="correct the file, or fetch it again")
    return content
