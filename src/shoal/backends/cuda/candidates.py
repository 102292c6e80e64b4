"""The ways to run one problem at given sizes: the generated kernel, and cuDNN's engines."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.backends.cuda.graphs import CudnnGraph, CudnnOperand, graphs_for
from shoal.backends.cuda.lowering import ALIGNMENT, Problem
from shoal.backends.cuda.rules import DENYLIST, CudnnRules
from shoal.backends.cuda.trial import Binder, CudaTrial, generated
from shoal.errors import UnsupportedError
from shoal.tuning.logs.records import CUDNN, Failure, Result

if TYPE_CHECKING:
    from shoal.backends.cuda.device import Call, Device
    from shoal.backends.cuda.libcudnn import CudnnPlan

GENERATED = "shoal-cuda"
MOST_SCRATCH = 64 << 20
# Exact candidates differ only in the order of their sums, and TF32 would be ten times past this.
_EXACT, _ROUNDED = 2e-5, 4e-3
# Each may have taken seconds to compile.
_MOST_UNSOUND = 4


@dataclass(frozen=True)
class CudaCandidate:
    """A sound way to run a step, as long as no row of `mask` hides all its keys.

    `excuse` is why it is not one of cuDNN's engines.
    """

    result: Result
    bind: Binder
    mask: CudnnOperand | None = None
    excuse: str = ""


class Candidates:
    """Engines are built and checked only as they are asked for. `failures` are those met so far.

    One whose config is `preferred` is tried first.
    """

    def __init__(
        self,
        device: Device,
        rules: CudnnRules,
        problem: Problem,
        sizes: Mapping[str, int],
        constants: Mapping[int, int],
        preferred: Mapping[str, Any] | None = None,
    ) -> None:
        self._device, self._rules = device, rules
        self._new_trial = partial(CudaTrial, device, problem, sizes, constants)
        self._preferred = preferred
        self.graphs = graphs_for(problem, sizes)
        self.failures: list[Result] = []
        self.generated = CudaCandidate(
            Result(GENERATED, {}, None), generated(device, problem.op, problem.dtypes, sizes)
        )
        self._untried: Iterator[tuple[CudnnGraph, CudnnPlan]] | None = None
        self._unsound = 0

    def first(self) -> CudaCandidate:
        """What runs untuned, or what tuning chose if that still passes."""
        if self._preferred == self.generated.result.config:
            return self.generated
        if engine := self.next_engine():
            return engine
        return replace(self.generated, excuse=self.failures[0].message if self.failures else "")

    def next_engine(self) -> CudaCandidate | None:
        """The next one that passes its checks."""
        self._untried = self._untried or iter(self._plans())
        while self._unsound < _MOST_UNSOUND and (pair := next(self._untried, None)):
            if candidate := self._checked(*pair):
                return candidate
        return None

    def _plans(self) -> list[tuple[CudnnGraph, CudnnPlan]]:
        """Each graph's best guess, then each one's second, and so on."""
        lists = []
        for graph in self.graphs:
            try:
                plans = self._device.cudnn.plans(graph, self._rules.deterministic)
                lists.append([(graph, plan) for plan in plans])
            except RuntimeError as error:
                self._fail(Result(CUDNN, {"graph": graph.kind}, None), "disqualified", str(error))
        pairs = (pair for pairs in zip_longest(*lists) for pair in pairs if pair)
        distinct = {repr(_config(*pair)): pair for pair in pairs}
        return sorted(distinct.values(), key=lambda pair: _config(*pair) != self._preferred)

    def _checked(self, graph: CudnnGraph, plan: CudnnPlan) -> CudaCandidate | None:
        result = Result(CUDNN, _config(graph, plan), None)
        try:
            if (graph.kind, plan.engine) in self._rules.denied:
                raise RuntimeError(f"{DENYLIST} bans it for this version of cuDNN")
            scratch, run = plan.build()
            result = replace(result, scratch_bytes=scratch)
            if scratch > MOST_SCRATCH:
                raise RuntimeError(f"it needs more than {MOST_SCRATCH >> 20} MiB of scratch")
            bind = self._binder(graph, run)
            is_exact = graph.is_exact and graph.out.dtype == "float32"
            failure = self._new_trial().check(bind, scratch, _EXACT if is_exact else _ROUNDED)
        except MemoryError:
            self._unsound = _MOST_UNSOUND
            failure = "disqualified", "there is too little GPU memory to check it"
        except RuntimeError as error:
            if not self._device.survives():
                raise UnsupportedError(
                    f"CUDA failed while cuDNN's engine {plan.engine} for a {graph.kind} graph was "
                    f"being checked: {error}",
                    hint=f"ban the engine in a file that {DENYLIST} names, and start again",
                ) from error
            failure = "disqualified", str(error)
        if failure is None:
            return CudaCandidate(result, bind, graph.mask)
        self._unsound += failure[0] != "disqualified"
        self._fail(result, *failure)
        return None

    def _fail(self, result: Result, failure: Failure, message: str) -> None:
        self.failures.append(replace(result, failure=failure, message=message))

    def _binder(self, graph: CudnnGraph, run: Any) -> Binder:
        tensors = (*graph.operands, graph.out)
        # The graph's literals are tensors too, each on a boundary of its own.
        values = np.repeat(np.array([x.value for x in tensors], np.float32), ALIGNMENT // 4)
        literals: Any = None
        if any(x.buffer is None for x in tensors):
            self._device.trim()  # Cut from a large idle block, they would keep all of it.
            literals = self._device.allocate(values.nbytes)
            self._device.write(literals.ptr, values)

        def bind(buffers: Sequence[int], scratch: int, _: int) -> Call:
            addresses = [
                literals.ptr + i * ALIGNMENT
                if x.buffer is None
                else buffers[x.buffer] + x.offset * np.dtype(x.dtype).itemsize
                for i, x in enumerate(tensors)
            ]
            return partial(run, addresses, scratch)

        return bind


def _config(graph: CudnnGraph, plan: CudnnPlan) -> dict[str, Any]:
    return {"graph": graph.kind, "engine": plan.engine, "knobs": plan.knobs}
