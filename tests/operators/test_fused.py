"""ONNX Runtime's fused operators other than attention, against its own kernels."""

import ml_dtypes
import pytest
from plan.support import MS, Case, kinds

from shoal.errors import InputError
from shoal.runtime.engine import Engine

SIZES = ({"n": 3, "m": 5}, {"n": 1, "m": 1})


def test_gelus_join_the_product_before_them():
    c = Case()
    x, bias = c.given("n", "m", 8), c.normal(19)
    forms = [("Gelu",), ("BiasGelu", bias), ("FastGelu", bias), ("FastGelu",), ("QuickGelu",)]
    ys = [getattr(c, op)(c.MatMul(x, c.normal(8, 19)), *rest, **MS) for op, *rest in forms]
    assert set(kinds(c.check(*ys, at=SIZES).plan)) == {"Linear"}


@pytest.mark.parametrize("skip", [("n", "m", 19), ("m", 19)])
def test_skip_norms(skip):
    c = Case()
    x, skip, (gain, shift, bias) = c.given("n", "m", 19), c.given(*skip), c.normal(3, 19)
    outputs = [c.SimplifiedLayerNormalization(x, gain, epsilon=0.1)]
    for op, rest in (("Layer", [shift, bias]), ("SimplifiedLayer", [bias]), ("Layer", [])):
        outputs += c.several(f"Skip{op}Normalization", 4, x, skip, gain, *rest, **MS)[::3]
        c.nodes[-1].output[1:3] = "", ""
    c.check(*outputs, at=SIZES)


def test_embeddings_with_their_norm():
    c = Case()
    ids, places = (c.given(rows, "m", dtype="int32", values=range(7)) for rows in ("n", 1))
    segments, mask = (c.given("n", "m", dtype="int32", values=[0, 1]) for _ in range(2))
    tables, norm = [c.normal(rows, 12) for rows in (7, 9, 2)], c.normal(2, 12)
    bert = c.several("EmbedLayerNormalization", 3, ids, segments, *tables, *norm, mask, **MS)
    rest = ids, "", *tables[:2], "", *norm, "", places
    c.check(*bert, *c.several("EmbedLayerNormalization", 2, *rest, epsilon=0.1, **MS), at=SIZES)


def test_a_negative_token_is_refused():
    c = Case()
    ids, tables = c.given(1, 3, dtype="int32", values=[-1]), c.normal(2, 7, 12)
    y = c.several("EmbedLayerNormalization", 2, ids, "", *tables, "", *c.normal(2, 12), **MS)
    with pytest.raises(InputError, match="out of range for a table of 7"):
        Engine(c.giving(*y), threads=1).run(c.feed())


def test_fused_products():
    c = Case()
    a, b = c.given(4, "n", "m"), c.given("n", 3, 4)
    c.check(c.FusedMatMul(a, b, transA=1, transBatchA=1, transB=1, alpha=0.5, **MS), at=SIZES)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits", "width"),
    [("uint8", 4, 48), ("uint8", 8, 40), ("uint8", 2, 48), ("int4", 4, 37), ("uint4", 4, 48)],
)
def test_gathering_rows_of_a_few_bits(dtype, bits, width, has_zeros):
    c = Case()

    def levels(count):
        if dtype == "uint8":
            return c.random.integers(0, 256, (9, -(-count * bits // 8)), dtype)
        values = c.random.integers(0, 16, (9, count)) - 8 * (dtype == "int4")
        return values.astype(getattr(ml_dtypes, dtype))

    operands = levels(width), c.given("n", "m", dtype="int64", values=range(-9, 9)), c.normal(9, 3)
    zeros = [levels(3)] if has_zeros else []
    c.check(c.GatherBlockQuantized(*operands, *zeros, bits=bits, block_size=16, **MS), at=SIZES)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("Relu", []), ("Tanh", []), ("LeakyRelu", [0.3]), ("HardSigmoid", [0.3, 0.6])],
)
def test_products_with_an_activation(name, parameters):
    c, how = Case(), {"activation": name, **MS}
    listed = {"activation_params": parameters} if parameters else {}
    named = dict(zip(["activation_alpha", "activation_beta"], parameters, strict=False))
    x, residual = c.given("n", 3, 6, 6), c.given("n", 5, 5, 5)
    c.check(
        c.FusedConv(x, c.normal(5, 3, 2, 2), c.normal(5), residual, **how, **listed),
        c.FusedConv(x, c.normal(5, 3, 1, 1), activation="Clip", activation_params=[0.0, 0.5], **MS),
        c.FusedGemm(c.given("n", 8), c.normal(8, 5), c.normal(5), **how, **named),
        at=[{"n": 2}],
    )
