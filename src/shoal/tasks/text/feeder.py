"""Makes a model's token inputs from one or two columns of text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.base.plurals import counted
from shoal.errors import InputError
from shoal.model.signature import NodeArg, numpy_dtype
from shoal.tasks.feeder import Prepared, Remark, Tensors
from shoal.tasks.text.options import MOST_TOKENS
from shoal.tasks.text.recipe import Feeding
from shoal.tasks.text.tokens.tokenizer import Text, Tokenizer, Tokens
from shoal.tasks.token_inputs import fixed_length, token_roles

# Unlike any usual width, so that the token axis stands out in the example's outputs.
_EXAMPLE_LENGTH = 7


class TokenInputs:
    """Pads a feed to the `width` that the model needs, or else to its longest row."""

    def __init__(self, inputs: Sequence[NodeArg], feeding: Feeding, pad_id: int) -> None:
        roles = token_roles(inputs)
        self._inputs = [(arg, roles[arg.name], numpy_dtype(arg)) for arg in inputs]
        self._feeding, self._pad_id = feeding, pad_id
        self.width = fixed_length(inputs) or feeding.width
        if self.width and feeding.limit > self.width:
            raise InputError(
                f"--max-length is {feeding.limit}, but the model's length is fixed at {self.width}",
                hint="leave out --max-length",
            )

    def prepared(
        self, tokens: Tokens, lengths: NDArray[np.int64], cut: Sequence[int] = ()
    ) -> Prepared:
        """`lengths` are those of the tokens, with a 0 wherever there is nothing to feed."""
        starts = lengths.cumsum() - lengths
        work = np.where(lengths, self.width, 0) if self.width else lengths
        return Prepared(
            lengths, work, lambda rows: self._feed(tokens, starts[rows], lengths[rows]), cut=cut
        )

    def example(self) -> Tensors:
        length = self.width or min(_EXAMPLE_LENGTH, self._feeding.limit)
        zeros, lengths = np.zeros(length, np.int32), np.array([length])
        return self._feed(Tokens(zeros, zeros, lengths), np.array([0]), lengths)

    def _feed(
        self, tokens: Tokens, starts: NDArray[np.int64], lengths: NDArray[np.int64]
    ) -> Tensors:
        steps = np.arange(self.width or lengths.max())
        real, places = steps < lengths[:, None], starts[:, None] + steps
        ids = np.where(real, tokens.ids.take(places, mode="clip"), self._pad_id)
        return self._tensors(ids, tokens.type_ids.take(places, mode="clip") * real, real)

    def lone_feed(self, ids: list[int], types: list[int]) -> Tensors:
        """One text has nothing to gather or to pad."""
        rows = np.array([ids, types, [1] * len(ids)], np.int64)
        return self._tensors(rows[:1], rows[1:2], rows[2:])

    def _tensors(self, ids: NDArray[Any], types: NDArray[Any], real: NDArray[Any]) -> Tensors:
        feeding = self._feeding
        feed = {}
        for arg, role, dtype in self._inputs:
            tensor: NDArray[Any]
            match role:
                case "ids":
                    tensor = ids
                case "mask":
                    tensor = real if feeding.masks else np.ones_like(real)
                case "types":
                    tensor = types if feeding.types else np.zeros_like(types)
                case "positions" if feeding.after_pad is None:
                    tensor = np.tile(np.arange(ids.shape[1]), (len(ids), 1))
                case "positions":
                    counts = ids != feeding.after_pad
                    tensor = counts.cumsum(axis=1) * counts + feeding.after_pad
                case "cache":
                    sizes = (size if isinstance(size, int) else 0 for size in arg.shape[1:])
                    tensor = np.zeros((len(ids), *sizes))
                case "has cache":
                    tensor = np.zeros((1,) * len(arg.shape))
            feed[arg.name] = tensor.astype(dtype, copy=False)
        return feed


class TextFeeder:
    """Feeds each row's text or pair as one, cut at the limit. A list stands for a text's ids."""

    def __init__(
        self,
        inputs: Sequence[NodeArg],
        fields: Sequence[pa.Field],
        tokenizer: Tokenizer,
        feeding: Feeding,
    ) -> None:
        self.reads = list(fields)
        self.inputs = TokenInputs(inputs, feeding, tokenizer.pad_id)
        self._tokenizer, self._prefix, self._limit = tokenizer, feeding.prefix, feeding.limit
        self._empty_seconds = feeding.empty_seconds
        self._cut = self._empty = self._null = 0
        [taken] = tokenizer.encode([(self._prefix, "") if fields[1:] else self._prefix]).lengths
        # How many tokens are left for the text.
        self._room = self._limit - int(taken)
        if self._room < 1:
            own = f"{counted(int(taken), 'special token')}"
            raise InputError(
                f"a limit of {counted(self._limit, 'token')} leaves no room for text beside "
                + (f"the prefix's {taken}" if self._prefix else f"the tokenizer's {own}"),
                hint=f"use a --max-length of at least {taken + 1}",
            )
        self._start()

    def _start(self) -> None:
        self._tokenizer.cut_at(self._limit)

    def prepare(self, columns: Sequence[pa.Array], first_row: int, *, trim: bool) -> Prepared:
        texts: list[Any] = columns[0].to_pylist()
        if pa.types.is_list(columns[0].type):
            tokens = self._tokenizer.completed(texts, self._prefix)
            return self.inputs.prepared(tokens, tokens.lengths, tokens.cut)
        self._empty += texts.count("") if self._tokenizer.special_tokens else 0
        if self._prefix:
            texts = [None if text is None else self._prefix + text for text in texts]
        if len(columns) == 2:
            pairs = zip(texts, columns[1].to_pylist(), strict=True)
            texts = [self._pair(*pair) for pair in pairs]
        present: list[Text] = [text for text in texts if text is not None]
        tokens = self._tokenizer.encode(present)
        lengths, cut = tokens.lengths, tokens.cut
        if len(present) < len(texts):
            lengths = np.zeros(len(texts), np.int64)
            places = [at for at, text in enumerate(texts) if text is not None]
            lengths[places], cut = tokens.lengths, [places[at] for at in cut]
        self._cut += len(cut)
        self._null += len(lengths) - int(np.count_nonzero(lengths))
        return self.inputs.prepared(tokens, lengths, cut)

    def _pair(self, first: str | None, second: str | None) -> Text | None:
        if first is None or second is None:
            return None
        return (first, second) if second or self._empty_seconds else first

    def lone_feed(self, text: str) -> Tensors | None:
        """None for a text that has to be cut, padded or remarked on, which is for `prepare`."""
        if text and not self.inputs.width and (own := self._tokenizer.whole(self._prefix + text)):
            return self.inputs.lone_feed(*own)
        return None

    def example(self) -> Tensors:
        return self.inputs.example()

    def remarks(self) -> list[Remark]:
        cut = Remark("cut", f"cut at {self._limit} tokens", self._cut, is_omission=self._cut > 0)
        return [cut, *self._lacking()] if self._limit < MOST_TOKENS else self._lacking()

    def _lacking(self) -> list[Remark]:
        empty = Remark("empty", "with empty text, run as the empty text", self._empty)
        null = Remark("null", "with no text, given empty outputs", self._null, is_omission=True)
        return [each for each in (empty, null) if each.rows]
