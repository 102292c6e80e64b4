"""Convolutions' candidates and the narrow arithmetics, at every vector width."""

import re
from dataclasses import replace

import numpy as np
import pytest
from backends.cpu.programs import load, run
from encoders import Builder, on_ort

from shoal.backends.cpu import kernels
from shoal.backends.cpu.execution.program import Choices
from shoal.backends.cpu.kernels.products.number_formats import ARITHMETICS
from shoal.backends.cpu.language import Cpu, compile_module
from shoal.backends.cpu.tuning.workload import RegionWorkload
from shoal.plan.narrowed import computed_in, notes_of
from shoal.runtime.boundary.feeds import bind

NARROW = ["int16", "bfloat16", "int8"]


def error(a, b):
    return np.linalg.norm(a.astype(float) - b) / np.linalg.norm(b.astype(float))


def convolution(channels, features, taps, **attributes):
    """With channels last at both ends, the model is one kernel."""
    b = Builder()
    x = b.Transpose(b.input("x", ["n", "h", "w", channels]), perm=[0, 3, 1, 2])
    shape = (features, channels // attributes.get("group", 1), taps, taps)
    y = b.Conv(x, b.random.standard_normal(shape) / 9, b.normal(features), **attributes)
    feeds = [
        {"x": b.random.standard_normal((*size, channels), np.float32)}
        for size in [(1, 3, 3), (2, 9, 14), (1, 41, 30)]
    ]
    return b.model(y=b.Transpose(y, perm=[0, 2, 3, 1])), feeds


def linear(weights):
    b = Builder()
    return b.model(y=b.MatMul(b.input("x", ["rows", len(weights)]), weights))


def in_arithmetic(program, name):
    region = program.region
    region = replace(region, operations=tuple(computed_in(name, op) for op in region.operations))
    return program.under(Choices.default(region, program.machine.cpu), region)


def check(default, model, feeds, tolerance, some=slice(None)):
    (operation,) = default.region.operations
    answers = [on_ort(model, feed)[0] for feed in feeds]
    for config in kernels.candidates(operation, default.machine.cpu)[some]:
        program = default.under(Choices((config,), chunk=0))
        for feed, expected in zip(feeds, answers, strict=True):
            for alone in (False, True):
                assert error(run(program, feed, alone), expected) < tolerance, config
        sizes = {}
        bind(program.region.inputs, feeds[1], sizes)
        assert RegionWorkload(default, feeds[1], sizes).verify(program, 0).failure is None, config


@pytest.mark.parametrize(
    ("arguments", "attributes", "some"),
    [
        ((19, 35, 3), {"pads": [1, 2, 0, 1]}, slice(9)),
        ((10, 24, 2), {"group": 2, "strides": [2, 1], "dilations": [1, 2]}, slice(0, None, 4)),
        ((21, 21, 3), {"group": 21, "pads": [1] * 4}, slice(None)),
        ((32, 32, 5), {"group": 32, "pads": [2] * 4, "strides": [2, 2]}, slice(1)),
        ((20, 20, 3), {"group": 5, "pads": [1] * 4}, slice(1)),
    ],
    ids=["winograd", "grouped", "depthwise", "strided", "small groups"],
)
def test_convolution_candidates(cpu, arguments, attributes, some):
    model, feeds = convolution(*arguments, **attributes)
    check(load(model, cpu), model, feeds, 3e-6, some)


@pytest.mark.parametrize("name", NARROW)
def test_narrow_products_stay_near_their_roundoff(cpu, name):
    random, roundoff = np.random.default_rng(0), ARITHMETICS[name].roundoff
    for depth, columns, some in [(1026, 67, slice(0, 10, 9)), (5, 64, slice(1))]:
        model = linear(random.standard_normal((depth, columns)))
        feeds = [{"x": random.standard_normal((n, depth), np.float32)} for n in (1, 29, 250)]
        check(in_arithmetic(load(model, cpu), name), model, feeds, 1.5 * roundoff, some)
    model, feeds = convolution(19, 40, 3, pads=[1] * 4)
    check(in_arithmetic(load(model, cpu), name), model, feeds, 4 * roundoff, slice(1))


@pytest.mark.parametrize("name", NARROW)
def test_outliers_do_not_overflow(cpu, name):
    """Rows parallel to columns give the largest sums that there can be."""
    lines = np.zeros((8, 4096), np.float32)
    lines[0], lines[1], lines[2, 7], lines[3, :2] = 1, -1, 1, -1
    lines[4], lines[5, ::2], lines[6] = 0.5 + np.arange(4096) % 2, -1e-9, 1
    lines[6, 100] = 1e9
    program = in_arithmetic(load(linear(lines.T.copy()), cpu), name)
    actual, exact = run(program, {"x": lines}), lines.astype(float) @ lines.T
    lengths = np.linalg.norm(lines, axis=1)
    assert (
        abs(actual - exact) <= 4 * ARITHMETICS[name].roundoff * np.outer(lengths, lengths)
    ).all()
    for wild in (np.nan, np.inf, -1e30):
        feed = {"x": np.where(lines == 1e9, np.float32(wild), lines)}
        noises = program.run(feed, {"rows": 8})[notes_of(program.region)][:, 0, 0]
        assert np.flatnonzero(np.isinf(noises)).tolist() == [6]


def x86(name, lanes, *features):
    listed = ",".join(f"+{feature}" for feature in ("ssse3", "avx2", *features))
    return Cpu("x86_64-unknown-linux-gnu", name, listed, lanes, 2 * lanes)


ZEN4 = x86("znver4", 16, "avx512bw", "avx512vnni", "avx512bf16")


@pytest.mark.parametrize(
    ("target", "name", "instruction"),
    [
        (ZEN4, "int16", r"vpdpwssd\s.*%zmm"),
        (x86("icelake-server", 16, "avx512bw", "avx512vnni"), "int16", r"vpdpwssd\s.*%zmm"),
        (ZEN4, "int8", r"vpdpbusd\s.*%zmm"),
        (ZEN4, "bfloat16", r"vdpbf16ps\s.*%zmm"),
        (x86("skylake-avx512", 16, "avx512bw"), "int16", r"vpmaddwd\s.*%zmm"),
        (x86("skylake-avx512", 16, "avx512bw"), "int8", r"vpmaddubsw\s.*%zmm"),
        (x86("alderlake", 8, "avxvnni"), "int8", r"vpdpbusd\s.*%ymm"),
        (x86("haswell", 8), "int16", r"vpmaddwd\s.*%ymm"),
        (Cpu("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 4, 32), "int16", r"mla"),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_narrow_kernels_compile_to_their_instructions(target, name, instruction):
    from plan.support import plan_of

    (op,) = plan_of(linear(np.ones((384, 384)))).regions[0].operations
    op = computed_in(name, op)
    kernel = kernels.build(op, kernels.candidates(op, target)[0], target)
    listing = compile_module([kernel], target, assembly=True).decode()
    assert len(re.findall(instruction, listing)) > 30
    assert not ("vpdpwssd" in listing and "vpmaddwd" in listing)
