"""A parent's line to one child, wherever that runs."""

from typing import Protocol

from shoal.cluster.messages import Frames
from shoal.errors import ShoalError


class LinkLost(Exception):
    """Its text says what became of the child, as in "was killed by SIGKILL"."""


class CannotStart(ShoalError):
    """The child's machine cannot run the service, so another child would fare no better."""


class ChildLink(Protocol):
    def send(self, frames: Frames) -> None: ...

    def receive(self) -> Frames: ...

    def end(self) -> None:
        """Kill the child. Calls that are waiting raise `LinkLost`."""

    def is_frozen(self) -> bool:
        """Whether it has stopped running, rather than being slow. Ask about once a second."""
