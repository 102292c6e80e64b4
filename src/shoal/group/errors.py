"""How an operation ends when the members change."""

from collections.abc import Sequence

from shoal.errors import InputError, ShoalError


class MembershipChanged(ShoalError):
    """The operation took effect on no survivor. `lost` has the ids of the members that left."""

    def __init__(self, message: str, hint: str = "", lost: Sequence[str] = ()) -> None:
        super().__init__(message, hint)
        self.lost = list(lost)


class Evicted(ShoalError):
    """This member is no longer in the group, which may have carried on without it."""


class DifferentCalls(InputError):
    """The members did not all make the same call. Each of them gets this, and none is put out."""


class Interrupted(Exception):
    """An operation cannot go on, and must await its verdict. `peer`'s link failed, if one did."""

    def __init__(self, peer: str | None = None) -> None:
        self.peer = peer


class OtherCall(Interrupted):
    """A frame had the right view and operation number, but came from a different call."""
