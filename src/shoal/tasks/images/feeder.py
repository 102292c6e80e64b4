"""Feeds a model from a column of images, which are decoded a little ahead of it.

Decoded images wait as bytes, a few megabytes at a time. Only a feed's own become floats.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.base.threads import available_threads
from shoal.errors import ShoalError
from shoal.tasks.feeder import Batch, Prepared, Reject, Remark, Tensors
from shoal.tasks.images.decoding import Decoded, decode
from shoal.tasks.images.image_input import ImageInput
from shoal.tasks.images.recipe import CHANNELS, ImageRecipe, Pixels, Size, spell_size
from shoal.tasks.images.throttle import CpuThrottle
from shoal.tasks.media.cells import Cell, MediaColumn
from shoal.tasks.media.opening import Unusable

# A run is the rows that are prepared together. These bound its decoded and its encoded images.
_RUN_BYTES = 2500 << 10
_ENCODED_RUN_BYTES = 8 << 20
_MOST_RUN_ROWS = 64
# So that a feed holds one image of the usual size. More take more memory, and no less time.
_PIXELS_A_TOKEN = 98
_USUAL_SIZE = (224, 224)

# A decoded image, or the reason for which there is none.
Outcome = Decoded | str


class ImageFeeder:
    """`stamp` is for a table that names files, and changes whenever one of them could have."""

    def __init__(
        self,
        target: ImageInput,
        recipe: ImageRecipe,
        column: MediaColumn,
        threads: int,
        stamp: Callable[[], str] | None,
    ) -> None:
        self.reads = [column.field]
        self.recipe, self.layout, self.stamp = recipe, target.layout, stamp
        self._target, self.column, self._threads = target, column, threads
        self._values = recipe.values(target.dtype)
        self._cut_short, self._first_cut_short = 0, ""

    def prepare(self, columns: Sequence[pa.Array], first_row: int, *, trim: bool) -> Prepared:
        cells = self.column.cells(columns[0])
        return self._prepared(cells, list(map(self._decode, cells)), first_row)

    def prepare_ahead(
        self, batches: Iterator[Batch], first_row: int, *, trim: bool
    ) -> Iterator[tuple[Batch, Prepared]]:
        # With a CPU for each thread and no more, the system keeps to the budget by itself.
        throttle = CpuThrottle(self._threads)
        if self._threads >= available_threads():
            throttle.lift()

        def decode_in_turn(cell: Cell) -> Outcome:
            throttle.wait()
            return self._decode(cell)

        started: deque[tuple[Batch, list[Cell], list[Future[Outcome]]]] = deque()
        decoders = ThreadPoolExecutor(self._threads, "shoal-decode")

        def finished(ahead: int) -> Iterator[tuple[Batch, Prepared]]:
            """The oldest runs, as long as `ahead` rows are being decoded behind them."""
            nonlocal first_row
            while started and sum(len(run[1]) for run in started) - len(started[0][1]) >= ahead:
                run, cells, futures = started.popleft()
                yield run, self._prepared(cells, [each.result() for each in futures], first_row)
                first_row += len(cells)

        try:
            for run in _runs(batches, self._run_rows(), self._target.batch or 1):
                cells = self.column.cells(run[-1])
                started.append((run, cells, [decoders.submit(decode_in_turn, c) for c in cells]))
                yield from finished(self._threads)
            yield from finished(0)
        except ShoalError:  # The rows before an unreadable one come first.
            yield from finished(0)
            raise
        finally:
            throttle.lift()
            decoders.shutdown(wait=False, cancel_futures=True)

    def example(self) -> Tensors:
        height, width = self.recipe.size or _USUAL_SIZE
        size = self._target.size[0] or height, self._target.size[1] or width
        return self._feed([np.zeros((*size, len(self._values)), np.uint8)])

    def remarks(self) -> list[Remark]:
        words = f"with several frames or pages, such as {self._first_cut_short}, "
        remark = Remark("frames", f"{words}had only the first read", self._cut_short, True)
        return [remark] if self._cut_short else []

    def _run_rows(self) -> int:
        """A power of two, which divides into equal feeds, or else whole fixed batches."""
        size = self.recipe.size
        fitting = _RUN_BYTES // (size[0] * size[1] * len(self._values)) if size else 1
        rows = 1 << (min(max(fitting, 1), _MOST_RUN_ROWS).bit_length() - 1)
        batch = self._target.batch or 1
        return max(1, rows // batch) * batch

    def _decode(self, cell: Cell) -> Outcome:
        if cell.file is None:
            return cell.fault
        try:
            decoded = decode(cell.file, self.recipe)
        except Unusable as reason:
            return str(reason)
        size = _size(decoded)
        if not self._target.takes(size):
            return f"{spell_size(size)} pixels, but the model takes {spell_size(self._target.size)}"
        return decoded

    def _prepared(self, cells: list[Cell], outcomes: list[Outcome], first_row: int) -> Prepared:
        kind, work = np.zeros(len(cells), np.int64), np.zeros(len(cells), np.int64)
        kinds: dict[Size, int] = {}
        images, rejects = {}, []
        for row, (cell, outcome) in enumerate(zip(cells, outcomes, strict=True)):
            if isinstance(outcome, str):
                rejects.append(Reject(first_row + row, self.reads[0].name, cell.shown, outcome))
                continue
            images[row], size = outcome.pixels, _size(outcome)
            kind[row] = kinds.setdefault(size, len(kinds) + 1)
            work[row] = max(1, size[0] * size[1] // _PIXELS_A_TOKEN)
            if outcome.has_more:
                self._cut_short += 1
                self._first_cut_short = self._first_cut_short or str(cell.shown)
        return Prepared(kind, work, partial(self._feed_rows, images), rejects)

    def _feed_rows(self, images: dict[int, Pixels], rows: NDArray[np.intp]) -> Tensors:
        return self._feed([images[row] for row in rows.tolist()])

    def _feed(self, images: Sequence[Pixels]) -> Tensors:
        tensor, planes = self._target.allocate(len(images), *images[0].shape)
        places = CHANNELS[self.recipe.channels]
        for pixels, own in zip(images, planes, strict=True):
            if pixels.dtype != np.uint8:
                levels = pixels.reshape(-1, len(places)).T[list(places)]
                own[:] = self.recipe.values(tensor.dtype, levels).reshape(own.shape)
                continue
            for channel, place in enumerate(places):
                # No level is out of range, but a mode that could raise would make a copy.
                self._values[channel].take(pixels[..., place], out=own[channel], mode="wrap")
        return {self._target.arg.name: tensor}


def _size(decoded: Decoded) -> Size:
    return decoded.pixels.shape[0], decoded.pixels.shape[1]


def _runs(batches: Iterator[Batch], rows: int, least: int) -> Iterator[Batch]:
    """The same rows, `rows` at a time, or as few as `least` where the cells are large."""
    pieces: list[Batch] = []
    held = 0

    def joined() -> Iterator[Batch]:
        nonlocal held
        run = [pa.concat_arrays(list(column)) for column in zip(*pieces, strict=True)]
        pieces.clear()
        held = 0
        yield from [run] if run else []

    try:
        for batch in batches:
            while count := min(rows - held, len(batch[0])):
                pieces.append([column[:count] for column in batch])
                batch, held = [column[count:] for column in batch], held + count
                is_heavy = sum(piece[-1].nbytes for piece in pieces) > _ENCODED_RUN_BYTES
                if held == rows or (is_heavy and held >= least):
                    yield from joined()
    except ShoalError:
        yield from joined()
        raise
    yield from joined()
