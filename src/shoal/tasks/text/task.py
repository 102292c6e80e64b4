"""Runs a model over a column of text, as tokens or as it is."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pyarrow as pa

from shoal.base.cache import digest
from shoal.errors import DataError, InputError
from shoal.model.reading.hub import find_beside
from shoal.tables.names import column_named
from shoal.tasks import limits
from shoal.tasks.feeder import fixed_batch
from shoal.tasks.limits import FeedLimits
from shoal.tasks.results import Result, as_columns, describe_tensors
from shoal.tasks.tables.options import ColumnOptions
from shoal.tasks.tables.task import refuse_levels, string_feeder, table_limits
from shoal.tasks.task import Identity, Note, Request, Task
from shoal.tasks.text.feeder import TextFeeder
from shoal.tasks.text.options import TextOptions
from shoal.tasks.text.pooling import is_token_vectors, normalized, pooled
from shoal.tasks.text.tokenizer import Tokenizer, default_limit
from shoal.tasks.token_inputs import fixed_length, token_roles

MODEL_FILES = ("tokenizer.json", "tokenizer_config.json", "config.json")


def bind(request: Request) -> Task | None:
    options, source = request.options[TextOptions], request.source
    if options.text is None:
        return None
    column = source.field(column_named(options.text, source), "text")
    tokenizer = _start_tokenizer(request, options.tokenizer)
    inputs = request.engine.signature.inputs
    if request.options[ColumnOptions].bind:
        raise InputError(
            "--text and --bind both say what the model is fed", hint="leave out one of them"
        )
    task: Task
    if [arg.type for arg in inputs] != ["tensor(string)"]:
        token_roles(inputs)  # A model that takes no text is the first thing to mention.
        if tokenizer is None:
            raise DataError(
                f"there is no tokenizer.json beside {os.fspath(request.model)}",
                hint="name the model's tokenizer.json with --tokenizer",
            )
        task = TokenTask(request, column, tokenizer.result())
    elif options.max_length or options.tokenizer:
        raise InputError(
            "the model takes text as it is, with no tokenizer",
            hint="leave out --max-length and --tokenizer",
        )
    else:
        task = TextTask(request, string_feeder(request, column))
    refuse_levels(request)
    return task


def _start_tokenizer(request: Request, path: Path | None) -> Future[Tokenizer] | None:
    """It loads on a thread, which leaves the caller free to load the model."""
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
    request.locate()  # A model that cannot be found is the first thing to mention.
    if not (path := path or find_beside(request.model, "tokenizer.json")):
        return None
    loader = ThreadPoolExecutor(1)
    tokenizer = loader.submit(Tokenizer, path, request.threads)
    loader.shutdown(wait=False)
    return tokenizer


class TextTask(Task):
    """For a model that takes text as it is. `TokenTask` adds a tokenizer."""

    _has_tokens = False

    @property
    def options(self) -> TextOptions:
        return self.request.options[TextOptions]

    def outputs(self, note: Note) -> list[Result]:
        options = self.options
        results = self.chosen(
            describe_tensors(self.engine, self.feeder, of_tokens=self._has_tokens)
        )
        if options.pooling:
            results = [pooled(results, options.pooling, note)]
        elif options.pool is None and (wide := list(filter(is_token_vectors, results))):
            note(f"writing {wide[0].name!r} for every token; --pool mean gives one vector a row")
        if options.normalize:
            results = normalized(results)
        return results if options.pooling else as_columns(self.engine, results)

    def _check_outputs(self) -> None:
        if not self.options.pooling:  # Which writes only one.
            super()._check_outputs()

    def _feed_limits(self, results: Sequence[Result]) -> FeedLimits:
        return table_limits(self.engine, results, classical=False)

    def _identity(self) -> Identity:
        return {
            "--text": self.feeder.reads[0].name,
            "--pool": self.options.pooling,
            "--normalize": self.options.normalize,
        }

    def _portable_options(self) -> TextOptions:
        return self.options


class TokenTask(TextTask):
    remedy = (
        "check that the tokenizer is the model's own "
        "and that --max-length is no more than the model takes"
    )
    _has_tokens = True

    def __init__(self, request: Request, column: pa.Field, tokenizer: Tokenizer) -> None:
        inputs, limit = request.engine.signature.inputs, request.options[TextOptions].max_length
        if limit is None:
            if limit := fixed_length(inputs):
                origin = "the model's fixed length"
            else:
                limit, origin = default_limit(tokenizer, request.model)
            request.note(f"using --max-length {limit}, {origin}")
        super().__init__(request, TextFeeder(inputs, column, tokenizer, limit))
        self.most_tokens, self._tokenizer_file = limit, tokenizer.path

    def _feed_limits(self, results: Sequence[Result]) -> FeedLimits:
        engine = self.engine
        if length := fixed_length(engine.signature.inputs):
            pads = True
            if effect := limits.reads_padding(engine, results):
                self.request.note(
                    f"texts are padded to the model's fixed length of {length}, "
                    f"which might change their results, as {effect}"
                )
        else:  # For a fixed batch, rows of other lengths are a better filling than copies.
            needs_filling = (fixed_batch(engine.signature.inputs) or 1) > 1
            pads = needs_filling and limits.ignores_padding(engine, results)
        may_pad = cache(partial(limits.ignores_padding, engine, results))
        return FeedLimits(limits.usual_tokens(engine), pads=pads, may_pad=may_pad)

    def _identity(self) -> Identity:
        # Without --max-length, the limit comes from files beside the model.
        return {
            "tokenizer": digest(self._tokenizer_file.read_bytes()),
            **super()._identity(),
            "--max-length": self.most_tokens,
        }

    def _portable_options(self) -> TextOptions:
        file = self._tokenizer_file.absolute()
        return replace(self.options, tokenizer=file, max_length=self.most_tokens)
