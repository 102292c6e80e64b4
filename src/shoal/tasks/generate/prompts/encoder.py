"""Tokenizes prompts, such that a cell of a template cannot spell a special token.

Otherwise a cell with `<|im_end|>` could end the user's turn, and go on as the system. Such a
spelling is broken by a mark before the chat template sees it, and is mended as it is tokenized.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from shoal.errors import InputError
from shoal.tables.source import brief
from shoal.tasks.generate.prompts.template import Filled
from shoal.tasks.generate.recipe import GenerateRecipe
from shoal.tasks.text.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from shoal.tasks.generate.prompts.chat import ChatTemplate

Messages = Sequence[Mapping[str, Any]]
Content = str | Filled | Messages

_MARK = str(secrets.randbits(128))
_TAG = re.compile(r"<.+>|\[.+\]")
_MESSAGES = "give a list such as [{'role': 'user', 'content': 'Hello'}]"


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, recipe: GenerateRecipe) -> None:
        self._tokenizer, self._recipe = tokenizer, recipe

    @cached_property
    def chat_template(self) -> "ChatTemplate":
        from shoal.tasks.generate.prompts.chat import ChatTemplate  # Jinja is slow to import.

        if not self._recipe.chat_template:
            raise InputError(
                "the model has no chat template, which --system, --chat and messages need",
                hint="write the whole prompt as text, for instance with --template",
            )
        return ChatTemplate(self._recipe.chat_template, dict(self._recipe.special_tokens))

    def encode(
        self, content: Content, *, chat: bool, system: str | None, now: str | None = None
    ) -> list[int]:
        if isinstance(content, Filled):
            content = self._marked(content)
        if isinstance(content, str) and not chat:
            text = content
        else:
            text, chat = self.chat_template.render(_conversation(content, system), now), True
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("the prompt is not valid Unicode", "remove its surrogates") from None
        # A chat template writes the tokens at the ends itself.
        if _MARK not in text:
            return self._tokenizer.ids(text, with_ends=not chat)
        ends = [] if chat else self._tokenizer.ids("")
        before = self._tokenizer.special_ends[0]
        return [*ends[:before], *self._mended(text), *ends[before:]]

    def _marked(self, filled: Filled) -> str:
        text, breaks = filled.text, [0]
        # A spelling may run from one cell into the next, or into the template's own words.
        for match in re.finditer(f"(?=({self._spellings}))", text):
            start, stop = match.span(1)
            if any(max(a, start) < min(b, stop) for a, b in filled.cells):
                breaks.append(start + 1)
        return _MARK.join(text[a:b] for a, b in pairwise([*breaks, len(text)]))

    def _mended(self, text: str) -> list[int]:
        ids: list[int] = []
        for at, piece in enumerate(re.split(f"({self._spellings})", text)):
            if at % 2:
                ids.append(self._reserved[piece])
                continue
            own = self._tokenizer.plain_ids(piece.replace(_MARK, ""))
            if not set(own).isdisjoint(self._reserved.values()):
                # Tags are found even so, and so are special tokens among SentencePiece's words.
                own = [x for part in piece.split(_MARK) for x in self._tokenizer.plain_ids(part)]
            ids += own
        return ids

    @cached_property
    def _reserved(self) -> dict[str, int]:
        """The special tokens, and the chat template's tags, which not all models call special."""
        added = self._tokenizer.description["added_tokens"] or ()
        chat = self._recipe.chat_template or ""
        tags = (x for x in added if _TAG.fullmatch(x["content"]) and x["content"] in chat)
        return self._tokenizer.special | {each["content"]: each["id"] for each in tags}

    @cached_property
    def _spellings(self) -> str:
        longest_first = sorted(self._reserved, key=len, reverse=True)
        return "|".join(map(re.escape, longest_first)) or "(?!)"


def _conversation(content: str | Messages, system: str | None) -> Messages:
    if isinstance(content, str):
        content = [{"role": "user", "content": content}]
    if not isinstance(content, list | tuple) or not content:
        raise InputError("there are no messages", _MESSAGES)
    messages = list(map(_message, content))
    if system is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def _message(given: Any) -> dict[str, Any]:
    if not (isinstance(given, Mapping) and isinstance(given.get("role"), str)):
        raise InputError(f"the message {brief(given)} has no role", _MESSAGES)
    # A table gives each message the keys of all the others too.
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"the message {brief(message)} has no text as its content", _MESSAGES)
    return message | {"content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
