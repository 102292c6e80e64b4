"""Takes on the requests to run a model over text, as tokens or as it is."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from shoal.base.cache import Cache
from shoal.base.options import NO_OPTIONS, Options, flag_of
from shoal.errors import DataError, InputError
from shoal.model.reading.declared import declared
from shoal.model.reading.source import ModelSource
from shoal.model.signature import NodeArg
from shoal.tables.readers.media_source import MediaSource
from shoal.tasks import Suggestion
from shoal.tasks.model_files import beside, no_tokenizer
from shoal.tasks.options import TaskOptions
from shoal.tasks.outputs.label_options import LabelOptions
from shoal.tasks.outputs.output_options import OutputOptions
from shoal.tasks.tables.options import ColumnOptions
from shoal.tasks.tables.task import refuse_levels, string_feeder
from shoal.tasks.task import Request, Task
from shoal.tasks.text.choosing import Chooser
from shoal.tasks.text.columns import holds_token_ids, text_fields
from shoal.tasks.text.kinds import KINDS, StringTask, TokenTask
from shoal.tasks.text.options import TextOptions
from shoal.tasks.text.recipe import TOKEN_VECTORS
from shoal.tasks.text.tokens.tokenizer import Tokenizer
from shoal.tasks.token_inputs import (
    names_token_ids,
    refuse_texts_with_images,
    takes_only_tokens,
    takes_tokens,
    token_roles,
)

_KNOWN_OPTIONS = (TextOptions, TaskOptions, LabelOptions, OutputOptions, ColumnOptions)
_WRITTEN = {"embed": "vectors", "classify": "labels", "rerank": "scores", "entities": "entities"}
# The chooser is None on a worker, which is sent the recipe.
_Reading = tuple[Chooser | None, Tokenizer | None]


def takes_text(model: Any, options: Options, cache_dir: Path | None) -> bool:
    """Whether this is a task on text, for which no column is named. The model is not loaded."""
    if options[TextOptions].text or options[ColumnOptions].bind:
        return False
    inputs = declared(ModelSource(model), Cache(cache_dir)).denotations
    return _is_asked(options) or names_token_ids(inputs)


def suggest(model: str, inputs: Sequence[NodeArg], outputs: Sequence[NodeArg]) -> Suggestion | None:
    refuse_texts_with_images(inputs)
    if not takes_tokens(inputs) or not takes_only_tokens(inputs):
        return None
    names = [arg.name for arg in outputs]
    chooser = Chooser(model, NO_OPTIONS)
    task, origin = chooser.found_task(names, has_pairs=True)
    flags = "" if chooser.tokenizer_file() else " --tokenizer tokenizer.json"
    if task == "raw" and chooser.own_vector(names):
        return Suggestion(f"texts.csv -o vectors.parquet --task embed{flags}")
    if task == "raw" and set(TOKEN_VECTORS) & set(names):
        remark = "The model's files do not say how to make one vector a row. The mean is usual."
        return Suggestion(f"texts.csv -o vectors.parquet --pool mean{flags}", remark)
    data = "texts.csv"
    if pair := chooser.pair(task):
        data, flags = "pairs.csv", f" --text {pair[0]} --text {pair[1]}{flags}"
    arguments = f"{data} -o {_WRITTEN.get(task, 'outputs')}.parquet{flags}"
    return Suggestion(arguments, f"The task is {task}, {origin}.")


def bind(request: Request) -> Task | None:
    options, source = request.options[TextOptions], request.source
    if isinstance(source, MediaSource) or not all(
        isinstance(group, _KNOWN_OPTIONS) for group in request.options.groups
    ):
        return None
    is_asked, is_bound = _is_asked(request.options), bool(request.options[ColumnOptions].bind)
    if not is_asked and (is_bound or not _may_be_for_text(request)):
        return None
    # A mistake that can be told without the model is told first.
    fields = text_fields(request) if options.text else None
    _check_files(request)
    read = _start_reading(request)
    inputs = request.engine.signature.inputs
    if not is_asked and not takes_tokens(inputs):
        return None
    if is_bound:
        raise InputError(
            "--text and --bind both say what the model is fed", hint="leave out one of them"
        )
    refuse_levels(request)
    if [arg.type for arg in inputs] == ["tensor(string)"]:
        return _string_task(request)
    token_roles(inputs)  # A model that takes no text is the first thing to mention.
    chooser, tokenizer = read()
    recipe, graph = options.recipe, request.engine.signature
    # Not every reranker is marked as one, and its query must not be passed over.
    wants_pair = chooser and chooser.wants_pairs(graph, may_have_pairs=not request.source.is_blank)
    fields = fields or text_fields(request, wants_pair=bool(wants_pair))
    if tokenizer is None:
        raise no_tokenizer(request.model)
    if chooser:
        recipe = chooser.recipe(graph, len(fields), tokenizer.saved_limit, request.note)
    assert recipe
    task = KINDS.get(recipe.task, TokenTask)(request, fields, tokenizer, recipe)
    task.further_files = chooser.module_files if chooser else ()
    return task


def _is_asked(options: Options) -> bool:
    return bool(options[TextOptions].given) or options[TaskOptions].task in KINDS


def _may_be_for_text(request: Request) -> bool:
    """A tokenizer is reason enough to start on it before the model is loaded."""
    if not isinstance(request.model, str | os.PathLike):
        return False
    has_tokenizer = bool(beside(request.locate(), "tokenizer.json"))
    is_likely = has_tokenizer or takes_tokens(request.engine.signature.inputs)
    return is_likely and not holds_token_ids(request.source)


def _check_files(request: Request) -> None:
    path = request.options[TextOptions].tokenizer
    if path and not os.path.isfile(path):
        raise DataError(
            f"the tokenizer {path} is not a file",
            hint="give --tokenizer the path of a tokenizer.json",
        )
    if not isinstance(request.model, str | os.PathLike):
        raise InputError(
            "a job on text reads the tokenizer's settings from beside the model",
            hint="give the model's path",
        )


def _start_reading(request: Request) -> Callable[[], _Reading]:
    """A tokenizer that is at hand loads on a thread, which leaves the caller to load the model."""
    file = request.options[TextOptions].tokenizer or beside(request.locate(), "tokenizer.json")
    if not file:
        return partial(_read, request)
    loader = ThreadPoolExecutor(1)
    reading = loader.submit(_read, request)
    loader.shutdown(wait=False)
    return reading.result


def _read(request: Request) -> _Reading:
    options = request.options[TextOptions]
    if options.recipe and options.tokenizer:
        return None, Tokenizer(options.tokenizer, options.recipe.tokenizing, request.threads)
    chooser = Chooser(request.model, request.options)
    path = chooser.tokenizer_file()
    return chooser, Tokenizer(path, chooser.tokenizing(), request.threads) if path else None


def _string_task(request: Request) -> Task:
    options, [field, *second] = request.options[TextOptions], text_fields(request)
    allowed = ["text", "normalize", "pool"] if options.pool == "none" else ["text", "normalize"]
    others = [flag_of(name) for name in options.given if name not in allowed]
    if others or second:
        raise InputError(
            "the model takes one text as it is, with no tokenizer",
            hint=f"leave out {others[0] if others else 'the second --text'}",
        )
    return StringTask(request, string_feeder(request, field))
