"""A child as a Ray actor. Ray places it, and ends it if the parent dies.

An actor that is waiting for a node is what makes an autoscaler add one. One that is lost is asked
for again, rather than restarted under its old name, since the parent has to know.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from shoal.cluster.endpoint import ChildEndpoint, prepared
from shoal.cluster.links import CannotStart, LinkLost
from shoal.cluster.messages import Frames

_POLL_SECONDS = 0.2
# Loading a large model holds the GIL, and with it the heartbeat, for seconds at a time.
_FROZEN_SECONDS = 30.0


def actor_launcher(ray: Any, title: str, entry_point: str, **options: Any) -> Callable[[], "Actor"]:
    """`options` are Ray's for an actor. `title` is how Ray lists it, and names its process."""
    named = type(title, (_ActorEndpoint,), {})
    template = ray.remote(named).options(max_concurrency=2, **options)
    return lambda: Actor(ray, template.remote(entry_point))


def slots_by_node(ray: Any, needs: Mapping[str, int]) -> list[int]:
    """How many actors with these needs each living node could hold, if nothing else ran there."""
    return [
        min(int(node["Resources"].get(name, 0) // amount) for name, amount in needs.items())
        for node in ray.nodes()
        if node["Alive"]
    ]


class Actor:
    """Each way has one call under way at a time, which keeps the messages in order."""

    def __init__(self, ray: Any, handle: Any) -> None:
        self._ray, self._handle = ray, handle
        self._is_ended = self._has_spoken = False
        # Counted in waits, so that a pause of the parent's, as under Ctrl-Z, is no silence.
        self._silent_seconds = 0.0

    def send(self, frames: Frames) -> None:
        self._call(self._handle.give, _as_arrays(frames))

    def receive(self) -> Frames:
        frames = self._call(self._handle.take, on_timeout=self._note_silence)
        self._has_spoken, self._silent_seconds = True, 0.0
        # Copied, since rows that are kept in memory outlast Ray's store.
        return list(map(bytes, frames))

    def end(self) -> None:
        self._is_ended = True
        if self._ray.is_initialized():
            with suppress(self._ray.exceptions.RayError):
                self._ray.kill(self._handle)

    def is_frozen(self) -> bool:
        return self._silent_seconds > _FROZEN_SECONDS

    def _note_silence(self) -> None:
        if self._has_spoken:  # Until then it may be waiting for a node.
            self._silent_seconds += _POLL_SECONDS

    def _call(
        self, method: Any, *arguments: Any, on_timeout: Callable[[], None] = lambda: None
    ) -> Any:
        # Ray would start a cluster of its own for a call that came after it was shut down.
        if self._is_ended or not self._ray.is_initialized():
            raise LinkLost
        try:
            answer = method.remote(*arguments)
            while not self._is_ended:
                with suppress(self._ray.exceptions.GetTimeoutError):
                    return self._ray.get(answer, timeout=_POLL_SECONDS)
                on_timeout()
        except self._ray.exceptions.RayError as error:
            raise _loss(error) from error
        raise LinkLost


class _ActorEndpoint:
    """What runs in the actor's process."""

    def __init__(self, entry_point: str) -> None:
        import ray

        host = ray.util.get_node_ip_address()
        self._endpoint = ChildEndpoint(prepared(entry_point), host)
        threading.Thread(target=self._endpoint.serve, daemon=True).start()

    def give(self, frames: Frames) -> None:
        self._endpoint.give(frames)

    def take(self) -> Frames:
        return _as_arrays(self._endpoint.take())


def _as_arrays(frames: Frames) -> Frames:
    """Ray passes arrays without copying them."""
    import numpy as np

    return [np.frombuffer(frame, np.uint8) for frame in frames]


def _loss(error: Exception) -> Exception:
    text = str(error).strip()
    if getattr(error, "actor_init_failed", False):
        last_line = text.rpartition("\n")[2]
        return CannotStart(
            f"a node of the cluster cannot run shoal: {last_line}",
            hint="install shoal on every node, in the Python that Ray runs",
        )
    return LinkLost("ran out of memory" if "low on memory" in text else "died, or its node did")
