"""Spells Arrow values as JSON, for the formats that are text."""

import base64
import json
import math
import re
from itertools import islice

import pyarrow as pa

from shoal.data.arrays import from_strings, is_list, is_text
from shoal.errors import UnsupportedError

quote = json.JSONEncoder(ensure_ascii=False).encode

# Marks a text column whose values are JSON already.
_MARK = {b"shoal.json": b"true"}
_NOT_FINITE = re.compile(r"-?(?:nan|inf)")


def json_field(name: str) -> pa.Field:
    return pa.field(name, pa.string(), metadata=_MARK)


def holds_json(field: pa.Field) -> bool:
    return bool(field.metadata == _MARK)


def unquote(spelled: str | None) -> str | None:
    """A JSON string's own text, and any other JSON as it is."""
    return str(json.loads(spelled)) if spelled and spelled[0] == '"' else spelled


def check_spellable(schema: pa.Schema) -> None:
    """Fail now, rather than after the work, if a column has no spelling as text."""
    for field in schema:
        try:
            spell(pa.nulls(1, field.type))
        except pa.ArrowException as error:
            raise UnsupportedError(
                f"column {field.name!r} is {field.type}, which cannot be written as text",
                hint="write a .parquet file, or leave the column out of --keep",
            ) from error


def spell(array: pa.Array) -> list[str]:
    """Each value as JSON. NaN and infinity, which JSON lacks, are null."""
    array = unwrap(array)
    kind = array.type
    if is_list(kind) or pa.types.is_map(kind):
        return _spell_lists(array)
    if pa.types.is_struct(kind):
        keys = [quote(field.name) for field in kind]
        rows = zip(*map(spell, array.flatten()), strict=True)
        return [
            spell_object(keys, row) if valid else "null"
            for row, valid in zip(rows, array.is_valid().to_pylist(), strict=True)
        ]
    texts = scalar_texts(array)
    if pa.types.is_floating(kind):
        return [text if text and math.isfinite(float(text)) else "null" for text in texts]
    if is_bare(kind):
        return [text or "null" for text in texts]
    return list(map(quote, texts))


def spell_object(keys: list[str], values: tuple[str, ...]) -> str:
    return "{" + ",".join([f"{key}:{value}" for key, value in zip(keys, values, strict=True)]) + "}"


def is_bare(kind: pa.DataType) -> bool:
    """Whether JSON writes this type without quotes."""
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(test(kind) for test in tests)


def unwrap(array: pa.Array) -> pa.Array:
    """The plain values behind a dictionary or an extension type."""
    if isinstance(array, pa.ExtensionArray) and array.type != pa.uuid():
        array = array.storage
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def scalar_texts(array: pa.Array) -> list[str | None]:
    """Each value of a flat array as the shortest text that reads back the same."""
    kind = array.type
    if is_text(kind) or pa.types.is_integer(kind) or kind in (pa.float64(), pa.uuid()):
        return [None if value is None else str(value) for value in array.to_pylist()]
    if "binary" in str(kind):
        return [
            None if raw is None else base64.b64encode(raw).decode() for raw in array.to_pylist()
        ]
    return list(array.cast(pa.string()).to_pylist())


def _spell_lists(array: pa.Array) -> list[str]:
    import pyarrow.compute as pc

    kind = array.type
    if pa.types.is_map(kind):
        array = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    elif kind == pa.list_(pa.float32()) and not array.values.null_count:
        # Vectors are nearly all of an output, so their numbers never become Python objects.
        joined = pc.binary_join(array.cast(pa.list_(pa.string())), from_strings([","])[0])
        return [
            "null"
            if text is None
            else f"[{_NOT_FINITE.sub('null', text) if 'n' in text else text}]"
            for text in joined.to_pylist()
        ]
    items = iter(spell(array.flatten()))
    return [
        "null" if length is None else f"[{','.join(islice(items, length))}]"
        for length in pc.list_value_length(array).to_pylist()
    ]
