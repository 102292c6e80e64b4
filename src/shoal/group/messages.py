"""What the membership machine says to its peers, and what it asks of its caller."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class View:
    number: int
    members: tuple[str, ...]  # by seniority
    cut: int = 0  # the last operation of the view before that counts
    newcomers: int = 0

    @property
    def elders(self) -> tuple[str, ...]:
        return self.members[: len(self.members) - self.newcomers]


@dataclass(frozen=True)
class Report:
    view: int
    lost: frozenset[str]
    held: int
    stuck: int  # the operation that awaits a verdict, or 0


@dataclass(frozen=True)
class Application:
    """From an outsider to a view's members, once it has tried to link to them all."""

    view: int
    unreachable: frozenset[str]


@dataclass(frozen=True)
class Sever:
    to_senior: bool


@dataclass(frozen=True)
class SeverAck:
    from_senior: bool


@dataclass(frozen=True)
class Dismissal:
    unreachable: frozenset[str]


Message = View | Report | Application | Sever | SeverAck | Dismissal


@dataclass(frozen=True)
class Send:
    """Dropped for peers without a link; `linked` makes up for it."""

    to: Sequence[str]
    message: Message


@dataclass(frozen=True)
class Dial:
    """Answered by `linked` or `closed`."""

    peer: str


@dataclass(frozen=True)
class Mute:
    """Send the peer no more heartbeats, but keep the link open."""

    peer: str


@dataclass(frozen=True)
class HangUp:
    peer: str


@dataclass(frozen=True)
class Halt:
    """Answered by `halted`."""


@dataclass(frozen=True)
class Install:
    view: View


@dataclass(frozen=True)
class Quit:
    reason: str


Effect = Send | Dial | Mute | HangUp | Halt | Install | Quit
