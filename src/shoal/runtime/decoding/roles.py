"""What each input and output of a decoder is for, by the names that exporters agree on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.base.sizes import symbol
from shoal.errors import UnsupportedError
from shoal.model.signature import NodeArg, numpy_dtype
from shoal.runtime.decoding.files import DecoderFiles, cache_name

Array = NDArray[Any]

TOKENS = ("input_ids", "decoder_input_ids")
MASKS = ("attention_mask", "decoder_attention_mask")
POSITIONS = ("position_ids", "cache_position")
BRANCH = "use_cache_branch"
ENCODED, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
ZEROS = "token_type_ids"
KEPT_LOGITS = ("num_logits_to_keep", "logits_to_keep")
LOGITS = "logits"

# The sizes of a compiled step, for one sequence.
NEW, PAST, WANTED = symbol("new", 1), symbol("past"), symbol("wanted")
CAPACITY, ENCODER_LENGTH = symbol("capacity", 1), symbol("encoded", 1)

_KNOWN = {*TOKENS, *MASKS, *POSITIONS, *KEPT_LOGITS, BRANCH, ENCODED, ENCODER_MASK, ZEROS}
_WINDOW = "past_sliding_length"
# The sizes that a graph may leave open, and the settings that can tell them.
_SETTINGS = {
    "kv_cache_dim": ("head_size",),
    "batch_size x num_heads": ("n_head", "num_attention_heads"),
}


@dataclass(frozen=True)
class CacheTensor:
    """It goes in as `past`, and comes out as `present`. `shape` is at one sequence's start.

    The tokens run along `axis`, which a recurrent state lacks. In cross-attention they are the
    encoder's, so the first step fills the tensor for good.
    """

    past: str
    present: str
    dtype: str
    shape: tuple[int, ...]
    axis: int | None
    is_cross: bool

    def shape_at(self, tokens: Any) -> tuple[Any, ...]:
        return tuple(tokens if i == self.axis else dim for i, dim in enumerate(self.shape))

    def bytes_at(self, tokens: int) -> int:
        return math.prod(self.shape_at(tokens)) * np.dtype(self.dtype).itemsize


def cache_tensors(files: DecoderFiles) -> list[CacheTensor]:
    """Also checks that every other input is one that a decoder can be given."""
    name, starter = files.step.source.name, files.first or files.step
    given = {arg.name for arg in starter.outputs}
    for arg in (*files.step.inputs, *starter.inputs):
        is_known = cache_name(arg.name) in given or arg.name in _KNOWN
        if not is_known or (arg.name.startswith("encoder_") and not files.encoder):
            raise UnsupportedError(
                f"{name} takes {arg.name!r}, which cannot be made from tokens",
                hint="give a decoder or an encoder-decoder from optimum or ORT GenAI's builder",
            )
    if LOGITS not in given:
        raise UnsupportedError(
            f"{name} has no output {LOGITS!r} to choose tokens by",
            hint="export it with its output layer, as for the task text-generation-with-past",
        )
    return [_described(arg, files) for arg in files.step.inputs if cache_name(arg.name)]


def _described(arg: NodeArg, files: DecoderFiles) -> CacheTensor:
    shape: list[int] = []
    axis = None
    for i, dim in enumerate(arg.shape):
        if isinstance(dim, int):
            shape.append(dim)
        elif stated := [x for x in map(files.settings.get, _SETTINGS.get(dim or "", ())) if x]:
            shape.append(int(stated[0]))
        elif dim not in _SETTINGS and (i == 0 or dim == "batch_size"):
            shape.append(1)
        elif dim not in _SETTINGS and axis is None:
            axis = i
            # ORT's attention slides its window within a buffer that is there from the start.
            window = files.settings.get("sliding_window") if dim == _WINDOW else None
            shape.append(window["window_size"] if isinstance(window, dict) else 0)
        else:
            raise UnsupportedError(
                f"nothing tells the size of axis {i} ({dim}) of the cache's {arg.name!r}",
                hint="keep the export's config.json or genai_config.json beside the model",
            )
    present, dtype = cache_name(arg.name), numpy_dtype(arg)
    if dtype is None or not shape:
        raise UnsupportedError(
            f"the cache's {arg.name!r} is a {arg.type} of shape {arg.shape}, which is unusual",
            hint="export the model in float32",
        )
    assert present
    is_cross = ".encoder." in arg.name or "cross" in arg.name
    return CacheTensor(arg.name, present, dtype.name, tuple(shape), axis, is_cross)


def token_feed(args: Sequence[NodeArg], past: int, tokens: Sequence[int]) -> dict[str, Array]:
    """The inputs that follow from one sequence's new tokens, and the number before them."""
    total = past + len(tokens)
    values: dict[str, Any] = {
        **dict.fromkeys(TOKENS, tokens),
        **dict.fromkeys(MASKS, np.ones(total)),
        **dict.fromkeys(POSITIONS, np.arange(past, total)),
        **dict.fromkeys(KEPT_LOGITS, 1),
        ZEROS: np.zeros(len(tokens)),
        BRANCH: [past > 0],
    }
    return {
        arg.name: np.array(values[arg.name], numpy_dtype(arg), ndmin=len(arg.shape))
        for arg in args
        if arg.name in values
    }


def from_encoder(feed: Mapping[str, Array], encoded: Array) -> dict[str, Array]:
    """The decoder's inputs that follow from the encoder's feed and its first output."""
    mask = feed.get(MASKS[0])
    fits = mask is not None and mask.shape == encoded.shape[:2]
    everything = np.ones(encoded.shape[:2], np.int64)
    return {ENCODED: encoded, ENCODER_MASK: mask if mask is not None and fits else everything}
