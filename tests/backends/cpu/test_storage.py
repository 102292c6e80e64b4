"""Weights that fit 16 bits are held so, and give the very answers of float32."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from backends.cpu.programs import load, run
from backends.cpu.test_products import error, in_arithmetic, linear
from encoders import Builder, assert_close, on_ort
from onnx import TensorProto

from shoal.backends.cpu import kernels
from shoal.backends.cpu.execution.program import Choices
from shoal.backends.cuda.lowering import lower
from shoal.ir import storage

FORMATS = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}


def rounded(array, name):
    return array.astype(FORMATS[name]).astype(np.float32)


def held_bytes(program):
    return sum(array.nbytes for array in program.constants.values())


@pytest.mark.parametrize("name", FORMATS)
def test_every_finite_value_is_kept(name):
    values = np.arange(1 << 16, dtype=np.uint16).view(FORMATS[name]).astype(np.float32)
    values = np.where(np.isfinite(values), values, 0).reshape(256, 256)
    for array in (values, values.T, values[::2]):
        found, bits = storage.narrowest(array)
        assert found == name
        assert storage.widened(np.ascontiguousarray(bits), name).tobytes() == array.tobytes()


@pytest.mark.parametrize("odd", [1 + 2**-11, 2**-25, 2**-40, 2**-14 + 2**-25, 65536, np.inf])
def test_one_value_that_does_not_fit_keeps_all_in_float32(odd):
    values = np.full(100_000, 1 + 2**-10, np.float32)
    values[-1] = odd
    assert storage.narrowest(values)[0] == ""


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("depth", "columns"), [(130, 203), pytest.param(6200, 70, marks=pytest.mark.long)]
)
def test_products_agree_with_float32_to_the_bit(cpu, name, depth, columns, monkeypatch):
    random = np.random.default_rng(0)
    weights = rounded(random.standard_normal((depth, columns)), name)
    halved = load(linear(weights), cpu)
    monkeypatch.setattr(storage, "_LEAST_SIZE", np.inf)
    default, *_ = kernels.candidates(halved.region.operations[0], cpu)
    plain = load(linear(weights), cpu).under(Choices((replace(default, widens=0),)))
    assert held_bytes(plain) == 2 * held_bytes(halved)
    x = random.standard_normal((29, depth), np.float32)
    expected = run(plain, {"x": x})
    assert error(expected, x.astype(float) @ weights) < 2e-6
    for widens in (0, 1):
        program = halved.under(Choices((replace(default, widens=widens),)))
        for rows in (1, 2, 3, 4, 29):
            for alone in (False, True):
                assert np.array_equal(run(program, {"x": x[:rows]}, alone), expected[:rows])
    assert error(run(in_arithmetic(halved, "int16"), {"x": x[:2]}), expected[:2]) < 1e-3


@pytest.mark.parametrize("name", FORMATS)
def test_an_embedding_and_its_output_layer_take_the_room_of_one(cpu, name):
    b = Builder()
    table = rounded(b.normal(512, 43), name)
    shared = b.constant(table)
    rows = b.Gather(shared, b.input("ids", ["n"], TensorProto.INT64))
    program = load(b.model(y=b.Mul(b.MatMul(rows, b.Transpose(shared)), 0.3)), cpu)
    assert held_bytes(program) == table.nbytes
    ids = np.array([511, 0, -7, 40, 3])
    assert_close(run(program, {"ids": ids}), table[ids] @ table.T * np.float32(0.3))
    on_gpu = [
        constant.pack(program.weights.read(constant.name)).view(np.float32).ravel()
        for constant in lower(program.region).constants.values()
    ]
    assert np.array_equal(on_gpu, [table.ravel()] * 2)


def test_a_float16_model_keeps_its_weights_so(cpu):
    b = Builder()
    weights, x = b.normal(128, 128).astype(np.float16), b.normal(5, 128).astype(np.float16)
    y = b.MatMul(b.input("x", ["n", 128], TensorProto.FLOAT16), weights)
    program = load(b.model(y=y), cpu)
    assert held_bytes(program) == weights.nbytes
    assert error(run(program, {"x": x}), x.astype(float) @ weights) < 5e-4


def test_a_scale_is_not_folded_into_filters_that_fit(cpu):
    b = Builder()
    x = b.Transpose(b.input("x", [1, 12, 12, 32]), perm=[0, 3, 1, 2])
    y = b.Conv(x, rounded(b.normal(64, 32, 3, 3), "bfloat16"))
    model = b.model(y=b.Transpose(b.Mul(y, b.normal(64, 1, 1)), perm=[0, 2, 3, 1]))
    program, feed = load(model, cpu), {"x": b.random.standard_normal((1, 12, 12, 32), np.float32)}
    (op,) = program.region.operations
    assert op.weights.storage == "bfloat16"
    for config in kernels.candidates(op, cpu)[:3]:  # Direct, and both of Winograd's.
        assert_close(run(program.under(Choices((config,))), feed), on_ort(model, feed)[0])
