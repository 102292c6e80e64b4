"""How a model's calls were answered, so that what is said of its plan is true of them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from shoal.base.plurals import counted

_MOST_REASONS = 8
_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")


class Calls:
    """`place` says where the plan runs. It keeps no model alive, so it can be told afterwards."""

    def __init__(self, place: str = "") -> None:
        self.place, self.planned = place, 0
        self._off_plan = Counter[str]()
        # Reasons that differ only in their numbers count as the first of them.
        self._examples: dict[str, str] = {}

    @classmethod
    def sum(cls, several: Sequence["Calls"]) -> "Calls":
        """Of sessions that run in the same place."""
        result = cls(several[0].place)
        for calls in several:
            result.planned += calls.planned
            result._off_plan += calls._off_plan
        return result

    @property
    def total(self) -> int:
        """Those that were answered."""
        return self.planned + self.off_plan

    @property
    def off_plan(self) -> int:
        return self._off_plan.total()

    def left_plan(self, reason: str) -> None:
        if reason not in self._off_plan:
            kind = reason.translate(_WITHOUT_DIGITS)
            if kind not in self._examples and len(self._examples) >= _MOST_REASONS:
                kind = reason = "other reasons"
            reason = self._examples.setdefault(kind, reason)
        self._off_plan[reason] += 1

    def explain(self) -> Iterator[str]:
        if self.off_plan:
            yield (
                f"{self.off_plan:,} of {counted(self.total, 'call')} left the plan, "
                "and ran wholly on ONNX Runtime:"
            )
            for reason, count in self._off_plan.most_common():
                yield f"  {counted(count, 'call')}: {reason}"

    def summary(self) -> str:
        """One line, with the commonest reason for leaving the plan."""
        text = f"{self.place}, {counted(self.total, 'call')}" if self.total else self.place
        for reason, _ in self._off_plan.most_common(1):
            text += f", of which {self.off_plan:,} left the plan for ONNX Runtime: {reason}"
        return text
