"""A region's job with every address filled in, to be run many times on the same memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.frame import DOUBTED, FAULTS, GAVE_UP
from shoal.backends.cpu.threads import runtime
from shoal.backends.cpu.threads.pool import ThreadPool
from shoal.base.memory import address_of

Array = NDArray[Any]

# Room for this many results, at first, where a loop may stop at any time.
_FIRST_ROOM = 16
_MOST_COPIED = 1024


class PreparedJob:
    """Serves one caller at a time. `keep` is whatever else the job's addresses point into.

    `places` are the words of the frame that hold its inputs' and outputs' addresses, by name.
    `complain` raises for what the latest run's frame reports. `bytes` is the memory that it takes.
    """

    def __init__(
        self,
        job: NDArray[np.int64],
        frame: NDArray[np.int64],
        places: Mapping[str, NDArray[np.int64]],
        outputs: Mapping[str, Array],
        pool: ThreadPool,
        threads: int,
        complain: Callable[[], None],
        keep: object,
    ) -> None:
        self.places, self.outputs, self.complain = places, outputs, complain
        self.bytes = int(job[runtime.SCRATCH]) + sum(x.nbytes for x in outputs.values())
        self._job, self._frame, self._keep = address_of(job), frame.data, keep
        self._pool, self._threads = pool, threads

    def run(self, loop: int = 0) -> int:
        """Not 0 if the results need more care. With a `loop`'s address, it runs as that says."""
        frame = self._frame
        frame[FAULTS] = frame[GAVE_UP] = frame[DOUBTED] = 0
        self._pool.run(self._job, self._threads, loop)
        return frame[FAULTS] or frame[GAVE_UP] or frame[DOUBTED]


class PreparedLoop:
    """Repeats a `body` in native code, `count` times or until it puts out False in `going`.

    Before each turn, its number goes into `counter`, and for each pair of `sliced` that row of the
    second array into the first. After it, each of the `stacked` arrays becomes a row of its stack.
    `carried` has the name of an input, its array, and the name of the output that replaces it.
    """

    def __init__(
        self,
        body: PreparedJob,
        count: int,
        counter: Array,
        going: Array | None,
        sliced: Sequence[tuple[Array, Array]],
        carried: Sequence[tuple[str, Array, str]],
        stacked: Sequence[Array],
    ) -> None:
        self.body, self._count, self._counter = body, count, counter
        self._going = np.array(True) if going is None else going
        self._sliced, self._stacked = sliced, stacked
        self._carrying: list[list[int]] = []
        self._swapped: list[tuple[Array, Array, Array, Array]] = []
        self._spare = np.zeros(1, np.int64)
        for name, state, result in carried:
            new = body.outputs[result]
            if state.nbytes <= _MOST_COPIED or name not in body.places:
                self._carrying.append(runtime.move(state, new))
            else:  # The two arrays change roles instead.
                read, written = body.places[name], body.places[result]
                self._carrying += map(
                    runtime.move, (self._spare, read, written), (read, written, self._spare)
                )
                self._swapped.append((read, state, written, new))
        self._done, self._stacks = 0, list[Array]()
        self._make_room(min(count, _FIRST_ROOM) if going is not None and stacked else count)

    @property
    def bytes(self) -> int:
        return self.body.bytes + sum(stack.nbytes for stack in self._stacks)

    def run(self) -> int:
        """Not 0 if the results need more care."""
        self._words[runtime.TURN] = 0
        while not (trouble := self.body.run(self._address)):
            self._done = self._words[runtime.TURN]
            if self._done == self._count or not self._going.item():
                break
            self._make_room(min(self._count, 4 * self._room))
        for read, state, written, new in self._swapped:
            if read[0] != address_of(state):
                state[...], read[0], written[0] = new, written[0], read[0]
        return trouble

    def stacks(self) -> list[Array]:
        return [stack[: self._done] for stack in self._stacks]

    def outcome(self) -> tuple[int, int]:
        """While this stays the same, so do the places and shapes of the `stacks`."""
        return self._done, self._room

    def _make_room(self, turns: int) -> None:
        larger = [np.empty((turns, *x.shape), x.dtype) for x in self._stacked]
        for new, old in zip(larger, self._stacks, strict=False):
            new[: len(old)] = old
        self._room, self._stacks = turns, larger
        before = [runtime.move(row, rows, (0, row.nbytes)) for row, rows in self._sliced]
        pairs = zip(larger, self._stacked, strict=True)
        after = self._carrying + [runtime.move(stack, row, (row.nbytes, 0)) for stack, row in pairs]
        words = runtime.loop(self._done, turns, self._counter, self._going, before, after)
        self._words, self._address = words.data, address_of(words)
