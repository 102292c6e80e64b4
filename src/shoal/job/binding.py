"""Decides how a table's columns become a model's inputs."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.data.feeder import Feeder
from shoal.data.source import Source
from shoal.data.text_feeder import TextFeeder, fixed_length, takes_tokens, token_roles
from shoal.data.tokenizer import Tokenizer, default_limit
from shoal.errors import DataError, InputError, UnsupportedError
from shoal.job.options import TextOptions
from shoal.model.hub import find_beside
from shoal.model.signature import NodeArg

if TYPE_CHECKING:
    from shoal.engine import Engine

Model = str | os.PathLike[str]


class Binder:
    """Starts to load the tokenizer at once, which leaves the caller free to load the model."""

    def __init__(
        self,
        model: Model,
        source: Source,
        text: TextOptions | None,
        threads: int,
        bind: Sequence[str] = (),
    ) -> None:
        self._model = model
        self._source = source
        self._text = text
        self._bind = bind
        self._tokenizer = None
        if text and (path := text.tokenizer or find_beside(model, "tokenizer.json")):
            loader = ThreadPoolExecutor(1)
            self._tokenizer = loader.submit(Tokenizer, path, threads)
            loader.shutdown(wait=False)

    def bind(self, engine: Engine, note: Callable[[str], None], keep: Sequence[str] = ()) -> Feeder:
        """`keep` names the kept columns, which an unnamed matrix leaves out."""
        inputs = getattr(engine, "inputs", engine)
        if not inputs:
            raise UnsupportedError(
                "the model has no inputs, so it cannot be run over a table",
                hint="call it from Python, with shoal.InferenceSession",
            )
        if self._text and [arg.type for arg in inputs] != ["tensor(string)"]:
            return self._bind_tokens(inputs, self._text, note)
        from shoal.data.column_feeder import ColumnFeeder

        if self._text is None:
            self._check_names(inputs)
            return ColumnFeeder(inputs, [self._source.field(arg.name, "typed") for arg in inputs])
        if self._text.max_length or self._text.tokenizer:
            raise InputError(
                "the model takes text as it is, with no tokenizer",
                hint="leave out --max-length and --tokenizer",
            )
        return ColumnFeeder(inputs, [self._source.field(self._text.column, "text")])

    def _bind_tokens(
        self, inputs: Sequence[NodeArg], text: TextOptions, note: Callable[[str], None]
    ) -> Feeder:
        token_roles(inputs)  # A model that takes no text is the first thing to mention.
        if self._tokenizer is None:
            raise DataError(
                f"there is no tokenizer.json beside {os.fspath(self._model)}",
                hint="name the model's tokenizer.json with --tokenizer",
            )
        tokenizer = self._tokenizer.result()
        limit = text.max_length
        if limit is None:
            fixed = fixed_length(inputs)
            limit, origin = (
                (fixed, "the model's fixed length")
                if fixed
                else default_limit(tokenizer, self._model)
            )
            note(f"using --max-length {limit}, {origin}")
        return TextFeeder(inputs, self._source.field(text.column, "text"), tokenizer, limit)

    def _check_names(self, inputs: Sequence[NodeArg]) -> None:
        source = self._source
        missing = [arg for arg in inputs if arg.name not in source.names]
        if missing and takes_tokens(missing):
            raise InputError(
                "the model takes token ids, so it needs a column of text",
                hint=f"name one in {source.path} with --text; {source.describe_columns()}",
            )
        if missing and source.names:
            wanted = ", ".join(f"{arg.name!r} {arg.shape}" for arg in missing)
            raise InputError(
                f"{source.path} has no column for the model's input {wanted}",
                hint="each input is read from the column of its name, "
                f"with a list in each row for a vector; {source.describe_columns()}",
            )


def check_tokenizer(path: Path | None) -> None:
    if path and not os.path.isfile(path):
        raise DataError(
            f"the tokenizer {path} is not a file",
            hint="give --tokenizer the path of a tokenizer.json",
        )
