"""Products of bytes and of packed weights at every vector width, with and without instructions."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from backends.cpu.programs import load, run
from backends.cpu.test_products import ZEN4, error, x86
from encoders import Builder
from onnx import TensorProto, helper
from plan.support import plan_of, unoptimised

from shoal.backends.cpu import kernels
from shoal.backends.cpu.execution.program import Choices
from shoal.backends.cpu.kernels.products import winograd
from shoal.backends.cpu.language import Cpu, compile_module, host
from shoal.backends.cpu.tuning.workload import RegionWorkload
from shoal.ir.steps import OutsidePlan

# Each kind of weights: the least and the greatest level, and the zero point.
LEVELS = {"u8s7": (64, 192, 128), "u8s8": (0, 255, 128), "u8u7": (0, 128, 200), "u8u8": (0, 255, 3)}
ARM = "aarch64-unknown-linux-gnu"
HASWELL = x86("haswell", 8)
PORTABLE = replace(host(), name="", features="", lanes=4)


def integer_product(name, depth, columns):
    low, high, zero = LEVELS[name]
    b = Builder()
    weights = b.random.integers(low, high, (depth, columns), np.uint8, endpoint=True)
    weights[:, 0], weights[:, 1], weights[::2, 2], weights[1::2, 2] = low, high, low, high
    y = b.MatMulInteger(b.input("x", ["n", depth], TensorProto.UINT8), weights, "", np.uint8(zero))
    return b.model(y=y), weights.astype(np.int32) - zero


def check_exact(name, cpu):
    model, weights = integer_product(name, 131, 70)
    default = load(model, cpu)
    (op,) = default.region.operations
    assert op.arithmetic == name
    x = np.random.default_rng(0).integers(0, 256, (29, 131), np.uint8)
    x[0] = 255  # With the extreme columns, this is what saturates.
    np.testing.assert_array_equal(run(default, {"x": x}), x @ weights)


@pytest.mark.parametrize("name", LEVELS)
def test_products_of_bytes_never_saturate(name):
    check_exact(name, host())


@pytest.mark.skipif(not host().triple.startswith("aarch64"), reason="the features are ARM's")
def test_arms_products_of_bytes_are_found():
    listed = Path("/proc/cpuinfo").read_text().split()
    assert host().has("dotprod") == ("asimddp" in listed)
    assert host().has("i8mm") == ("i8mm" in listed)


def test_products_of_bytes_at_every_width(cpu):
    check_exact("u8u7", cpu)


@pytest.mark.parametrize("name", ["u8s8", "u8u8"])
def test_full_bytes_as_cpus_with_a_dot_product_take_them(name):
    check_exact(name, PORTABLE)


@pytest.mark.parametrize(
    ("lanes", "largest", "depth"), [(8, 64, 2040), (4, 64, 203), (8, 127, 203)]
)
def test_rare_large_weights_are_added_apart(lanes, largest, depth):
    b, cpu = Builder(), replace(host(), lanes=lanes, vector_registers=16)
    weights = np.rint(b.random.standard_normal((depth, 43)) * largest / 7).astype(np.int8)
    weights[:8, 0], weights[-7:, 9], weights[17:30, -1] = largest, -largest, -largest
    default = load(b.model(y=b.MatMulInteger(b.input("x", ["n", depth], 2), weights)), cpu)
    (op,), x = default.region.operations, b.random.integers(0, 256, (29, depth), np.uint8)
    assert op.spills
    x[::3] = 255
    configs = kernels.candidates(op, cpu)
    for config in {configs[0], min(configs, key=lambda config: config.block_depth)}:
        ours = run(default.under(Choices((config,))), {"x": x})
        np.testing.assert_array_equal(ours, x @ weights.astype(np.int32))


@pytest.mark.parametrize("channels", [19, 904])
def test_winograd_is_exact_on_bytes(channels):
    """The deeper one has the largest sums that it is ever given."""
    b, cpu = Builder(), host()
    filters = b.random.integers(0, 256, (19, channels, 3, 3), np.uint8)
    x = b.random.integers(0, 256, (2, 11, 12, channels), np.uint8)
    filters[0], x[0] = 255, 255
    image = b.Transpose(b.input("x", ["n", "h", "w", channels], 2), perm=[0, 3, 1, 2])
    y = b.ConvInteger(image, filters, np.uint8(7), pads=[1, 2, 0, 1])
    program = load(b.model(y=b.Transpose(y, perm=[0, 2, 3, 1])), cpu)
    config = next(winograd.blockings(program.region.operations[0], 2, cpu))
    padded = np.pad(x.astype(np.int32) - 7, [(0, 0), (1, 0), (2, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    expected = np.einsum("nhwcyx,fcyx->nhwf", windows, filters.astype(np.int32))
    np.testing.assert_array_equal(run(program.under(Choices((config,))), {"x": x}), expected)


def test_candidates_that_find_extremes_pass_the_tuners_check():
    b = Builder()
    weights = b.random.integers(-20, 20, (40, 24), np.int8)
    y = b.Cast(b.MatMulInteger(b.input("x", ["n", 40], 2), weights), to=TensorProto.FLOAT)
    levels = b.DynamicQuantizeLinear(y)
    b.nodes[-1].output.extend(["scale", "zero"])
    program = load(b.model(y=levels), host())
    (i,) = (i for i, op in enumerate(program.region.operations) if op.extremes)
    workload = RegionWorkload(
        program, {"x": b.random.integers(0, 256, (99, 40), np.uint8)}, {"n": 99}
    )
    assert workload.check(i, workload.candidate_counts[i] - 1).failure is None


def packed_product(bits, block, zeros, level, depth=150, columns=37):
    """The model, and its weights as floats."""
    b, blocks = Builder(), -(-depth // block)

    def packed(levels):
        levels = np.pad(levels, [(0, 0), (0, -levels.shape[1] % (8 // bits))])
        return sum(levels[:, i :: 8 // bits] << i * bits for i in range(8 // bits))

    levels = b.random.integers(0, 1 << bits, (columns, blocks * block), np.uint8)
    levels[0] = (1 << bits) - 1
    scales = b.random.uniform(-0.1, 0.1, (columns, blocks)).astype(np.float32)
    points = b.random.integers(0, 1 << bits, (columns, blocks), np.uint8)
    points = {None: points * 0 + (1 << bits - 1), "packed": points, "floats": points + 0.25}[zeros]
    given = "" if zeros is None else packed(points) if zeros == "packed" else points
    y = b.MatMulNBits(
        *(b.input("x", ["n", depth]), packed(levels).reshape(columns, blocks, -1), scales, given),
        K=depth,
        N=columns,
        bits=bits,
        block_size=block,
        accuracy_level=level,
        domain="com.microsoft",
    )
    model = b.model(y=y)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    weights = (levels - points.astype(float).repeat(block, 1)) * scales.repeat(block, 1)
    return model, weights[:, :depth].T


def check_packed(cpu, bits, block, zeros, level):
    model, weights = packed_product(bits, block, zeros, level)
    program, session = load(model, cpu), unoptimised(model)
    for rows in (1, 2, 29):
        x = np.random.default_rng(0).standard_normal((rows, len(weights)), np.float32)
        assert error(session.run(None, {"x": x})[0], x @ weights) < 2e-2
        if level == 4:  # Rounding leaves whole numbers alone where 127 is each block's largest.
            assert 1e-4 < error(run(program, {"x": x}), x @ weights) < 1e-2
            x = np.rint(x * 20)
            x[0], x[:, ::block] = 127, 127
        assert error(run(program, {"x": x}), x @ weights) < 2e-6
    return program


@pytest.mark.parametrize("level", [0, 4])
def test_four_bit_weights(cpu, level):
    check_packed(cpu, 4, 32, "packed", level)


@pytest.mark.parametrize(
    "arguments",
    [
        (4, 16, None, 4),
        (4, 128, "floats", 1),
        (8, 64, "packed", 4),
        (8, 32, None, 0),
        (2, 16, None, 4),
    ],
    ids=str,
)
def test_other_packings(arguments):
    check_packed(host(), *arguments)


def test_packed_weights_without_instructions_and_with_infinity():
    program = check_packed(PORTABLE, 4, 64, None, 4)
    with pytest.raises(OutsidePlan):
        run(program, {"x": np.full((1, 150), np.inf, np.float32)})


@pytest.mark.parametrize("cpu", [host(), PORTABLE], ids=["native", "portable"])
def test_every_half_converts_both_ways(cpu):
    def cast(x, source, target):
        b = Builder()
        return run(load(b.model(y=b.Cast(b.input("x", ["n"], source), to=target)), cpu), {"x": x})

    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = wide[1:] / 2 + wide[:-1] / 2
        x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.float32([65519, 65520, 3e38])])
        narrow = x.astype(np.float16)
    np.testing.assert_array_equal(cast(halves, TensorProto.FLOAT16, TensorProto.FLOAT), wide)
    np.testing.assert_array_equal(cast(x, TensorProto.FLOAT, TensorProto.FLOAT16), narrow)


@pytest.mark.parametrize(
    ("target", "name", "instruction"),
    [
        (ZEN4, "u8s8", r"vpdpbusd\s.*%zmm"),
        (ZEN4, "u8u8", r"vpdpbusd\s.*%zmm"),
        (ZEN4, "packed", r"vpdpbusd\s.*%zmm"),
        (HASWELL, "u8s7", r"vpmaddubsw\s.*%ymm"),
        (Cpu(ARM, "neoverse-n1", "+neon,+dotprod", 4, 32), "u8s8", r"\ssdot"),
        (Cpu(ARM, "neoverse-v1", "+neon,+dotprod,+i8mm", 4, 32), "u8s8", r"(us|su)dot"),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_kernels_compile_to_their_instructions(target, name, instruction):
    model, _ = (
        packed_product(4, 32, None, 4) if name == "packed" else integer_product(name, 384, 64)
    )
    (op,) = plan_of(model).regions[0].operations
    kernel = kernels.build(op, kernels.candidates(op, target)[0], target)
    assert (
        len(re.findall(instruction, compile_module([kernel], target, assembly=True).decode())) > 30
    )
