"""Decodes an answer as its tokens come, to find stop strings and to tell what can be shown."""

import re
from collections.abc import Sequence

from shoal.tasks.text.tokens.tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# transformers' `clean_up_tokenization_spaces` takes the spaces out of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_MAY_BECOME_SPACED = " 'nvr"
# No decoded text has a surrogate, so each can stand for a special token.
_MARKS = range(0xD800, 0xE000)
_UNMARKED = dict.fromkeys(_MARKS)


class AnswerText:
    """Only a few tokens are decoded at each step, after some that give them their context.

    Decoding leaves special tokens out. Those that a stop string spells leave a mark behind.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], *, cleans_spaces: bool) -> None:
        self._tokenizer, self._cleans_spaces = tokenizer, cleans_spaces
        self._marks: dict[int, str] = {}
        marked = list(stops)
        for spelling in sorted(tokenizer.special if stops else (), key=len, reverse=True):
            if any(spelling in stop for stop in marked):
                mark = self._marks[tokenizer.special[spelling]] = chr(_MARKS[len(self._marks)])
                marked = [stop.replace(spelling, mark) for stop in marked]
        self._stops = {*stops, *marked}
        self._context: list[int] = []
        self._pending: list[int] = []
        self._settled = self._context_text = ""

    def add(self, token: int) -> bool:
        """Whether the text now has a stop string."""
        self._pending.append(token)
        new = self._decoded(self._context + self._pending)[len(self._context_text) :]
        text = self._settled + new
        # A run of tokens that are single bytes is decoded as a whole, and a bad one spoils it.
        is_open = new.endswith((_BROKEN, *self._marks.values())) or self._ends_in_byte()
        if new and not is_open:
            self._settled, self._context, self._pending = text, self._pending, []
            self._context_text = self._decoded(self._context)
        text = self._cleaned(text.rstrip(_BROKEN)) if self._stops else ""
        return any(stop in text for stop in self._stops)

    def certain(self) -> str:
        """The start of the text, which no later token can change or make part of a stop string."""
        text = self._settled
        if self._cleans_spaces:
            space = text.find(" ", len(text.rstrip(_MAY_BECOME_SPACED)))
            text = self._cleaned(text if space < 0 else text[:space])
        starts = (x[:n] for x in self._stops for n in range(1, min(len(x), len(text) + 1)))
        held = (len(start) for start in starts if text.endswith(start))
        return text[: len(text) - max(held, default=0)].translate(_UNMARKED)

    def whole(self, tokens: list[int]) -> tuple[str, bool]:
        """The text of a finished answer up to its first stop string, and whether it had one."""
        text = self._cleaned(self._decoded(tokens))
        end = min((text.index(stop) for stop in self._stops if stop in text), default=None)
        return text[:end].translate(_UNMARKED), end is not None

    def _decoded(self, tokens: list[int]) -> str:
        text = self._tokenizer.decode(tokens)
        for i in reversed(range(len(tokens))):
            if mark := self._marks.get(tokens[i]):
                place = len(self._tokenizer.decode(tokens[:i]))
                text = text[:place] + mark + text[place:]
        return text

    def _ends_in_byte(self) -> bool:
        """Special tokens are skipped, so a run goes on past them."""
        spelled = map(self._tokenizer.inner.id_to_token, self._pending[::-1])
        last = next((x for x in spelled if x and x not in self._tokenizer.special), "")
        return bool(_BYTE.fullmatch(last))

    def _cleaned(self, text: str) -> str:
        return without_spaces(text) if self._cleans_spaces else text


def without_spaces(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text
