"""Reads each row's recording once through, and makes the row's cells of its `Transcript`."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.tasks.feeder import Batch, Prepared, Reject, Remark, Tensors
from shoal.tasks.media.cells import Cell, MediaColumn
from shoal.tasks.media.opening import Unusable
from shoal.tasks.transcribe.audio import Sound
from shoal.tasks.transcribe.features import Features
from shoal.tasks.transcribe.transcriber import Recording, Transcript

RECORDING = "recording"
# Enough to keep the decoder's steps full, and few enough that it need not wait long for them.
ROWS_AT_ONCE = 16
# For a server's clients, since a few megabytes can hold days of silence.
_MOST_SERVED_SECONDS = 2 * 3600


class AudioFeeder:
    """A feed is one `Recording`."""

    def __init__(self, column: MediaColumn, features: Features) -> None:
        self.reads, self.column, self._features = [column.field], column, features
        self._with_tracks = self._cut = 0

    def prepare(self, columns: Sequence[pa.Array], first_row: int, *, trim: bool) -> Prepared:
        cells, rejects = self.column.cells(columns[0]), []
        recordings, windows = np.full(len(cells), None), np.zeros(len(cells), np.int64)
        for row, cell in enumerate(cells):
            try:
                recordings[row] = recording = self._measured(cell)
            except Unusable as reason:
                rejects.append(Reject(first_row + row, self.reads[0].name, cell.shown, str(reason)))
            else:
                windows[row] = -(-recording.extent.frames // self._features.window_frames)
        cut: list[int] = []
        return Prepared(
            windows,
            windows,
            lambda at: {RECORDING: recordings[at]},
            rejects,
            combine=partial(self._cells, cut),
            cut=cut,
        )

    def prepare_ahead(
        self, batches: Iterator[Batch], first_row: int, *, trim: bool
    ) -> Iterator[tuple[Batch, Prepared]]:
        for batch in batches:
            for start in range(0, len(batch[0]), ROWS_AT_ONCE):
                run = [column[start : start + ROWS_AT_ONCE] for column in batch]
                yield run, self.prepare(run[-1:], first_row + start, trim=trim)
            first_row += len(batch[0])

    def example(self) -> Tensors:
        return {RECORDING: np.array([Recording([], self._features.measure([]), 0)])}

    def remarks(self) -> list[Remark]:
        tracks = "with several tracks of sound had only the main one transcribed"
        cut = "reached the model's limit of tokens in a window, so words may be repeated or missing"
        remarks = (
            Remark("tracks", tracks, self._with_tracks, True),
            Remark("limit", cut, self._cut, True),
        )
        return [each for each in remarks if each.rows]

    def _measured(self, cell: Cell) -> Recording:
        if cell.file is None:
            raise Unusable(cell.fault)
        most_seconds = _MOST_SERVED_SECONDS if self.column.is_inline else math.inf
        sound = Sound(cell.file, self._features.rate, most_seconds)
        extent = self._features.measure(sound)
        self._with_tracks += sound.tracks > 1
        return Recording(sound, extent, sound.samples / self._features.rate)

    def _cells(self, cut: list[int], row: int, values: list[list[NDArray[Any]]]) -> Sequence[Any]:
        transcript: Any = values[0][0]
        assert isinstance(transcript, Transcript)
        if transcript.is_cut:
            self._cut += 1
            cut.append(row)
        return transcript.text, transcript.language, transcript.segments
