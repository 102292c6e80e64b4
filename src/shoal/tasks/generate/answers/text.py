"""Decodes an answer as its tokens come, to find stop strings and to tell what can be shown."""

import re
from collections.abc import Sequence

from shoal.tasks.text.tokens.tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# transformers' `clean_up_tokenization_spaces` takes the spaces out of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_MAY_BECOME_SPACED = " 'nvr"


class AnswerText:
    """Only a few tokens are decoded at each step, after some that give them their context."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], *, cleans_spaces: bool) -> None:
        self._tokenizer, self._stops, self._cleans_spaces = tokenizer, stops, cleans_spaces
        # The text never has their spellings.
        self._stop_tokens = {tokenizer.special[x] for x in stops if x in tokenizer.special}
        self._context: list[int] = []
        self._pending: list[int] = []
        self._settled = self._context_text = ""

    def add(self, token: int) -> bool:
        """Whether the text now has a stop string, or the token is the special one of that name."""
        if token in self._stop_tokens:
            return True
        self._pending.append(token)
        decode = self._tokenizer.decode
        new = decode(self._context + self._pending)[len(self._context_text) :]
        text = self._settled + new
        # A run of tokens that are single bytes is decoded as a whole, and a bad one spoils it.
        if new and not new.endswith(_BROKEN) and not self._ends_in_byte():
            self._settled, self._context, self._pending = text, self._pending, []
            self._context_text = decode(self._context)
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
        return text[: len(text) - max(held, default=0)]

    def whole(self, tokens: list[int]) -> tuple[str, bool]:
        """The text of a finished answer up to its first stop string, and whether it had one."""
        text = self._cleaned(self._tokenizer.decode(tokens))
        end = min((text.index(stop) for stop in self._stops if stop in text), default=None)
        return text[:end], end is not None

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
