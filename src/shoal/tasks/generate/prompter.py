"""Makes a `Prompt`, which has all that decides an answer, from a row's content and the options."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.errors import InputError, PromptTooLongError
from shoal.tasks.generate.decoding.processors import Ids
from shoal.tasks.generate.decoding.settings import Decoding
from shoal.tasks.generate.options import GenerateOptions
from shoal.tasks.generate.prompts.encoder import Content, PromptEncoder
from shoal.tasks.generate.recipe import GenerateRecipe
from shoal.tasks.model_files import read_object
from shoal.tasks.text.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from shoal.tasks.generate.answers.schema import Schema

USUAL_NEW_TOKENS = 256
_SCHEMAS_KEPT = 32


@dataclass(frozen=True)
class Rules:
    """The options laid over the model's files. A job has one set, and a stream may have its own."""

    decoding: Decoding
    chat: bool
    system: str | None
    now: str | None
    seed: int
    stops: tuple[str, ...]
    schema: Schema | None


@dataclass(frozen=True)
class Prompt:
    """`row` is its number in the data. Its answer has at most `limit` tokens."""

    tokens: Ids
    limit: int
    row: int
    rules: Rules
    is_streamed: bool = False


class Prompter:
    """Any number of threads may use it."""

    def __init__(self, tokenizer: Tokenizer, recipe: GenerateRecipe) -> None:
        self.tokenizer, self.recipe = tokenizer, recipe
        self._encoder = PromptEncoder(tokenizer, recipe)
        self._schema = lru_cache(_SCHEMAS_KEPT)(self._compile)

    def rules(self, options: GenerateOptions, *, has_messages: bool = False) -> Rules:
        flags = ("max_new_tokens", "min_new_tokens", "temperature", "top_p", "top_k")
        decoding = self.recipe.decoding.overridden(**{x: getattr(options, x) for x in flags})
        needs_chat = has_messages or options.system is not None
        if needs_chat and options.chat is False:
            raise InputError(
                "--system and messages need the chat template", hint="leave out --no-chat"
            )
        chat = needs_chat or bool(
            self.recipe.chat_template if options.chat is None else options.chat
        )
        if chat:
            _ = self._encoder.chat_template  # Its faults are no row's.
        schema = self._schema(text) if (text := schema_text(options)) else None
        stops = () if schema else (*options.stop, *decoding.stop_strings)
        return Rules(decoding, chat, options.system, options.now, options.seed or 0, stops, schema)

    def encode(self, content: Content, rules: Rules) -> list[int]:
        return self._encoder.encode(content, chat=rules.chat, system=rules.system, now=rules.now)

    def prompt(self, tokens: Sequence[int], rules: Rules, row: int) -> Prompt:
        limit = self._limit(len(tokens), rules.decoding)
        if not 0 <= min(tokens) <= max(tokens) < self.recipe.vocabulary:
            raise InputError(
                f"the prompt has a token that is not among the model's {self.recipe.vocabulary:,}",
                hint="check that the tokenizer is the model's own",
            )
        return Prompt(np.array(tokens, np.int64), limit, row, rules)

    def _limit(self, length: int, decoding: Decoding) -> int:
        context, has_encoder = self.recipe.context, self.recipe.has_encoder
        # A decoder's answer shares the context with its prompt.
        if length > (most := context if has_encoder else context - 1):
            raise PromptTooLongError(
                f"the prompt has {length:,} tokens, and the model takes at most {most:,}",
                hint="shorten it",
            )
        start = len(decoding.decoder_start_token_id) if has_encoder else length
        if decoding.max_new_tokens or not decoding.max_length:
            usual = max(USUAL_NEW_TOKENS, decoding.min_new_tokens or 0)
            return min(decoding.max_new_tokens or usual, context - start)
        if start >= decoding.max_length:
            raise PromptTooLongError(
                f"the prompt has {length:,} tokens, and the model's files allow "
                f"{decoding.max_length:,} with the answer, unless --max-new-tokens is given",
                hint="add --max-new-tokens",
            )
        return min(decoding.max_length, context) - start

    def _compile(self, text: str) -> Schema:
        from shoal.tasks.generate.answers.schema import Schema

        return Schema(text, self._vocabulary)

    @cached_property
    def _vocabulary(self) -> Any:
        from shoal.tasks.generate.answers.schema import vocabulary_of

        recipe = self.recipe
        return vocabulary_of(self.tokenizer, recipe.vocabulary, recipe.decoding.eos_token_id)


def schema_text(options: GenerateOptions) -> str | None:
    schema = options.schema
    return json.dumps(read_object(schema)) if isinstance(schema, Path) else schema
