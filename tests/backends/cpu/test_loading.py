"""Which kernels are compiled, and by whom."""

import os
from concurrent.futures import ThreadPoolExecutor

from encoders import encoder
from plan.support import Case, plan_of

from shoal.backends.cpu import kernels
from shoal.backends.cpu.language import compile_module, host


def test_layers_that_differ_only_in_varying_sizes_share_a_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path))

    def compiled_after(layers, height):
        case = Case()
        x = case.given(1, 8, height, "width")
        for _ in range(layers):
            x = case.Conv(x, case.normal(8, 1, 3, 3), group=8, strides=[2, 2], pads=[1, 1, 1, 1])
        case.check(x, at=[{height: 37, "width": 50}, {height: 1, "width": 9}])
        return len(os.listdir(tmp_path / "kernels"))

    assert compiled_after(3, "height") == compiled_after(5, "rows")


def test_threads_compile_the_same_code_side_by_side():
    cpu, (region,) = host(), plan_of(encoder(layers=1)).regions
    built = [kernels.build(op, kernels.candidates(op, cpu)[0], cpu) for op in region.operations[:6]]
    with ThreadPoolExecutor(12) as threads:
        codes = list(threads.map(lambda k: compile_module([k], cpu), built * 3))
    assert codes == [compile_module([k], cpu) for k in built] * 3
