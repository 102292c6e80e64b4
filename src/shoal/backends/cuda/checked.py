"""Trusts a program on the GPU only as far as the CPU agrees with it."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from shoal.backends.cpu.execution.program import Program as CpuProgram
from shoal.backends.cuda.program import CudaProgram, Float16Failure, IndexFault, Sizes
from shoal.base.recent import Recent

# From some outputs, the exact ones, and those of all rows: the worst relative error.
Error = Callable[[list[Any], list[Any], list[Any]], float]


class Checked:
    """The first answer for each size of feed must lie within `bound` of the CPU's.

    If one does not, the user is warned, and from then on the region runs on `stricter()`, or on
    the CPU if there is nothing stricter.
    """

    def __init__(
        self,
        gpu: CudaProgram,
        cpu: CpuProgram,
        error: Error,
        bound: float,
        stricter: "Callable[[], Checked] | None" = None,
    ) -> None:
        self.gpu, self.cpu, self.bound = gpu, cpu, bound
        self._error, self._stricter, self._device = error, stricter, gpu.machine.device
        self._agreed = Recent[None]()
        self.distrust = ""

    def run(
        self, inputs: Mapping[str, Any], sizes: Sizes, *, alone: bool = False
    ) -> dict[str, Any]:
        """Inputs are all on the host or all on the GPU. Outputs are there too, or on the host."""
        if self.distrust:
            return self._instead(inputs, sizes)
        try:
            outputs = self._overlapped(inputs, sizes) if alone else self.gpu.run(inputs, sizes)
        except IndexFault:
            return self._on_cpu(inputs, sizes)  # Which says what index it was.
        except Float16Failure:
            return self._instead(inputs, sizes)
        if (key := tuple(sizes.items())) not in self._agreed:
            if (error := self._against_cpu(inputs, sizes, outputs)) > self.bound:
                self._give_up(error)
                return self._instead(inputs, sizes)
            self._agreed.put(key, None)
        return outputs

    def _overlapped(self, inputs: Mapping[str, Any], sizes: Sizes) -> dict[str, Any]:
        """Copies this feed in and out while the GPU works on another thread's."""
        try:
            inputs = {t.name: self._device.put(inputs[t.name]) for t in self.gpu.region.inputs}
        except MemoryError:
            return self.gpu.run(inputs, sizes)
        return {name: self._device.get(x) for name, x in self.gpu.run(inputs, sizes).items()}

    def _against_cpu(self, inputs: Mapping[str, Any], sizes: Sizes, outputs: Any) -> float:
        """Where rows are independent, the first and the last stand for all."""
        region = self.gpu.region
        whole = actual = [self._device.get(outputs[t.name]) for t in region.outputs]
        if region.batch and sizes[region.batch] > 2:
            inputs = {t.name: self._device.get(inputs[t.name])[[0, -1]] for t in region.inputs}
            sizes, actual = {**sizes, region.batch: 2}, [x[[0, -1]] for x in whole]
        expected = self._on_cpu(inputs, sizes)
        return self._error(actual, [expected[t.name] for t in region.outputs], whole)

    def _give_up(self, error: float) -> None:
        place = "in float32" if self._stricter else "on the CPU"
        self.distrust = (
            f"CUDA's answer differs from the CPU's by {error:.1e}, more than {self.bound:g}, "
            f"so this part of the model now runs {place}"
        )
        warnings.warn(self.distrust, RuntimeWarning, stacklevel=2)

    @cached_property
    def _instead(self) -> Callable[[Mapping[str, Any], Sizes], dict[str, Any]]:
        return self._stricter().run if self._stricter else self._on_cpu

    def _on_cpu(self, inputs: Mapping[str, Any], sizes: Sizes) -> dict[str, Any]:
        names = (tensor.name for tensor in self.gpu.region.inputs)
        return self.cpu.run({name: self._device.get(inputs[name]) for name in names}, sizes)
