"""Writes the answer to one prompt: chooses each token, and sees where the answer ends."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shoal.errors import InputError
from shoal.model.signature import NodeArg
from shoal.runtime.decoding.roles import token_feed
from shoal.runtime.decoding.scheduler import Generation
from shoal.tasks.generate.answers.text import AnswerText
from shoal.tasks.generate.decoding.processors import Scores, processors
from shoal.tasks.generate.decoding.sampling import Sampler
from shoal.tasks.generate.prompter import Prompt, Prompter


class Completion(NamedTuple):
    """`tokens` counts an end token too. There are `fields` if a schema's answer is whole."""

    text: str
    tokens: int
    finish_reason: str
    fields: Sequence[Any] = ()


class Writer:
    """A `Row` of the decoding loop. `inputs` are the model's."""

    def __init__(self, prompt: Prompt, prompter: Prompter, inputs: Sequence[NodeArg]) -> None:
        rules, recipe, decoding = prompt.rules, prompter.recipe, prompt.rules.decoding
        self._prompt, self._decoding = prompt, decoding
        start, feed = prompt.tokens.tolist(), None
        if recipe.has_encoder:
            start, feed = list(decoding.decoder_start_token_id), token_feed(inputs, 0, start)
        self._generations = iter([Generation(start, prompt.limit, self._choose, feed)])
        self._start = self._length = len(start)
        self._tokens = np.empty(len(start) + prompt.limit, np.int64)
        self._tokens[: len(start)] = start
        self._processors = list(processors(decoding, len(start), len(self._tokens), prompt.tokens))
        self._sampler = Sampler(decoding, rules.seed, prompt.row) if decoding.samples else None
        self._matcher = rules.schema and rules.schema.matcher()
        cleans_spaces = recipe.cleans_spaces and not rules.schema
        self._text = AnswerText(prompter.tokenizer, rules.stops, cleans_spaces=cleans_spaces)
        self._skipped = prompter.tokenizer.special.values()
        self._is_read = prompt.is_streamed or bool(rules.stops)
        self._has_ended = False
        self._fault: InputError | None = None
        self._shown = 0

    def next_generation(self) -> Generation | None:
        return next(self._generations, None)

    def draft(self) -> str | None:
        if not self._prompt.is_streamed or len(text := self._text.certain()) <= self._shown:
            return None
        self._shown = len(text)
        return text

    def outputs(self) -> list[Any]:
        if self._fault:
            raise self._fault
        tokens = self._tokens[self._start : self._length].tolist()
        # An end token need not be among those that the tokenizer skips.
        ends_in_word = tokens[-1] in self._decoding.eos_token_id and tokens[-1] not in self._skipped
        text, has_stop = self._text.whole(tokens[:-1] if ends_in_word else tokens)
        reason = "stop" if self._has_ended or has_stop else "length"
        completion = Completion(text, len(tokens), reason, self._fields(text))
        return [np.fromiter([completion], object, 1)]

    def _fields(self, text: str) -> Sequence[Any]:
        # A stream may have a schema of its own, and gives only text.
        schema = None if self._prompt.is_streamed else self._prompt.rules.schema
        try:
            return schema.fields.cells(text) if schema and self._has_ended else ()
        except (ValueError, OverflowError, RecursionError) as error:
            raise InputError(f"its answer does not fit the schema's columns: {error}") from None

    def _choose(self, logits: Scores) -> int | None:
        try:
            token = self._next_token(logits)
            self._tokens[self._length] = token
            self._length += 1
            if token in self._decoding.eos_token_id:
                is_forced = self._decoding.forced_eos_token_id and self._length == len(self._tokens)
                self._has_ended = not is_forced
                return None
            has_stop = self._is_read and self._text.add(token)
            self._has_ended = has_stop or bool(self._matcher and self._matcher.add(token))
        except InputError as fault:  # The step goes on for the other rows.
            self._fault = fault
            return None
        return None if self._has_ended else token

    def _next_token(self, logits: Scores) -> int:
        scores = logits
        if self._matcher:
            logits += self._matcher.bias(len(logits))
            scores = logits.copy() if self._processors else logits
        for process in self._processors:
            process(self._tokens[: self._length], scores)
        token = int(scores.argmax())
        # The schema comes first, if the model's settings force a token or leave it none.
        if self._matcher and -math.inf in (scores[token], logits[token]):
            scores, token = logits, int(logits.argmax())
        if not math.isfinite(best := float(scores[token])):
            raise InputError(f"the model has no next token: its best score is {best}")
        return self._sampler.draw(scores, best) if self._sampler else token
