"""`Task.run` for a task that decodes: keeps a scheduler full, and answers rows as they end."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from shoal.errors import InputError
from shoal.runtime.decoding.decoder import Decoder
from shoal.runtime.decoding.scheduler import Generation
from shoal.tasks.task import Answer, Draft, Minibatch, Refusal, Step


class Row(Protocol):
    """The work on one minibatch, which may take several sequences, one after another."""

    def next_generation(self) -> Generation | None:
        """Asked at the start, and whenever the last one has ended. `InputError` rejects the row."""

    def outputs(self) -> list[Any]:
        """Its `Answer`'s, once there is no next generation. `InputError` rejects the row."""

    def draft(self) -> Any:
        """All that there is so far, if that has grown and somebody follows it. Otherwise None."""


def decode(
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
