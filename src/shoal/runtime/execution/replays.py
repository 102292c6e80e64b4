"""The short way for small feeds whose names, shapes and types have been seen before."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from shoal.base.recent import Recent
from shoal.ir.regions import Plan
from shoal.runtime.execution.replay import Replay, most_copied

_MOST_REPLAYS = 16


class Replays:
    """A call is prepared the second time that it is seen. A replay in use is out of its list.

    `on_ort` has the keys of the calls that tuning has left to ONNX Runtime.
    """

    def __init__(self, plan: Plan) -> None:
        self._most_copied = most_copied(plan)
        self._idle = Recent[list[Replay]]()
        self._offered, self.on_ort = Recent[None](), Recent[None]()

    def key_of(self, feed: Any, outputs: Any) -> Hashable | None:
        """All that the boundary checks, or None unless the feed is a dict of small arrays."""
        if type(feed) is not dict or (outputs is not None and type(outputs) is not list):
            return None
        key: list[Any] = [*outputs] if outputs else []
        for name, value in feed.items():
            if type(value) is not np.ndarray or value.nbytes > self._most_copied:
                return None
            key.append((name, value.shape, value.dtype))
        return tuple(key)

    def run(self, key: Hashable, feed: Any) -> list[Any] | None:
        try:
            idle = self._idle[key]
            replay = idle.pop()
        except (KeyError, IndexError, TypeError):
            return None
        results = replay.run(feed)
        idle.append(replay)
        return results

    def wants(self, key: Hashable) -> bool:
        """Call after a run the long way."""
        if key not in self._idle:
            if not self._idle.has_room():
                self._offered.clear()
            self._idle.put(key, [])
            return False
        return key not in self._offered and len(self._offered) < _MOST_REPLAYS

    def offer(self, key: Hashable, replay: Replay | None) -> None:
        self._offered.put(key, None)
        self._idle.put(key, [replay] if replay else [])
