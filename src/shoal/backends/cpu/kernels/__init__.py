"""A kernel for each operation of a plan, and the ways in which each can be built."""

from collections.abc import Callable, Mapping
from typing import Any

from shoal.backends.cpu.kernels import attention, forest, linear, matmul, rowwise
from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.language import Cpu
from shoal.plan import steps

Config = linear.Blocking | matmul.Tile | forest.Traversal | None

_KERNELS: dict[type[steps.Operation], Callable[[Kernel, Any, Any], None]] = {
    steps.Map: rowwise.elementwise,
    steps.Reduce: rowwise.reduce_rows,
    steps.ReduceColumns: rowwise.reduce_columns,
    steps.CumSum: rowwise.cumulative_sum,
    steps.Norm: rowwise.norm,
    steps.Softmax: rowwise.softmax,
    steps.Linear: linear.linear,
    steps.Forest: forest.forest,
    steps.MatMul: matmul.matmul,
    steps.Attention: attention.attention,
}


def candidates(operation: steps.Operation, cpu: Cpu) -> list[Config]:
    """The default first, then the others from most to least promising."""
    if isinstance(operation, steps.Linear):
        return [*linear.blockings(operation, cpu)]
    if isinstance(operation, steps.MatMul | steps.Attention):
        return [*matmul.tiles(cpu)]
    if isinstance(operation, steps.Forest):
        return [*dict.fromkeys(forest.traversals(operation, cpu))]
    return [None]


def distinct_candidates(
    operation: steps.Operation, cpu: Cpu, sizes: Mapping[str, int], threads: int
) -> list[Config]:
    """The candidates, without those that would do the same as an earlier one at these sizes."""
    if not isinstance(operation, steps.Linear):
        return candidates(operation, cpu)
    distinct: dict[object, Config] = {}
    for blocking in linear.blockings(operation, cpu):
        distinct.setdefault(linear.effect(operation, blocking, sizes, threads), blocking)
    return list(distinct.values())


def describe(config: Config) -> dict[str, int]:
    return dict(vars(config)) if config else {}


def build(operation: steps.Operation, config: Config, cpu: Cpu) -> Kernel:
    k = Kernel(operation, cpu)
    _KERNELS[type(operation)](k, operation, config)
    return k
