"""What tasks that decode have in common: a loop that keeps a scheduler full, and answers rows."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from shoal.errors import InputError
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.decoding.decoder import Decoder
from shoal.runtime.decoding.scheduler import Generation
from shoal.runtime.model import Model
from shoal.tasks.feeder import Tensors
from shoal.tasks.limits import FeedLimits
from shoal.tasks.outputs.results import ResultColumn
from shoal.tasks.task import Answer, Draft, Minibatch, Note, Refusal, Step, Task


class Row(Protocol):
    """The work on one minibatch, which may take several sequences, one after another."""

    def next_generation(self) -> Generation | None:
        """Asked at the start, and whenever the last one has ended. `InputError` rejects the row."""

    def outputs(self) -> list[Any]:
        """Its `Answer`'s, once there is no next generation. `InputError` rejects the row."""

    def draft(self) -> Any:
        """All that there is so far, if that has grown and somebody follows it. Otherwise None."""


class DecodingTask(Task):
    """A feed is one row, since the scheduler decides which rows share a step."""

    engine: Decoder

    def outputs(self, note: Note) -> list[ResultColumn]:
        return [ResultColumn("answer", "logits", np.dtype(object), ())]

    def run(self, take: Callable[[], Minibatch | None], outputs: Sequence[str]) -> Iterator[Step]:
        return _decode(self.engine, take, self._row)

    def single_pass(self, feeds: Sequence[Tensors]) -> tuple[Model, list[Feed]]:
        generations = filter(None, (self._row(Minibatch(x)).next_generation() for x in feeds))
        return self.engine.encoder, [each.encoder_feed or {} for each in generations]

    def feed_limits(self, results: Sequence[ResultColumn]) -> FeedLimits:
        return self._feed_limits(results)

    @abstractmethod
    def _row(self, batch: Minibatch) -> Row: ...


def _decode(
    decoder: Decoder, take: Callable[[], Minibatch | None], start: Callable[[Minibatch], Row]
) -> Iterator[Step]:
    scheduler = decoder.scheduler()
    running: dict[Generation, tuple[Minibatch, Row]] = {}

    def advance(batch: Minibatch, row: Row) -> list[Answer | Refusal]:
        try:
            if not (generation := row.next_generation()):
                return [Answer(batch, row.outputs())]
            scheduler.add(generation)
        except InputError as error:
            return [Refusal(batch, error.message)]
        running[generation] = batch, row
        return []

    while True:
        for generation in [each for each, (batch, _) in running.items() if batch.is_withdrawn]:
            scheduler.withdraw(generation)
            del running[generation]
        while scheduler.has_room and (batch := take()):
            yield from advance(batch, start(batch))
        if not running:
            return
        for generation in scheduler.step():
            yield from advance(*running.pop(generation))
        yield [Draft(batch, x) for batch, row in running.values() if (x := row.draft())]
