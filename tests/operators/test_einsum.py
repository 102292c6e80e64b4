"""Einsum, beside ONNX Runtime."""

import pytest
from plan.support import Case, kinds, plan_of

# The equation, and each operand's shape. A list is a weight's.
FORMS = [
    ("i,j->ij", ("n",), [5]),
    ("bqhd, bkhd -> bhqk", ("n", "t", 2, 8), ("n", "t", 2, 8)),
    ("bhld,lrd->bhlr", ("n", 2, "t", 8), ("t", 3, 8)),
    ("hdo,bthd->bto", [2, 8, 5], ("n", "t", 2, 8)),
    ("...k,...kj", ("n", 3, 4), (1, 3, 4, 5)),
    ("bij,bjk->bik", ("n", 3, 4), (1, 4, 5)),
    ("bi,oij,bj->bo", ("n", 3), [2, 3, 4], ("n", 4)),
    ("abc,cd->a", ("n", 3, 4), [4, 5]),
    ("b...a", ("n", 3, 4)),
    ("bij,bj->bi", ("n", 3, "t"), ("n", "t")),
    ("bi,bij->bj", ("n", "t"), ("n", "t", 3)),
    ("bchw,oc->bohw", ("n", 4, "t", 3), [5, 4]),
    ("i,i", ("t",), ("t",)),
]


def test_forms():
    c = Case()

    def operand(shape):
        return c.normal(*shape) if isinstance(shape, list) else c.given(*shape)

    outputs = [c.Einsum(*map(operand, shapes), equation=text) for text, *shapes in FORMS]
    c.check(*outputs, at=[{"n": 2, "t": 7}, {"n": 1, "t": 1}])


def test_attention_is_still_one_step():
    c = Case()
    q, k, v = (c.given("n", "t", 2, 8) for _ in range(3))
    weights = c.Softmax(c.Einsum(q, k, equation="bqhd,bkhd->bhqk"))
    engine = c.check(c.Einsum(weights, v, equation="bhqk,bkhd->bqhd"), at=[{"n": 2, "t": 9}])
    assert "Attention" in kinds(engine.plan)


@pytest.mark.parametrize("equation", ["ii->i", "ij->ik", "ij->ii", "i->i", "...i->i", "ij,j->i"])
def test_diagonals_and_nonsense_are_declined(equation):
    c = Case()
    assert not plan_of(c.giving(c.Einsum(c.given(3, 3), equation=equation))).regions
