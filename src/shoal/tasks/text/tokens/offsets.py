"""Finds the characters that each token stands for, which tokenizers 1.x does not tell.

The text is normalised a character at a time, which shows where each byte of the result came from.
The tokens' spellings are then laid along those bytes. The offsets are those of tokenizers 0.2x.
"""

import functools
import json
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.tasks.text.tokens.tokenizer import Tokenizer, build

_SPACE = ord(" ")
_SPACE_MARK = "▁"
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells the printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = sorted({*range(256)} - {*_PRINTABLE})
_AS_BYTES = {256 + number: byte for number, byte in enumerate(_UNPRINTABLE)}
# Jamo and half-width sound marks join the character before them, as combining marks do.
_JOINING = re.compile("[\u1160-\u11ff\uff9e\uff9f]")
# Between these, a character is at neither end of a text. Some normalizers drop all punctuation.
_FRAME = "0"
_REMEMBERED = 1 << 16


class UntraceableError(Exception):
    """The tokens do not spell the text."""


class Tracer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        description, self._tokenizer = tokenizer.description, tokenizer.inner
        model, normalizers = description["model"], description.steps("normalizer")
        splitters = {each["type"] for each in description.steps("pre_tokenizer")}
        self._is_bytes = "ByteLevel" in splitters | {each["type"] for each in normalizers}
        self._splits_punctuation = bool(splitters & {"BertPreTokenizer", "Whitespace"})
        self._drops_spaces = self._splits_punctuation or "WhitespaceSplit" in splitters
        self._marks_spaces = "Metaspace" in splitters or any(
            each.get("content") == _SPACE_MARK for each in normalizers
        )
        self._trims = any(each.get("trim_offsets") for each in description.steps("post_processor"))
        self._prefix = model.get("continuing_subword_prefix") or ""
        self._suffix = model.get("end_of_word_suffix") or ""
        self._has_words = "merges" not in model and isinstance(model["vocab"], dict)
        self._fuses = model.get("fuse_unk", True)
        unknown = model.get("unk_token")
        self._unknown = self._tokenizer.token_to_id(unknown) if unknown else model.get("unk_id")
        self._added = {each["id"]: each["content"] for each in description["added_tokens"] or ()}
        self._normalizer = build(
            _spelling_bytes([x for x in normalizers if x["type"] != "ByteLevel"])
        )
        # ALBERT's normalizer makes one quotation mark of two apostrophes.
        replaced = (x["pattern"].get("String", "") for x in normalizers if x["type"] == "Replace")
        self._runs = [re.escape(each) for each in replaced if len(each) > 1]
        self._normalised = functools.lru_cache(_REMEMBERED)(self._normalise)
        self._spelling = functools.lru_cache(_REMEMBERED)(self._spell)

    def offsets(self, text: str, ids: Sequence[int]) -> NDArray[np.int64]:
        """A start and an end for each token. `ids` are without those that a template adds."""
        pieces = list(self._pieces(text))
        normalised = list(map(self._normalised, pieces))
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
        sizes = list(map(len, normalised))
        # By byte, and for the place after the last.
        starts = np.append((lengths.cumsum() - lengths).repeat(sizes), len(text))
        ends = np.append(lengths.cumsum().repeat(sizes), len(text))
        first, stop = np.array(list(self._spans(b"".join(normalised), ids))).reshape(-1, 2).T
        first, stop = first.astype(np.intp), stop.astype(np.intp)
        return np.stack([starts[first], np.where(stop > first, ends[stop - 1], starts[first])], 1)

    def _pieces(self, text: str) -> Iterator[str]:
        """Single characters, but for those that the normalizer takes together."""
        joins = "".join(filter(_joins, set(text)))
        if not (joins or self._runs):
            yield from text
            return
        for cluster in re.findall(
            "|".join([*self._runs, f".[{joins}]*" if joins else "."]), text, re.S
        ):
            is_apart = self._normalised(cluster) == b"".join(map(self._normalised, cluster))
            yield from cluster if is_apart else [cluster]

    def _normalise(self, piece: str) -> bytes:
        framed = bytes(self._normalizer.encode(_FRAME + piece + _FRAME).ids).decode()
        return self._as_bytes(framed.partition(_FRAME)[2].rpartition(_FRAME)[0])

    def _as_bytes(self, text: str) -> bytes:
        if self._drops_spaces:
            text = re.sub(r"[^\S\x1c-\x1f]", " ", text)
        return (text.replace(_SPACE_MARK, " ") if self._marks_spaces else text).encode()

    def _spell(self, token_id: int) -> bytes:
        if token_id in self._added:
            return b"".join(map(self._normalised, self._added[token_id]))
        token: str = self._tokenizer.id_to_token(token_id)
        token = token.removeprefix(self._prefix).removesuffix(self._suffix) or token
        if self._is_bytes:
            return token.translate(_AS_BYTES).encode("latin-1")
        byte = _ONE_BYTE.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else self._as_bytes(token)

    def _spans(self, text: bytes, ids: Sequence[int]) -> Iterator[tuple[int, int]]:
        at = 0
        for token_id in ids:
            spelling = self._spelling(token_id)
            core = spelling.lstrip(b" ")
            if self._drops_spaces:
                spelling = core
                at = _after_spaces(text, at)
            while not text.startswith((spelling, core), at) and text[at : at + 1].isspace():
                at += 1
            if not text.startswith(spelling, at):  # Its space may be one that was put in.
                spelling = core
            if text.startswith(spelling, at):
                start, at = at, at + len(spelling)
            elif token_id == self._unknown:
                start, at = at, self._end_of_unknown(text, at)
            elif token_id in self._added and (start := text.find(spelling, at)) >= 0:
                at = start + len(spelling)  # It may take in any blanks before it.
            else:
                raise UntraceableError
            if self._trims:
                yield min(_after_spaces(text, start), at), at
            else:  # A space that was put in belongs to the character after it.
                yield start, max(at, min(start + 1, len(text)))

    def _end_of_unknown(self, text: bytes, start: int) -> int:
        """It is a whole word, or a run of characters that the vocabulary lacks."""
        stop = text.find(b" ", start)
        word = text[start : None if stop < 0 else stop].decode(errors="ignore")
        if not self._has_words:
            lacks = (self._fuses and self._tokenizer.token_to_id(x) is None for x in word[1:])
        elif self._splits_punctuation:
            lacks = (not (_is_punctuation(word[0]) or _is_punctuation(x)) for x in word[1:])
        else:
            return start + len(word.encode())
        length = next((at for at, goes_on in enumerate(lacks, 1) if not goes_on), len(word))
        return start + len(word[:length].encode())


def _spelling_bytes(normalizers: list[object]) -> str:
    """A tokenizer whose ids are the bytes of the normalised text."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        }
    )


def _after_spaces(text: bytes, at: int) -> int:
    while at < len(text) and text[at] == _SPACE:
        at += 1
    return at


def _joins(character: str) -> bool:
    return unicodedata.category(character)[0] == "M" or bool(_JOINING.match(character))


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character)[0] == "P"
