"""Turns bytes into UTF-8. charset_normalizer names the encoding of what is not UTF-8 already."""

import codecs
import math
import re
from collections.abc import Callable, Iterator
from itertools import cycle, islice

from shoal.errors import DataError
from shoal.tables.source import brief

Blocks = Iterator[bytes]

_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_WINDOWS = "cp1252"
# No other text starts with these bytes, and hardly any has a zero in its first line.
_WIDE_START = re.compile(rb"\xff\xfe|\xfe\xff|[^\r\n]*[\r\n]?\0")
_TWO_WORDS = re.compile(rb"[A-Za-z]{2}[ ,][A-Za-z]{2}")
_WHOLE_CHARACTERS = re.compile(rb"(?:....)*..[^\xd8-\xdb]{2}", re.DOTALL)
_FIRST_ACCENTED = 0xC0
_WORD = re.compile(rb"[A-Za-z\x80-\xff]+")
_HINT = "name its encoding with --encoding, such as cp1251 or shift_jis, or save it as UTF-8"


class TextDecoder:
    """One pass over a file that starts with `head`."""

    def __init__(
        self, name: str, head: bytes, encoding: str | None, note: Callable[[str], None]
    ) -> None:
        self._name, self._note = name, note
        if not encoding and _is_wide(head):
            # However much punctuation a table has, it is in one of these.
            sample = _WHOLE_CHARACTERS.match(head)
            encoding = self._detect(sample[0] if sample else head, _WIDE, math.inf)
            note(f"{name} is read as {encoding[:6].upper().replace('_', '-')}")
        self._encoding = encoding
        self.letter_bytes = (
            len("aa".encode(encoding)) - len("a".encode(encoding)) if encoding else 1
        )

    def decoded(self, blocks: Blocks, cut: Callable[[Blocks], Blocks]) -> Blocks:
        """`cut` moves the blocks' ends to where they split no character."""
        try:
            if self._encoding:
                lines = cut(text.encode() for text in codecs.iterdecode(blocks, self._encoding))
            else:
                lines = self._narrow(cut(blocks))
            if first := next(lines, b"").removeprefix(codecs.BOM_UTF8):
                yield first
            yield from lines
        except UnicodeDecodeError as error:
            near = brief(error.object[max(0, error.start - 20) : error.end + 20])
            encoding = (self._encoding or _WINDOWS).upper().replace("_", "-")
            raise DataError(
                f"{self._name} is not text in {encoding}, near {near}", _HINT
            ) from error
        except UnicodeError as error:
            raise DataError(f"{self._name} is not {self._encoding}: {error}", _HINT) from error

    def _narrow(self, blocks: Blocks) -> Blocks:
        """The first block that is not plain ASCII, however late it comes, settles the encoding."""
        settled = None
        for block in blocks:
            if block.isascii():
                yield block
                continue
            try:
                block.decode()
                encoding, at, is_mixed = "utf_8", None, False
            except UnicodeDecodeError as error:
                if not settled:
                    self._check_western(block)
                    self._note(f"{self._name} is not UTF-8, and is read as Windows-1252")
                # Windows-1252 spells a letter of UTF-8 only by rare accident.
                valid = block.decode(errors="ignore")
                letters = len(valid) - len(valid.encode("ascii", "ignore"))
                encoding, at = _WINDOWS, error.start
                is_mixed = letters * 10 >= len(block) - len(valid.encode())
            settled = settled or encoding
            if is_mixed or encoding != settled:
                at = at or len(block) - len(block.lstrip(bytes(range(128))))
                near = brief(block[max(0, at - 20) : at + 20])
                raise DataError(f"{self._name} mixes UTF-8 with other bytes, near {near}", _HINT)
            yield block.decode(_WINDOWS).encode() if encoding == _WINDOWS else block

    def _check_western(self, block: bytes) -> None:
        """The sample is the words that are not plain ASCII, each beside one that is, as in prose.

        In the table itself a few Cyrillic words go unseen, and a column of prices looks like noise.
        """
        words = dict.fromkeys(word for word in _WORD.findall(block) if not word.isascii())
        # `ação` looks as messy as `нет` does in this encoding, but has plain letters too.
        most_mess = 0.1 if all(min(word) >= _FIRST_ACCENTED for word in words) else 0.8
        self._detect(b" text ".join(islice(cycle(words), 60)), [_WINDOWS], most_mess)

    def _detect(self, sample: bytes, candidates: list[str], most_mess: float) -> str:
        import charset_normalizer

        found = charset_normalizer.from_bytes(sample, cp_isolation=candidates, threshold=most_mess)
        if (best := found.best()) is None:
            raise DataError(
                f"{self._name} is neither UTF-8 nor Windows-1252 nor UTF-16, "
                f"near {brief(sample.partition(b' ')[0])}",
                hint=_HINT,
            )
        return best.encoding


def _is_wide(head: bytes) -> bool:
    """Words in UTF-8 show that a zero is a stray one."""
    if not _WIDE_START.match(head):
        return False
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return True
    return not _TWO_WORDS.search(head)


def decode(content: bytes, name: str) -> str:
    """The text of a whole file in some form of Unicode."""
    encoding = None if _is_wide(content[:4096]) else "utf-8"
    decoder = TextDecoder(name, content[:4096], encoding, lambda note: None)
    return b"".join(decoder.decoded(iter([content]), iter)).decode()
