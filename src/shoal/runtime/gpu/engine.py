"""An engine whose compiled regions run on a GPU. The CPU's plan stays loaded, as their judge."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from shoal.backends.cuda import tuner
from shoal.backends.cuda.checked import Checked
from shoal.backends.cuda.program import (
    CudaMachine,
    Float16Failure,
    IndexFault,
    Sizes,
    needing_memory,
)
from shoal.backends.cuda.rules import CudnnRules
from shoal.backends.mixed import General
from shoal.base.gpus import find_gpu
from shoal.ir.regions import Plan
from shoal.ir.steps import OutsidePlan
from shoal.runtime.boundary.feeds import Feed
from shoal.runtime.engine import Engine
from shoal.runtime.execution.execution import Loader
from shoal.runtime.gpu.runner import GpuRunner
from shoal.runtime.gpu.tolerance import GpuTolerance
from shoal.tuning.logs.records import Record


class GpuEngine(Engine):
    """The `Model` for a CUDA device."""

    _arithmetic: GpuTolerance

    def __init__(self, model: Any, *, device: str, **settings: Any) -> None:
        self._device_name = device
        super().__init__(model, **settings)
        if not self._runner.on_gpu:
            reasons = "; ".join([*self.plan.notes, *self._runner.obstacles.values()])
            message = f"no part of the model runs on CUDA, so all of it runs on the CPU: {reasons}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    @cached_property
    def _gpu(self) -> CudaMachine:
        from shoal.backends.cuda.device import Device

        gpu, cache = find_gpu(self._device_name), self.machine.cache
        rules = CudnnRules.from_environment(gpu.cudnn_version)
        with needing_memory("cuDNN to start"):
            return CudaMachine(Device(gpu, cache), rules, cache)

    @property
    def _runner(self) -> GpuRunner:
        return self._arithmetic.runner

    def _arithmetic_for(self, plan: Plan, load: Loader) -> GpuTolerance:
        return GpuTolerance(self.tolerance, plan, self.machine, self.info, load, self._gpu)

    def _place(self) -> str:
        return self._device_name if self._runner.on_gpu else super()._place()

    def run(
        self, feed: Feed, outputs: Sequence[str] | None = None, options: Any = None
    ) -> list[Any]:
        """Inputs may be on the GPU already."""
        if not (resident := self._resident(feed)):
            return super().run(feed, outputs, options)
        with needing_memory("this feed"):
            results = self._run_resident(feed, resident, outputs, options)
        return [self._gpu.device.get(x) if hasattr(x, "__dlpack__") else x for x in results]

    def run_on_device(self, feed: Feed, outputs: Sequence[str] | None, options: Any) -> list[Any]:
        with needing_memory("this feed and its outputs"):
            results = self._run_resident(feed, self._resident(feed), outputs, options)
            return [self._gpu.device.put(x) if _is_numeric(x) else x for x in results]

    def read_device(self, address: int, shape: Sequence[int], dtype: Any) -> Any:
        with needing_memory("this feed"), self._gpu.device.turn():
            return self._gpu.device.read(address, shape, dtype, keep=True)

    def write_device(self, address: int, array: Any) -> None:
        with self._gpu.device.turn():
            self._gpu.device.write(address, array)

    def _resident(self, feed: Feed) -> dict[str, Any]:
        values = feed.items() if isinstance(feed, Mapping) else ()
        adopted = ((name, self._gpu.device.adopt(name, x)) for name, x in values)
        return {name: x for name, x in adopted if x is not None}

    def _on_host(self, feed: Feed, resident: Feed) -> Feed:
        copies = {name: self._gpu.device.get(x) for name, x in resident.items()}
        return {**feed, **copies} if copies else feed

    def _run_resident(
        self, feed: Feed, resident: Feed, outputs: Sequence[str] | None, options: Any
    ) -> list[Any]:
        """Without a copy to the host, if the GPU has the whole model and this is a plain call."""
        names, runner = self.info.boundary.outputs(outputs), self._runner
        is_plain = options is None and not self.info.edges.notes and len(set(names)) == len(names)
        if is_plain and len(runner.on_gpu) == len(self.plan.regions) == 1:
            # The boundary looks at types and shapes alone, and untouched memory costs nothing.
            placeholders = {name: np.empty(x.shape, x.dtype) for name, x in resident.items()}
            checked = self.info.boundary.feed({**feed, **placeholders} if resident else feed)
            if self._overridable.isdisjoint(checked):
                missing = (t.name for t in self.plan.inputs if t.name not in resident)
                given = {name: self._gpu.device.put(checked[name]) for name in missing}
                with suppress(OutsidePlan):
                    values = runner.loaded.run({**given, **resident})
                    self._calls.planned += 1
                    return [values[name] for name in names]
        return super().run(self._on_host(feed, resident), outputs, options)

    def is_tuned(self, feed: Feed) -> bool:
        if self._gpu.rules.deterministic:
            return True
        with suppress(OutsidePlan):
            return all(
                program.gpu.tuned(program.gpu.range_of(sizes))
                for program, _, sizes in self._reached(self.info.checked(feed))
            )
        return True

    def _sample(self, feed: Feed) -> Feed:
        return super()._sample(self._on_host(feed, self._resident(feed)))

    def _tune_kernels(self, feeds: list[Feed], deadline: float, records: list[Record]) -> None:
        left = len(feeds) * len(self._runner.on_gpu)
        for feed in feeds:
            try:
                for program, values, sizes in self._reached(feed):
                    now, left = time.monotonic(), left - 1
                    if (share := (deadline - now) / (left + 1)) > 0:
                        expected = program.cpu.run(values, sizes)
                        with suppress(MemoryError, Float16Failure, IndexFault):
                            records += tuner.tune(
                                program.gpu, values, sizes, expected, program.bound, now + share
                            )
            except OutsidePlan:
                # Raises if the model refuses it too.
                self.fallback.session.run(self.info.boundary.names, feed)

    def _reached(self, feed: Feed) -> Iterator[tuple[Checked, Feed, Sizes]]:
        """Each region on the GPU, with the values and the sizes that this feed brings it."""
        on_gpu = self._runner.on_gpu
        visits = self._runner.cpu.loaded.visits(feed) if on_gpu else {}
        return ((on_gpu[i], *visit) for i, visit in visits.items() if i in on_gpu)

    def _explain_regions(self, sessions: Mapping[int, General]) -> Iterable[str]:
        from shoal.runtime.gpu.explain import explain

        return explain(self._runner, self._gpu, sessions)


def _is_numeric(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind in "biufc"
