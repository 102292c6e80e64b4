"""Holds answers to a JSON Schema, by letting llguidance say which tokens may come next."""

import json
from collections.abc import Sequence
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from shoal.errors import InputError, UnsupportedError
from shoal.tasks.generate.answers.fields import Fields
from shoal.tasks.text.tokens.tokenizer import Tokenizer

# With a free hand, a model may write spaces up to its limit. This is how json.dumps sets them.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_HINT = "correct the schema, or say it in simpler terms"
# For each byte of a mask, what to add to the scores of its eight tokens.
_BIASES = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), 0, -np.inf
).astype(np.float32)


def vocabulary_of(tokenizer: Tokenizer, size: int, ends: Sequence[int]) -> llguidance.LLTokenizer:
    size = max(size, tokenizer.inner.get_vocab_size())
    try:
        return llguidance.LLTokenizer(tokenizer.description.content, size, list(ends) or None)
    except ValueError as error:
        raise UnsupportedError(
            f"a schema needs tokens that can spell any text, which {tokenizer.path} lacks",
            hint="use a model with a byte-level tokenizer, as chat models have and T5 has not",
        ) from error


class Schema:
    def __init__(self, text: str, vocabulary: llguidance.LLTokenizer) -> None:
        given = json.loads(text)
        # What llguidance has taken is well formed enough to be walked.
        _compiled(given, vocabulary)
        self.fields = Fields(given)
        self._start = _compiled(self.fields.narrowed, vocabulary)

    def matcher(self) -> "Matcher":
        return Matcher(self._start.deep_copy())


class Matcher:
    """Follows one answer."""

    def __init__(self, inner: llguidance.LLMatcher) -> None:
        self._inner = inner

    def bias(self, size: int) -> NDArray[np.float32]:
        """0 for each token that may come next, and minus infinity for the others."""
        mask = np.frombuffer(self._inner.compute_bitmask(), np.uint8)
        self._check()
        return _BIASES.take(mask, axis=0).reshape(-1)[:size]

    def add(self, token: int) -> bool:
        """Whether the answer is complete, and nothing more could follow."""
        self._inner.consume_token(token)
        self._check()
        return self._inner.is_stopped()

    def _check(self) -> None:
        if self._inner.is_error():
            raise InputError(f"its answer cannot follow the schema: {_reason(self._inner)}", _HINT)


def _compiled(schema: Any, vocabulary: llguidance.LLTokenizer) -> llguidance.LLMatcher:
    try:
        grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema), _SPACING)
    except ValueError as error:
        raise InputError(f"cannot follow the schema: {error}", _HINT) from None
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
    if matcher.is_error():
        raise InputError(f"cannot follow the schema: {_reason(matcher)}", _HINT)
    return matcher


def _reason(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0]
