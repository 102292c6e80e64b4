"""Makes a model's token inputs from a column of text."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.base.plurals import counted
from shoal.errors import InputError
from shoal.model.signature import NodeArg, numpy_dtype
from shoal.tasks.feeder import Prepared, Remark, Tensors
from shoal.tasks.text.tokenizer import Tokenizer, Tokens
from shoal.tasks.token_inputs import fixed_length, token_roles

# Unlike any usual width, so that the token axis stands out in the example's outputs.
_EXAMPLE_LENGTH = 7


class TextFeeder:
    """Pads a feed to the model's fixed length, or else to its longest row."""

    def __init__(
        self, inputs: Sequence[NodeArg], field: pa.Field, tokenizer: Tokenizer, limit: int
    ) -> None:
        self.reads = [field]
        self._inputs = inputs
        self._roles = token_roles(inputs)
        self._fixed = fixed_length(inputs)
        self._tokenizer = tokenizer
        self.limit = limit
        self._cut = self._empty = self._null = 0
        if self._fixed and limit > self._fixed:
            raise InputError(
                f"--max-length is {limit}, but the model's length is fixed at {self._fixed}",
                hint="leave out --max-length",
            )
        if limit <= tokenizer.special_tokens:
            raise InputError(
                f"a limit of {counted(limit, 'token')} leaves no room for text beside the "
                f"tokenizer's {counted(tokenizer.special_tokens, 'special token')}",
                hint=f"use a --max-length of at least {tokenizer.special_tokens + 1}",
            )

    def prepare(self, columns: Sequence[pa.Array], first_row: int, *, trim: bool) -> Prepared:
        texts = columns[0].to_pylist()
        tokens = self._tokenizer.encode([text for text in texts if text is not None], self.limit)
        lengths = np.zeros(len(texts), np.int64)
        lengths[[text is not None for text in texts]] = tokens.lengths
        starts = lengths.cumsum() - lengths
        self._cut += tokens.cut
        self._null += int((lengths == 0).sum())
        self._empty += texts.count("") if self._tokenizer.special_tokens else 0
        work = np.where(lengths, self._fixed, 0) if self._fixed else lengths
        return Prepared(lengths, work, lambda rows: self._feed(tokens, starts[rows], lengths[rows]))

    def example(self) -> Tensors:
        length = self._fixed or min(_EXAMPLE_LENGTH, self.limit)
        zeros = np.zeros(length, np.int32)
        return self._feed(
            Tokens(zeros, zeros, np.array([length]), 0), np.array([0]), np.array([length])
        )

    def remarks(self) -> list[Remark]:
        cut = Remark("cut", f"cut at {self.limit} tokens", self._cut, is_omission=self._cut > 0)
        empty = Remark("empty", "with empty text, run as the empty text", self._empty)
        null = Remark("null", "with no text, given empty outputs", self._null, is_omission=True)
        return [cut, *(each for each in (empty, null) if each.rows)]

    def _feed(
        self, tokens: Tokens, starts: NDArray[np.int64], lengths: NDArray[np.int64]
    ) -> Tensors:
        width = self._fixed or int(lengths.max())
        real = np.arange(width) < lengths[:, None]
        places = (starts[:, None] + np.arange(width))[real]
        feed = {}
        for arg in self._inputs:
            tensor = feed[arg.name] = np.zeros(real.shape, numpy_dtype(arg))
            match self._roles[arg.name]:
                case "ids":
                    tensor[real] = tokens.ids[places]
                    tensor[~real] = self._tokenizer.pad_id
                case "mask":
                    tensor[:] = real
                case "types":
                    tensor[real] = tokens.type_ids[places]
                case "positions":
                    tensor[:] = np.arange(width)
        return feed
