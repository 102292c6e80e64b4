"""What differs between two logs of one model, such as before and after an upgrade of cuDNN."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.tuning.logs.records import Result
from shoal.tuning.logs.summary import ProblemSummary

# Two tunings of one candidate may differ by this much.
NOISE = 1.05


@dataclass(frozen=True)
class LogChange:
    """One problem in either log or both. It is unchanged if `kinds` is empty."""

    name: str
    kinds: tuple[str, ...]
    old: ProblemSummary | None
    new: ProblemSummary | None
    now_failing: tuple[Result, ...] = ()
    now_passing: tuple[Result, ...] = ()


def compare(old: Sequence[ProblemSummary], new: Sequence[ProblemSummary]) -> list[LogChange]:
    """In the new log's order, and then what only the old one has."""
    before, after = _by_problem(old), _by_problem(new)
    changes = [
        _changed(before[key], each)
        if key in before
        else LogChange(each.name, ("added",), None, each)
        for key, each in after.items()
    ]
    gone = (each for key, each in before.items() if key not in after)
    return [*changes, *(LogChange(each.name, ("removed",), each, None) for each in gone)]


def winner_of(summary: ProblemSummary | None) -> Result | None:
    return None if summary is None or summary.winner is None else summary.results[summary.winner]


def _by_problem(records: Sequence[ProblemSummary]) -> dict[tuple[str, int], ProblemSummary]:
    """Records that read alike are paired in their order."""
    seen, found = Counter[str](), {}
    for record in records:
        # TensorFlow notes where its buffers lay, which differs in every run.
        facts = {key: x for key, x in record.problem.items() if not key.endswith("_address")}
        facts.pop("selected_backend", None)
        key = json.dumps([record.name, facts], sort_keys=True)
        seen[key] += 1
        found[key, seen[key]] = record
    return found


def _changed(old: ProblemSummary, new: ProblemSummary) -> LogChange:
    failed = {_identity(result): bool(result.failure) for result in old.results}
    failing = tuple(r for r in new.results if r.failure and not failed.get(_identity(r)))
    passing = tuple(r for r in new.results if not r.failure and failed.get(_identity(r)))
    a, b = winner_of(old), winner_of(new)
    ratio = b.seconds / a.seconds if a and b and a.seconds and b.seconds else 1.0
    kinds = {
        "another winner": (a and _identity(a)) != (b and _identity(b)),
        "faster": ratio < 1 / NOISE,
        "slower": ratio > NOISE,
        "other scratch": a and b and a.scratch_bytes != b.scratch_bytes,
        "new failures": failing,
        "failures gone": passing,
    }
    return LogChange(
        new.name, tuple(k for k, is_so in kinds.items() if is_so), old, new, failing, passing
    )


def _identity(result: Result) -> str:
    return json.dumps([result.backend, result.config], sort_keys=True)
