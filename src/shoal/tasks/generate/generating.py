"""The task `generate`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

from shoal.base.cache import digest
from shoal.base.options import Options, check_count, flag_of
from shoal.errors import InputError
from shoal.runtime.decoding.files import DecoderFiles
from shoal.tables.source import brief, listed
from shoal.tasks.generate.decoding.loop import DecodingTask
from shoal.tasks.generate.feeder import PROMPT, PromptFeeder
from shoal.tasks.generate.options import GenerateOptions
from shoal.tasks.generate.prompter import USUAL_NEW_TOKENS, Prompt, Prompter, Rules, schema_text
from shoal.tasks.generate.prompts.columns import PromptColumns
from shoal.tasks.generate.prompts.template import Template
from shoal.tasks.generate.recipe import GenerateRecipe
from shoal.tasks.generate.writer import Writer
from shoal.tasks.limits import FeedLimits
from shoal.tasks.model_files import read_text, tokenizer_file
from shoal.tasks.outputs.results import ResultColumn
from shoal.tasks.task import Identity, Minibatch, Request
from shoal.tasks.text.options import TextOptions
from shoal.tasks.text.tokens.tokenizer import Tokenizer

# A pipeline has a task for each set of columns and of options, and they share one tokenizer.
_IN_USE: WeakValueDictionary[object, Prompter] = WeakValueDictionary()


class GenerateTask(DecodingTask):
    feeder: PromptFeeder
    remedy = "shorten or correct the prompt"
    # Workers get no more at a time, so that they finish together.
    rows_at_once = 64

    def __init__(self, request: Request, graphs: DecoderFiles) -> None:
        # All that can be told without the model is told before it is loaded.
        options, columns = request.options[GenerateOptions], PromptColumns(request)
        self._options = options = replace(options, schema=schema_text(options))
        self._prompter = prompter = _prompter(request, graphs)
        rules = prompter.rules(options, has_messages=columns.has_messages)
        super().__init__(replace(request, model=graphs), PromptFeeder(columns, prompter, rules))
        self.name, self.combined_fields = "generate", self.feeder.writes
        request.note(f"the task is generate: {_described(rules, prompter.recipe)}")

    def start_at(self, time: str) -> None:
        self._options = replace(self._options, now=time)
        self.feeder.rules = replace(self.feeder.rules, now=time)

    def count_finished(self, columns: Sequence[pa.Array]) -> None:
        self.feeder.count_finished(columns)

    def streamed(self, given: Any, row: int, keywords: Mapping[str, Any]) -> Prompt:
        """The prompt for a call that has options of its own. Any thread may ask."""
        if unknown := keywords.keys() - GenerateOptions.options().keys():
            raise TypeError(f"stream() got an unexpected keyword argument {min(unknown)!r}")
        check_count("row", row)
        options = self._options.with_keywords(keywords)
        given = given.tolist() if isinstance(given, np.ndarray) else given
        is_list = isinstance(given, list | tuple)
        are_tokens = is_list and all(isinstance(each, Integral) for each in given)
        if options.template is not None and not is_list:
            given = _filled(Template(options.template), given)
        elif not (is_list or isinstance(given, str)):
            hint = "give a text, a list of messages or a list of token ids"
            raise InputError(f"the prompt is {brief(given)}", hint)
        if keywords.get("chat") is False and keywords.get("system") is None:
            options = replace(options, system=None)
        rules = self._prompter.rules(options, has_messages=is_list and not are_tokens)
        if not (tokens := given if are_tokens else self._prompter.encode(given, rules)):
            raise InputError("the prompt is empty", hint="give it at least one token")
        return replace(self._prompter.prompt(tokens, rules, row), is_streamed=True)

    def _row(self, batch: Minibatch) -> Writer:
        return Writer(batch.feed[PROMPT][0], self._prompter, self.engine.signature.inputs)

    def _feed_limits(self, results: Sequence[ResultColumn]) -> FeedLimits:
        """A sample depends on its row's number, so only greedy answers serve for equal rows."""
        return FeedLimits(tokens=1, skips_copies=not self.feeder.rules.decoding.samples)

    def _identity(self) -> Identity:
        # As text, since a 0 would be left out, and a tuple would come back as a list.
        given = self._options.given | {"seed": self._options.seed or None}
        flags = {flag_of(name): repr(value) for name, value in given.items() if value is not None}
        return {
            "tokenizer": self._prompter.tokenizer.digest,
            "model's settings": self._prompter.recipe.digest,
            "--text": [field.name for field in self.feeder.reads],
            **flags,
        }

    def portable_options(self) -> Options:
        names = () if self._options.template else (self.feeder.reads[0].name,)
        text = TextOptions(text=names, tokenizer=self._prompter.tokenizer.path)
        return Options.of(text, self._portable_options())

    def _portable_options(self) -> GenerateOptions:
        return replace(self._options, recipe=self._prompter.recipe)


def _prompter(request: Request, graphs: DecoderFiles) -> Prompter:
    model, named = request.model, request.options[TextOptions].tokenizer
    path = tokenizer_file(model, named)
    recipe = request.options[GenerateOptions].recipe
    recipe = recipe or GenerateRecipe.read(model, graphs, has_own_tokenizer=not named)
    key = path, digest(read_text(path).encode()), recipe
    if not (prompter := _IN_USE.get(key)):
        tokenizer = Tokenizer(path, recipe.tokenizing, request.threads)
        prompter = _IN_USE[key] = Prompter(tokenizer, recipe)
    return prompter


def _filled(template: Template, given: Any) -> Any:
    cells = {template.names[0]: given} if isinstance(given, str) else given
    if not isinstance(cells, Mapping) or any(cells.get(name) is None for name in template.names):
        raise InputError(
            f"the template needs {listed(template.names)}", hint="give a dict with those keys"
        )
    return template.fill({name: str(cells[name]) for name in template.names})


def _described(rules: Rules, recipe: GenerateRecipe) -> str:
    d = rules.decoding
    steps = ["with the chat template"] if rules.chat else []
    if d.samples:
        cuts = f"top-k {d.top_k or 'off'}, top-p {d.top_p:g}"
        steps.append(f"sampled at temperature {d.temperature:g}, {cuts}, seed {rules.seed}")
    else:
        steps.append("greedy")
    if d.max_length and not d.max_new_tokens:
        steps.append(f"up to {d.max_length:,} tokens{'' if recipe.has_encoder else ' in all'}")
    else:
        steps.append(f"up to {d.max_new_tokens or USUAL_NEW_TOKENS:,} new tokens")
    return ", ".join(steps)
