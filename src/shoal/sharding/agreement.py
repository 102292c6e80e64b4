"""Keeps the members in step: whatever fails on one of them fails on all, and none is left waiting.

Members compare a digest of what they believe in one small collective. Only if that shows a
difference or a failure do they tell each other more.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np
import xxhash

from shoal.errors import InputError, ShoalError, error_named
from shoal.group import Evicted, Group, MembershipChanged, arrays
from shoal.group.errors import DifferentCalls

T = TypeVar("T")

_HINTS = {
    "call": "make the same calls, in the same order, on every member",
    "model": "give every member the same model",
    "feed": "give every member the same feed, for instance with `g.broadcast`",
    "split": "install the same version of shoal for every member",
}


def together(
    group: Group,
    work: Callable[[], T],
    facts: Callable[[T], Mapping[str, str]] = lambda _: {},
    *,
    is_midway: bool = False,
) -> T:
    """Do `work` on every member, and require the same `facts` of its result on all."""
    result, differing = compared(group, work, facts, is_midway=is_midway)
    for topic, ranks in differing.items():
        sides = "; ".join(f"{_listed(each)}: {fact}" for fact, each in ranks.items())
        raise InputError(f"the members disagree on the {topic} ({sides})", _HINTS[topic])
    return result


def compared(
    group: Group,
    work: Callable[[], T],
    facts: Callable[[T], Mapping[str, str]],
    *,
    is_midway: bool = False,
) -> tuple[T, dict[str, dict[str, list[int]]]]:
    """The result, and for each topic on which the members differ, who believes what.

    With `is_midway`, `work` has collectives of its own. A member that fails among them comes here
    while the others are in one, which ends both calls on all. So everyone asks a second time.
    """
    failure: Exception | None = None
    believed: Mapping[str, str] = {}
    try:
        result = work()
        believed = facts(result)
    except (MembershipChanged, Evicted):
        raise
    except DifferentCalls as error:
        _all_alike(group, None)
        _raise_failure(share(group, {"facts": {}, "failure": None}), error)
    except Exception as error:
        failure = error
    try:
        is_alike = _all_alike(group, None if failure else believed)
    except DifferentCalls:
        if not (is_midway and failure):
            raise
        is_alike = _all_alike(group, None)
    if is_alike:
        return result, {}
    reports = share(group, {"facts": believed, "failure": failure and _describe_error(failure)})
    if any(report["failure"] for report in reports):
        _raise_failure(reports, failure, is_own=True)
    beliefs: dict[str, dict[str, list[int]]] = {}
    for rank, report in enumerate(reports):
        for topic, fact in report["facts"].items():
            beliefs.setdefault(topic, {}).setdefault(fact, []).append(rank)
    differing = {topic: ranks for topic, ranks in beliefs.items() if len(ranks) > 1}
    if not differing:  # Some are further on than others, in calls that look alike.
        raise InputError("the members are not making the same call", _HINTS["call"])
    return result, differing


def share(group: Group, data: object) -> list[Any]:
    """Everyone's JSON data, by rank."""
    return [arrays.from_json(each) for each in group.all_gather(arrays.to_json(data))]


def fingerprint(value: Any) -> str:
    """Of a feed or of outputs."""
    state = xxhash.xxh3_64()
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, np.ndarray):
            state.update(repr((item.dtype.str, item.shape)).encode())
            is_text = item.dtype.kind == "O"
            state.update(ascii(item.tolist()).encode() if is_text else item.ravel().view("u1").data)
        elif isinstance(item, list | tuple):
            state.update(b"[%d" % len(item))
            stack += item
        elif isinstance(item, dict):
            stack.append(sorted(item.items(), key=lambda pair: ascii(pair[0])))
        else:
            state.update(ascii(item).encode())
    return state.hexdigest()


def _describe_error(error: Exception) -> dict[str, str]:
    if isinstance(error, MemoryError):
        error = out_of_memory()
    if isinstance(error, ShoalError):
        return {"kind": type(error).__name__, "message": error.message, "hint": error.hint}
    return {"kind": "", "message": f"{type(error).__name__}: {error}", "hint": ""}


def out_of_memory() -> ShoalError:
    return ShoalError("there is not enough memory", "give smaller batches, or add members")


def _all_alike(group: Group, facts: Mapping[str, str] | None) -> bool:
    """None stands for a failure. No data is ever reduced by "max", so none is taken for this."""
    mark = xxhash.xxh3_64_intdigest(json.dumps(facts).encode()) >> 1
    most, negated_least, failed = group.all_reduce(np.array([mark, -mark, facts is None]), "max")
    return bool(most == -negated_least and not failed)


def _raise_failure(reports: list[Any], own: Exception | None, *, is_own: bool = False) -> NoReturn:
    failures = [(rank, x["failure"]) for rank, x in enumerate(reports) if x["failure"]]
    if isinstance(own, MemoryError):
        raise out_of_memory() from own
    if own and (is_own or not failures):
        raise own
    rank, failure = failures[0]
    message = f"the member of rank {rank} failed: {failure['message']}"
    raise error_named(failure["kind"], message, failure["hint"])


def _listed(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(map(str, ranks))}"
