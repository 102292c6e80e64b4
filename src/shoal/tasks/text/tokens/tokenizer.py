"""Turns texts into token ids, on tokenizers 1.x or 0.2x, whose interfaces differ."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from shoal.base.cache import digest
from shoal.errors import DataError
from shoal.tasks.text.recipe import Tokenizing
from shoal.tasks.text.tokens.description import Description

Text = str | tuple[str, str]

_COMPILES = hasattr(tokenizers.Tokenizer, "compile")
# The library's encodings are many times the size of their ids, so few are held at once.
_TEXTS_AT_ONCE = 256
# A longer text, in characters, is likely to be cut, and would then be tokenized twice.
_LONGEST_QUERY = 1000
_HINT = "give --tokenizer the tokenizer.json that belongs to the model"


@dataclass(frozen=True)
class Tokens:
    """Many texts' tokens, end to end, and the places of the texts that were cut short."""

    ids: NDArray[np.int32]
    type_ids: NDArray[np.int32]
    lengths: NDArray[np.int64]
    cut: Sequence[int] = ()

    @classmethod
    def of(cls, encodings: Sequence[Any], cut: Sequence[int] = ()) -> Self:
        """From anything that has `ids` and `type_ids`."""
        ids = [each.ids for each in encodings]
        return cls(
            np.fromiter(chain.from_iterable(ids), np.int32),
            np.fromiter(chain.from_iterable(each.type_ids for each in encodings), np.int32),
            np.fromiter(map(len, ids), np.int64, len(ids)),
            cut,
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) < 2:
            return parts[0] if parts else cls.of([])
        starts = accumulate((len(each.lengths) for each in parts), initial=0)
        return cls(
            np.concatenate([each.ids for each in parts]),
            np.concatenate([each.type_ids for each in parts]),
            np.concatenate([each.lengths for each in parts]),
            [start + at for each, start in zip(parts, starts, strict=False) for at in each.cut],
        )


def build(content: str) -> Any:
    """The library's tokenizer, which neither cuts nor pads, whatever the content says."""
    inner = tokenizers.Tokenizer.from_str(content)
    if _COMPILES:
        inner.truncation = inner.padding = None
        return inner.compile()
    inner.no_truncation()
    inner.no_padding()
    return inner


