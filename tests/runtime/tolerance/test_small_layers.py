"""Narrowing has to pay for judging each row. Timings are made up."""

import numpy as np
import pytest
from encoders import Builder

import shoal
from shoal.backends.cpu.tuning.workload import RegionWorkload
from shoal.plan.narrowed import NarrowedRegion


@pytest.mark.parametrize(("seconds", "summary"), [(5e-8, "in float32"), (5e-6, "in int16")])
def test_a_gain_of_nanoseconds_a_row_is_not_taken(seconds, summary, monkeypatch, tmp_path):
    def made_up(self, program):
        share = 0.7 if isinstance(program.region, NarrowedRegion) else 1
        return [[share * seconds * self.sizes["rows"]] for _ in program.region.operations]

    monkeypatch.setattr(RegionWorkload, "timed_pass", made_up)
    monkeypatch.setattr("shoal.runtime.tuning.tuner.Tuner.tune", lambda *_: None)
    b = Builder(seed=0)
    model = b.model(y=b.MatMul(b.input("x", ["rows", 32]), b.normal(32, 32)))
    session = shoal.InferenceSession(model, tolerance=2e-3, cache_dir=tmp_path, threads=1)
    session.tune([{"x": np.random.default_rng(0).standard_normal((200, 32), np.float32)}], 600)
    assert f"1 layer {summary}" in session.explain()
