"""An answer's text as it comes."""

import threading
from typing import Any, Self

import pyarrow as pa

from shoal.batching.answers import Answers
from shoal.batching.windows import Window, with_parts
from shoal.pipeline.binding import Binding
from shoal.tables.readers.objects import NoRows
from shoal.tasks.generate.generating import GenerateTask
from shoal.tasks.task import Draft


class TextStream:
    """Iterate for the pieces of an answer, in whole characters and with no part of a stop string.

    `prompt_tokens` is known from the start, and `text` is what has been given so far. After the
    last piece, `generated_tokens` and `finish_reason` are as a job would write them.
    """

    def __init__(self, binding: Binding, given: Any, row: int, settings: dict[str, Any]) -> None:
        setup, task = binding.setup, binding.setup.task
        assert isinstance(task, GenerateTask)
        prompt = task.streamed(given, row, settings)
        self.prompt_tokens, self.text = len(prompt.tokens), ""
        self.generated_tokens: int | None = None
        self.finish_reason: str | None = None
        cells = [pa.nulls(1, field.type) for field in task.feeder.reads]
        window = Window(task.feeder.prepared([prompt]), cells, start=0, size=1, first=1)
        source = NoRows("the input")
        windows, closed = [with_parts(window, setup.feed_limits)], threading.Event()
        self._items = binding.follow(
            lambda skip: iter(windows[skip:]), source, lambda: not closed.is_set()
        )
        self._reading, self._closed = threading.Lock(), closed

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        shown = len(self.text)
        while len(self.text) == shown:
            with self._reading:
                item = None if self._closed.is_set() else next(self._items, None)
            if item is None or self._closed.is_set():
                self.close()
                raise StopIteration
            self._take(item)
        return self.text[shown:]

    def close(self) -> None:
        """Withdraw the prompt. Any thread may, and one that waits for a piece gets no more."""
        self._closed.set()
        if self._reading.acquire(blocking=False):  # Otherwise the reader will see to it.
            try:
                self._items.close()
            finally:
                self._reading.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take(self, item: Answers | Draft) -> None:
        if isinstance(item, Draft):
            # An answer starts again if another's fault breaks off a step.
            self.text = max(self.text, item.value, key=len)
        else:
            cells = (column[0].as_py() for column in item.finished().columns[:3])
            self.text, self.generated_tokens, self.finish_reason = cells
            self.close()
