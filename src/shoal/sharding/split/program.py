"""What one member does for each feed, as plain data that the cache can hold."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from shoal.model.shards.cuts import Cut


@dataclass(frozen=True)
class Exchange:
    """Makes the value `target` from `source`, between two segments.

    sum   adds up the members' terms
    join  puts the parts of `cut` together
    send  copies the value from the member of rank `root`
    take  keeps a member's own part of a whole value, and needs no other member
    """

    kind: Literal["sum", "join", "send", "take"]
    source: str
    target: str
    cut: Cut | None = None
    root: int = 0


@dataclass(frozen=True)
class Intake:
    """A segment is fed `value` as its input `name`, reshaped to `sizes` if there are any."""

    name: str
    value: str
    sizes: list[int | str] | None = None


@dataclass(frozen=True)
class Segment:
    """An ordinary model. Those of one `kind` differ only in their weights."""

    number: int
    inputs: list[Intake]
    outputs: list[str]
    bytes: int
    kind: str


@dataclass(frozen=True)
class MemberProgram:
    """`split` describes the split for people, and `ignored` the annotations that it passes over."""

    steps: list[Segment | Exchange]
    split: list[str]
    ignored: list[str]

    @property
    def segments(self) -> list[Segment]:
        return [step for step in self.steps if isinstance(step, Segment)]

    @property
    def exchanges(self) -> list[Exchange]:
        return [step for step in self.steps if isinstance(step, Exchange)]

    @property
    def bytes(self) -> int:
        return sum(segment.bytes for segment in self.segments)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "MemberProgram":
        """The reverse of `dataclasses.asdict`."""
        return cls(list(map(_step, data["steps"])), data["split"], data["ignored"])


def _step(fields: dict[str, Any]) -> Segment | Exchange:
    if "number" in fields:
        return replace(Segment(**fields), inputs=[Intake(**each) for each in fields["inputs"]])
    if cut := fields["cut"]:
        shares = tuple((start, stop) for start, stop in cut["shares"])
        cut = Cut(cut["axis"], cut["units"], tuple(cut["sections"]), shares)
    return Exchange(**fields | {"cut": cut})
