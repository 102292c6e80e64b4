"""One run through a plan's regions: what each kind of region means.

Only the public methods touch data. A subclass that replaces them can watch a run, or record it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shoal.backends.cpu.execution.prepared import Array, PreparedLoop
from shoal.backends.cpu.execution.program import Program
from shoal.backends.mixed import General
from shoal.base.sizes import evaluate, symbols_of
from shoal.errors import ShoalError
from shoal.ir import regions
from shoal.ir.guards import Guard
from shoal.ir.steps import OutsidePlan
from shoal.runtime.boundary.feeds import bind

Values = dict[str, Any]
Sizes = dict[str, int]

_ENDLESS = 2**63 - 1
# Sums and products of sizes below this do not overflow in a kernel.
_LARGEST_SIZE = 2**31


@dataclass(frozen=True)
class Parts:
    """A plan's compiled regions and ONNX Runtime's by position, and known tensors by digest."""

    plan: regions.Plan
    programs: dict[int, Program]
    sessions: dict[int, General]
    constants: Mapping[str, Array]


class Walk:
    """Raises `OutsidePlan` if an assumption fails. If `alone`, kernels use the caller's thread."""

    def __init__(self, parts: Parts, alone: bool = False) -> None:
        self.parts, self.alone = parts, alone

    def through(self, block: regions.Block, values: Values, sizes: Sizes) -> list[Any]:
        """The block's outputs. It adds to `values` and `sizes`."""
        bind(block.inputs, values, sizes)
        for i in block.regions:
            region = self.parts.plan.regions[i]
            if isinstance(region, regions.CompiledRegion):
                check(region.guards, sizes)
                values |= self.compiled(i, values, sizes)
            else:
                values |= zip(region.outputs, self._results(i, values, sizes), strict=True)
                bind(region.expected, values, sizes)
        check(block.guards, sizes)
        return [values[name] for name in block.outputs]

    def compiled(self, i: int, values: Values, sizes: Sizes) -> Mapping[str, Array]:
        return self.parts.programs[i].run(values, sizes, alone=self.alone)

    def foreign(self, i: int, region: regions.OrtRegion, values: Values) -> list[Any]:
        try:
            results = self.parts.sessions[i].run(
                region.outputs, {name: values[name] for name in region.inputs}
            )
        except ShoalError as error:  # A guessed type or rank may be the cause.
            raise OutsidePlan(error.message) from error
        tensors = {tensor.name for tensor in region.expected}
        return [
            np.asarray(x, order="C") if name in tensors or hasattr(x, "dtype") else x
            for name, x in zip(region.outputs, results, strict=True)
        ]

    def read(self, array: Array) -> list[Any]:
        """Numbers that decide what runs next."""
        return list(array.ravel().tolist())

    def copy(self, array: Array) -> Array:
        return np.array(array, order="C")

    def select(self, compute: Callable[[], Array]) -> Array:
        """A result whose size follows the data."""
        return compute()

    def repeat(self, prepare: Callable[[], PreparedLoop]) -> list[Array]:
        """Run a steady loop, and return its stacks."""
        loop = prepare()
        if loop.run():
            loop.body.complain()
        return loop.stacks()

    def before_loop(self, i: int, values: Values, sizes: Sizes) -> None:
        """Told what the first turn of a steady loop gives its region."""

    def _results(self, i: int, values: Values, sizes: Sizes) -> Sequence[Any]:
        match region := self.parts.plan.regions[i]:
            case regions.Branch(test=test):
                holds = test.holds(sizes) if isinstance(test, Guard) else self._one(test, values)
                block = region.then if holds else region.otherwise
                return self.through(block, dict(values), dict(sizes))
            case regions.OrtRegion():
                return self.foreign(i, region, values)
            case regions.Loop():
                return self._loop(region, values, sizes)
            case regions.Reading():
                self._bind_numbers(region, values[region.inputs[0]], sizes)
                return ()
            case regions.Renaming():
                return [values[name] for name in region.inputs]
            case regions.Selection():
                arrays = [values[name] for name in region.inputs]
                return [self.select(partial(_selected, region, *arrays))]
        assert isinstance(region, regions.Knowns)
        return [self._known(value, sizes) for value in region.values]

    def _one(self, name: str, values: Values) -> Any:
        if values[name].size != 1:
            raise OutsidePlan(f"{name!r} is not a single value")
        return self.read(values[name])[0]

    def _bind_numbers(self, region: regions.Reading, array: Array, sizes: Sizes) -> None:
        for symbol, number in zip(region.symbols, self.read(array), strict=True):
            if not (region.signed or 0 <= number < _LARGEST_SIZE):
                raise OutsidePlan(f"{region.inputs[0]!r} holds {number}, which is no size")
            sizes[symbol] = number

    def _known(self, value: regions.Known, sizes: Sizes) -> Array:
        if value.digest:
            return self.parts.constants[value.digest].view(value.dtype).reshape(value.shape)
        numbers = np.array([evaluate(size, sizes) for size in value.sizes])
        return numbers.astype(value.dtype).reshape(value.shape)

    def _loop(self, loop: regions.Loop, values: Values, sizes: Sizes) -> list[Array]:
        sliced = [_oriented(values[each.name], each) for each in loop.sliced]
        if len(lengths := set(map(len, sliced))) > 1:
            raise OutsidePlan("the inputs of a Scan differ in length")
        count = max(0, self._one(loop.count, values)) if loop.count else _ENDLESS
        count = min([count, *lengths])
        if loop.condition and not self._one(loop.condition, values):
            count = 0
        initial = [values[name] for name in loop.initial]
        turns = self._steady_turns if loop.is_steady else self._turns
        final, stacks = turns(loop, count, initial, sliced, dict(values), dict(sizes))
        return [*final, *map(self._placed, stacks, loop.stacked)]

    def _turns(
        self,
        loop: regions.Loop,
        count: int,
        state: list[Array],
        sliced: list[Array],
        values: Values,
        sizes: Sizes,
    ) -> tuple[list[Array], list[Array]]:
        """The last values and the stacks. Each turn has sizes of its own."""
        if not count:
            if loop.stacked:
                raise OutsidePlan("a loop makes no turn, so the shape of its results is open")
            return list(map(self.copy, state)), []
        turns = []
        for turn in range(count):
            rows = (self.copy(x[turn, ...]) for x in sliced)
            given = dict(zip(loop.parameters, (*state, *rows), strict=True))
            given[loop.counter.name] = np.full([1] * len(loop.counter.shape), turn, np.int64)
            results = self.through(loop.body, values | given, dict(sizes))
            state = results[: len(state)]
            turns.append(results[len(state) :][: len(loop.stacked)])
            if loop.may_stop and not self._one("condition", {"condition": results[-1]}):
                break
        try:
            return state, [np.stack(rows) for rows in zip(*turns, strict=True)]
        except ValueError as error:
            raise OutsidePlan("the results of a loop's turns differ in shape") from error

    def _steady_turns(
        self,
        loop: regions.Loop,
        count: int,
        initial: list[Array],
        sliced: list[Array],
        values: Values,
        sizes: Sizes,
    ) -> tuple[list[Array], list[Array]]:
        (i,), program = loop.body.regions, self.parts.programs[loop.body.regions[0]]
        state, sliced = list(map(self.copy, initial)), list(map(self._contiguous, sliced))
        rows = [x[0, ...].copy() if count else np.zeros(x.shape[1:], x.dtype) for x in sliced]
        counter = np.zeros([1] * len(loop.counter.shape), np.int64)
        values |= zip((*loop.parameters, loop.counter.name), (*state, *rows, counter), strict=True)
        bind(loop.body.inputs, values, sizes)
        check((*program.region.guards, *loop.body.guards), sizes)
        if count:
            self.before_loop(i, values, sizes)

        def prepare() -> PreparedLoop:
            body = program.prepare(values, sizes, alone=self.alone)
            results = [body.outputs[name] for name in loop.body.outputs[len(state) :]]
            carried = zip(loop.parameters, state, loop.body.outputs, strict=False)
            return PreparedLoop(
                body,
                count,
                counter,
                results.pop() if loop.may_stop else None,
                list(zip(rows, sliced, strict=True)),
                [(name, array, result) for name, array, result in carried if result != name],
                results,
            )

        return state, self.repeat(prepare)

    def _placed(self, stack: Array, sweep: regions.SlicedTensor) -> Array:
        stack = stack[::-1] if sweep.backwards else stack
        return self._contiguous(np.moveaxis(stack, 0, sweep.axis) if sweep.axis else stack)

    def _contiguous(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else self.copy(array)


def check(guards: Iterable[Guard], sizes: Sizes) -> None:
    for guard in guards:
        if not guard.holds(sizes):
            names = sorted(symbols_of(guard.left) | symbols_of(guard.right))
            given = ", ".join(f"{name} is {sizes[name]}" for name in names)
            raise OutsidePlan(f"the model needs {guard}" + (f", but {given}" if given else ""))


def _oriented(array: Array, sweep: regions.SlicedTensor) -> Array:
    """A view whose rows are the slices, in the order of the turns."""
    array = np.moveaxis(array, sweep.axis, 0) if sweep.axis else array
    return array[::-1] if sweep.backwards else array


def _selected(region: regions.Selection, x: Array, mask: Array | None = None) -> Array:
    if mask is None:
        return np.array(x.nonzero(), np.int64)
    length = x.size if region.axis is None else x.shape[region.axis]
    return np.asarray(x.compress(mask[:length], region.axis), order="C")
