"""A kernel for each operation of a plan, and the ways in which each can be built."""

from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

from shoal.backends.cpu.kernels import forest, maps, random, ranking, recurrent, rowwise, sliding
from shoal.backends.cpu.kernels.attention import attention
from shoal.backends.cpu.kernels.kernel import Kernel
from shoal.backends.cpu.kernels.products import linear, matmul, packed, toom_cook, winograd
from shoal.backends.cpu.kernels.products.blocking import Blocking
from shoal.backends.cpu.language import Cpu
from shoal.base.sizes import Dim
from shoal.ir import steps

Config = Blocking | matmul.Tile | sliding.Strip | forest.Traversal | None

_KERNELS: dict[type[steps.Operation], Callable[[Kernel, Any, Any], None]] = {
    steps.Map: maps.elementwise,
    steps.Random: random.uniform,
    steps.Scatter: rowwise.scatter,
    steps.Reduce: rowwise.reduce_rows,
    steps.ReduceColumns: rowwise.reduce_columns,
    steps.CumSum: rowwise.cumulative_sum,
    steps.Top: ranking.top,
    steps.Norm: rowwise.norm,
    steps.Softmax: rowwise.softmax,
    steps.Linear: linear.linear,
    steps.Conv: linear.linear,
    steps.PackedLinear: packed.packed_linear,
    steps.Sliding: sliding.sliding,
    steps.Forest: forest.forest,
    steps.Recurrent: recurrent.recurrent,
    steps.MatMul: matmul.matmul,
    steps.Attention: attention.attention,
}


def candidates(operation: steps.Operation, cpu: Cpu) -> list[Config]:
    """The default first, then the others from most to least promising."""
    if isinstance(operation, steps.Conv):
        return _convolutions(operation, cpu)
    if isinstance(operation, steps.Linear):
        return [*linear.blockings(operation, cpu)]
    if isinstance(operation, steps.PackedLinear):
        return [*packed.tiles(operation, cpu)]
    if isinstance(operation, steps.Sliding):
        return [*sliding.strips(operation, cpu)]
    if isinstance(operation, steps.MatMul | steps.Attention):
        return [*matmul.tiles(cpu)]
    if isinstance(operation, steps.Forest):
        return [*dict.fromkeys(forest.traversals(operation, cpu))]
    return [None]


def _convolutions(op: steps.Conv, cpu: Cpu) -> list[Config]:
    """Each algorithm's best guess, then each one's second, and so on."""
    sizes = winograd.sizes(op)
    if op.is_integer:
        sizes = winograd.integer_sizes(op, cpu)
    elif op.arithmetic != "float32":
        # The error that was measured must hold for every candidate, so all share one algorithm.
        # Winograd's magnifies rounding, which only 16-bit integers can afford.
        # It doubts a row where all of a panel's results are small, as those of a few are by chance.
        sizes = sizes[:1] if op.arithmetic == "int16" and op.columns % 8 == 0 else [0]
    faster = winograd.blockings if sizes != [0] else toom_cook.blockings
    sizes = sizes if sizes != [0] else toom_cook.sizes(op)
    each = (faster(op, m, cpu) if m else linear.blockings(op, cpu) for m in sizes)
    return [config for configs in zip_longest(*each) for config in configs if config]


def trusted(operation: steps.Operation, cpu: Cpu) -> Config:
    """The candidate that the others must agree with: the first that sums as the model says."""
    options = candidates(operation, cpu)
    plain = (c for c in options if not isinstance(c, winograd.Winograd | toom_cook.ToomCook))
    return next((c for c in plain if not (isinstance(c, Blocking) and c.pairs)), options[0])


def distinct_candidates(
    operation: steps.Operation, cpu: Cpu, sizes: Mapping[str, int], threads: int
) -> list[Config]:
    """The candidates, without those that would do the same as an earlier one at these sizes."""
    distinct: dict[object, Config] = {}
    for config in candidates(operation, cpu):
        effect: object = config
        if isinstance(operation, steps.Product) and isinstance(config, Blocking):
            effect = linear.effect(operation, config, sizes, threads)
        distinct.setdefault(effect, config)
    return list(distinct.values())


def opened(
    operation: steps.Operation, config: Config, symbol_for: Callable[[Dim, str], Dim]
) -> steps.Operation:
    """With a symbol for each fixed size that this kernel takes as an argument at no cost."""
    is_toom_cook = isinstance(config, toom_cook.ToomCook)
    return toom_cook.opened(operation, symbol_for) if is_toom_cook else operation


def describe(config: Config) -> dict[str, int]:
    return dict(vars(config)) if config else {}


def build(operation: steps.Operation, config: Config, cpu: Cpu) -> Kernel:
    k = Kernel(operation, cpu)
    emit: Callable[[Kernel, Any, Any], None] = _KERNELS[type(operation)]
    if isinstance(config, winograd.Winograd):
        emit = winograd.winograd
    elif isinstance(config, toom_cook.ToomCook):
        emit = toom_cook.toom_cook
    if operation.written != 0:
        with k.when(k.value(k.size(operation.written)).equals(0)):
            k.leave(0)
        emit(k, operation, config)
    k.finish()
    return k
