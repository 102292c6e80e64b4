"""Decides which rows may share a feed. Each must get the answer that it would get alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shoal.errors import UnsupportedError
from shoal.tasks.feeder import fixed_batch
from shoal.tasks.outputs.results import ResultColumn

if TYPE_CHECKING:
    from shoal.runtime.model import Model

# One core runs a whole compiled feed: this fills its matrix products and stays within its cache.
COMPILED_FEED_TOKENS = 512
# ONNX Runtime shares one feed among all cores, and has a cost for each call.
SHARED_FEED_TOKENS = 2048
_ALONE = "running one row at a time, which is slower"


@dataclass(frozen=True)
class FeedLimits:
    """A feed has at most `tokens` of work, or exactly `rows` rows where the model insists.

    With `pads`, texts of different lengths share a feed. With `trims`, rows that come padded
    lose their padding. `may_pad` says whether padding is proven to change nothing, and is asked
    only once that matters. With `skips_copies`, equal rows in a window are computed once.
    """

    tokens: int = 1
    rows: int | None = None
    pads: bool = False
    trims: bool = False
    may_pad: Callable[[], bool] = bool
    skips_copies: bool = False


def may_share_feeds(
    engine: Model, results: Sequence[ResultColumn], note: Callable[[str], None]
) -> bool:
    rows = fixed_batch(engine.signature.inputs)
    reason = None if rows == 1 else engine.batching.mixes_rows(each.output for each in results)
    if rows and reason:
        raise UnsupportedError(
            f"the model takes only batches of exactly {rows} rows, "
            f"in which rows might change each other's results: {reason}",
            hint="export it with a batch of 1, or with a dynamic first axis",
        )
    if rows == 1:
        note(f"{_ALONE}: the model's batch size is fixed at 1; `shoal edit` may be able to free it")
    elif reason:
        note(f"{_ALONE}: rows that share a batch might change each other's results, as {reason}")
    return not reason


def usual_tokens(engine: Model) -> int:
    return COMPILED_FEED_TOKENS if engine.batching.rows_independent else SHARED_FEED_TOKENS


def ignores_padding(engine: Model, results: Sequence[ResultColumn]) -> bool:
    # An axis of tokens is cut back after padding, but any other would keep its padded size.
    reshapes = any(None in result.sizes[result.per_token :] for result in results)
    return not reshapes and not reads_padding(engine, results)


def reads_padding(engine: Model, results: Sequence[ResultColumn]) -> str | None:
    return engine.batching.reads_padding(result.output for result in results)
