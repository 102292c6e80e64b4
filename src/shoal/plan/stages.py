"""Puts each node of a graph into the earliest stage that it can run in.

Stages take turns: hosted nodes, each a region of its own, then ONNX Runtime's, then compiled ones.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from shoal.base.sizes import name_of
from shoal.ir.regions import Reading
from shoal.plan.survey import Survey

# A stage's kind is its number modulo `KINDS`.
HOSTED, FOREIGN, COMPILED, KINDS = range(4)


def stages(survey: Survey) -> dict[int, list[int]]:
    """The nodes of each stage, in running order, without those whose data nobody needs."""
    numbers = stage_numbers(survey)
    return grouped(list(_needed(survey, numbers)), numbers)


def grouped(members: Collection[int], numbers: Sequence[int]) -> dict[int, list[int]]:
    order = sorted(members, key=lambda i: (numbers[i], i))
    return {stage: list(group) for stage, group in groupby(order, numbers.__getitem__)}


def stage_numbers(survey: Survey) -> list[int]:
    """What is known at planning waits only for its symbols, and not for the nodes it came from."""
    numbers: list[int] = []
    bound_at = {name_of(dim): 0 for tensor in survey.given() for dim in tensor.shape}
    for i, node in enumerate(survey.nodes):
        stage = 0
        for name in (name for name in node.reads if name in survey.producer):
            made = numbers[survey.producer[name]]
            if i not in survey.folded and survey.is_constant(name) and name not in survey.outputs:
                bound = max((bound_at.get(x, 0) for x in survey.symbols_with([name])), default=0)
                made = min(made, bound + (i in survey.foreign))
            stage = max(stage, made)
        kind = HOSTED if i in survey.hosted else FOREIGN if i in survey.foreign else COMPILED
        numbers.append(stage if i in survey.folded else stage + (kind - stage) % KINDS)
        for symbol in _symbols_bound(survey, i):
            bound_at[symbol] = min(numbers[i], bound_at.get(symbol, numbers[i]))
    return numbers


def _symbols_bound(survey: Survey, i: int) -> Collection[str | None]:
    if i in survey.hosted and isinstance(region := survey.hosted[i].region, Reading):
        return region.symbols
    expected = (survey.expected[x] for x in survey.nodes[i].outputs if x in survey.expected)
    return [name_of(dim) for tensor in expected for dim in tensor.shape]


def _needed(survey: Survey, numbers: Sequence[int]) -> Iterator[int]:
    """Backwards. Whatever binds a symbol is needed, since a guard may mention it.

    ONNX Runtime repeats the folded arithmetic on sizes that come about within its own stage.
    """
    names = set(survey.outputs)
    for i, node in reversed(list(enumerate(survey.nodes))):
        is_expected = not survey.expected.keys().isdisjoint(node.outputs)
        if is_expected or _symbols_bound(survey, i) or not names.isdisjoint(node.outputs):
            yield i
            for name in (name for name in node.reads if name in survey.producer):
                is_here = numbers[survey.producer[name]] == numbers[i]
                is_repeated = numbers[i] % KINDS == FOREIGN and is_here
                if not survey.is_constant(name) or (is_repeated and survey.symbols_with([name])):
                    names.add(name)