class Tokenizer:
    """A tokenizer.json with a library's `settings`. It never pads, and cuts only once told to.

    `saved_limit` and `saved_pad_id` are left over from the last call before the file was saved.
    """

    def __init__(self, path: Path, settings: Tokenizing, threads: int) -> None:
        self.path = path
        self._limit: int | None = None
        if _COMPILES:
            tokenizers.set_max_threads(threads)
        else:
            os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
        try:
            self._load(settings)
        except Exception as error:  # 0.2x raises nothing narrower.
            raise DataError(f"cannot read the tokenizer {path}: {error}", _HINT) from error

    def _load(self, settings: Tokenizing) -> None:
        self.description = description = Description(self.path.read_bytes().decode())
        description.adjust(settings)
        self.inner = inner = build(description.content)
        truncation, padding = description["truncation"] or {}, description["padding"] or {}
        self.saved_limit: int | None = truncation.get("max_length")
        self.saved_side: str = truncation.get("direction", "Right").lower()
        self.cut_side: Any = settings.cut_side or self.saved_side
        usual = [inner.token_to_id(each) for each in ("[PAD]", "<pad>")]
        self.saved_pad_id = _first(padding.get("pad_id"), *usual, 0)
        named = inner.token_to_id(settings.pad_token) if settings.pad_token else None
        self.pad_id = _first(named, padding.get("pad_id"), settings.pad_id, self.saved_pad_id)
        self.special_tokens = len(inner.encode(""))

    @cached_property
    def digest(self) -> str:
        """The file's own, unless the settings changed something."""
        return digest(self.description.content.encode())

    def cut_at(self, limit: int) -> None:
        """Special tokens count, and are kept. Of a pair, the longer text is cut first."""
        self._limit = limit
        if not _COMPILES:
            self.inner.enable_truncation(limit, direction=self.cut_side)

    def encode(self, texts: Sequence[Text]) -> Tokens:
        encode = self._encode_compiled if _COMPILES else self._encode_classic
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        try:
            return Tokens.joined([encode(texts[at : at + _TEXTS_AT_ONCE]) for at in starts])
        except Exception as error:
            raise DataError(f"the tokenizer {self.path} failed: {error}", _HINT) from error

    def completed(self, rows: Sequence[list[int]], prefix: str) -> Tokens:
        """From a caller's own ids, which get the prefix, the cut, and any ends that they lack."""
        ends, before = self.ids(""), self.special_ends[0]
        first, last = ends[:before], ends[before:]
        own = self.ids(prefix.rstrip(), with_ends=False)
        room, whole, cut = (self._limit or 0) - len(ends), [], []
        for at, ids in enumerate(rows):
            ids = own + (ids[before:] if ids[:before] == first else ids)
            ids = ids[: -len(last)] if last and ids[-len(last) :] == last else ids
            if len(ids) > room:
                ids = ids[-room:] if self.cut_side == "left" else ids[:room]
                cut.append(at)
            whole.append(first + ids + last)
        flat = np.fromiter(chain.from_iterable(whole), np.int32)
        return Tokens(flat, np.zeros_like(flat), np.array(list(map(len, whole)), np.int64), cut)

    def whole(self, text: str) -> tuple[list[int], list[int]] | None:
        """The ids and types of one text. None if it has none, may be cut, or makes trouble."""
        if len(text) > _LONGEST_QUERY:
            return None
        try:
            encoding = self.inner.encode(text)
        except Exception:
            return None
        ids = encoding.ids
        return (ids, encoding.type_ids) if 0 < len(ids) < (self._limit or 0) else None

    def _encode_compiled(self, texts: Sequence[Text]) -> Tokens:
        def encode(texts: Sequence[Text], limit: int | None) -> list[Any]:
            cut = tokenizers.Truncation(limit, direction=self.cut_side) if limit else None
            return list(self.inner.encode_batch(texts, truncation=cut))

        # Room for one more token tells a text that was cut from one that just fits.
        limit = self._limit
        encodings = encode(texts, limit and limit + 1)
        if long := [row for row, each in enumerate(encodings) if limit and len(each) > limit]:
            for row, each in zip(long, encode([texts[row] for row in long], limit), strict=True):
                encodings[row] = each
        return Tokens.of(encodings, long)

    def _encode_classic(self, texts: Sequence[Text]) -> Tokens:
        encodings = self.inner.encode_batch_fast(texts)
        cut = [at for at, x in enumerate(encodings) if len(x) == self._limit and x.overflowing]
        return Tokens.of(encodings, cut)

    def ids(self, text: str, *, with_ends: bool = True) -> list[int]:
        return list(self.inner.encode(text, add_special_tokens=with_ends).ids)

    def plain_ids(self, text: str) -> list[int]:
        """With no tokens at its ends, and with the spelling of a special token taken as text."""
        if _COMPILES:
            return list(
                self.inner.encode(text, add_special_tokens=False, encode_special_tokens=True).ids
            )
        return list(self._plain.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.inner.decode(ids, skip_special_tokens=True))

    @cached_property
    def _plain(self) -> Any:
        inner = build(self.description.content)
        inner.encode_special_tokens = True
        return inner

    @cached_property
    def special(self) -> dict[str, int]:
        added = self.description["added_tokens"] or ()
        return {each["content"]: each["id"] for each in added if each["special"]}

    @cached_property
    def special_ends(self) -> tuple[int, int]:
        """How many special tokens go before a text, and how many after it."""
        own = self.inner.encode("a", add_special_tokens=False).ids
        whole = self.inner.encode("a").ids
        before = next(at for at in range(len(whole) + 1) if whole[at : at + len(own)] == own)
        return before, self.special_tokens - before


def _first(*values: int | None) -> int:
    return next(each for each in values if each is not None and each >= 0)
