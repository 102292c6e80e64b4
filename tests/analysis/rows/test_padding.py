"""Padding, by the ways in which models hide it. Every claim is also checked on ONNX Runtime."""

import numpy as np
import pytest
from analysis.rows.test_batch import MICROSOFT, outputs
from encoders import SPELLINGS, Builder, encoder, on_ort
from onnx import TensorProto, helper

from shoal.analysis.rows import NO_SEQUENCE, Proof, prove

FLOAT, INT32, INT64, BOOL = (getattr(TensorProto, n) for n in ("FLOAT", "INT32", "INT64", "BOOL"))
WIDTH = 6


class Text(Builder):
    """`x` holds a vector for each token, and `mask` is the mask as floats."""

    def __init__(self, length):
        super().__init__(23)
        for name in ("ids", "attention_mask"):
            self.input(name, ["batch", length], INT64)
        self.x = self.Gather(self.normal(10, WIDTH), "ids")
        self.mask = self.Cast("attention_mask", to=FLOAT)
        self.column, self.keys = self.Unsqueeze(self.mask, [2]), self.Unsqueeze(self.mask, [1])
        self.length = self.Shape("ids", start=1)
        self.count = self.ReduceSum("attention_mask", [1], keepdims=0)

    def attend(self, hide):
        scores = self.MatMul(self.x, self.Transpose(self.x, perm=[0, 2, 1]))
        return self.MatMul(self.Softmax(hide(scores)), self.x)

    def far(self, keep, low=-1e4):
        return self.Mul(self.Sub(1.0, keep), low)

    def distances(self):
        """Each query's position less each key's."""
        places = self.Range(0, self.Squeeze(self.length, [0]), 1)
        return self.Sub(self.Unsqueeze(places, [1]), places)

    def square(self, mask):
        shape = self.Concat([1, 1], self.length, self.length, axis=0)
        return self.Expand(self.Unsqueeze(mask, [1]), shape)

    def attention(self, *mask, **attributes):
        return self.Attention(*[self.x] * 3, *mask, q_num_heads=2, kv_num_heads=2, **attributes)

    def recur(self, lengths="", **attributes):
        ways = 1 + ("direction" in attributes)
        weights = self.normal(ways, 6, WIDTH), self.normal(ways, 6, 2)
        inputs = [self.Transpose(self.x, perm=[1, 0, 2]), *weights, "", lengths]
        steps, last = outputs(self, "GRU", inputs, 2, hidden_size=2, **attributes)
        return self.Transpose(steps, perm=[2, 0, 1, 3]), self.Transpose(last, perm=[1, 0, 2])

    def fused(self, mask):
        weights = self.normal(WIDTH, 3 * WIDTH), self.normal(3 * WIDTH)
        return self.Attention(self.x, *weights, self.Cast(mask, to=INT32), num_heads=2, **MICROSOFT)


def build(make, length="length"):
    t = Text(length)
    model = t.model(y=make(t))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def table_of_causes(t):
    table = np.tril(np.ones((16, 16), bool))
    return t.Slice(table, [0, 0], t.Concat(t.length, t.length, axis=0))


HARMLESS = {
    "token by token": lambda t: t.Tanh(t.x),
    "added": lambda t: t.attend(lambda s: t.Add(s, t.far(t.keys))),
    "added, then scaled": lambda t: t.attend(lambda s: t.Div(t.Add(s, t.far(t.keys, -1e9)), 8.0)),
    "logarithm": lambda t: t.attend(lambda s: t.Add(s, t.Log(t.keys))),
    "where": lambda t: t.attend(lambda s: t.Where(t.Equal(t.keys, 0.0), -np.inf, s)),
    "causal": lambda t: t.attend(lambda s: t.Where(t.Less(t.distances(), 0), -np.inf, s)),
    "causal table": lambda t: t.attend(lambda s: t.Where(table_of_causes(t), s, -1e9)),
    "window": lambda t: t.attend(
        lambda s: t.Add(t.Where(t.Less(t.Abs(t.distances()), 2), s, -1e9), t.far(t.keys, low=-1e9))
    ),
    "attention, flags": lambda t: t.attention(t.square(t.Cast(t.keys, to=BOOL))),
    "attention, added": lambda t: t.attention(t.square(t.far(t.keys))),
    "attention, causal": lambda t: t.attention(is_causal=1),
    "fused, mask": lambda t: t.fused(t.mask),
    "fused, lengths": lambda t: t.fused(t.count),
    "masked mean": lambda t: t.Div(
        t.ReduceSum(t.Mul(t.x, t.column), [1]), t.Clip(t.ReduceSum(t.column, [1]), 1e-9)
    ),
    "masked sum by product": lambda t: t.MatMul(t.keys, t.x),
    "masked maximum": lambda t: t.ReduceMax(t.Add(t.x, t.far(t.column)), [1]),
    "first token": lambda t: t.Gather(t.x, 0, axis=1),
    "first token by slice": lambda t: t.Slice(t.x, [0], [1], [1]),
    "last token": lambda t: t.GatherND(t.x, t.Unsqueeze(t.Sub(t.count, 1), [1]), batch_dims=1),
    "running sum": lambda t: t.CumSum(t.x, 1),
    "recurrent steps": lambda t: t.recur()[0],
    "recurrent, lengths": lambda t: t.recur(t.Cast(t.count, to=INT32))[1],
    "both ways, lengths": lambda t: t.recur(t.Cast(t.count, to=INT32), direction="bidirectional")[
        0
    ],
}

HARMFUL = {
    "mask ignored": lambda t: t.attend(lambda s: s),
    "mask too weak": lambda t: t.attend(lambda s: t.Add(s, t.far(t.keys, low=-5.0))),
    "mask inverted": lambda t: t.attend(lambda s: t.Add(s, t.Mul(t.keys, -1e4))),
    "mask on queries": lambda t: t.attend(lambda s: t.Add(s, t.far(t.column))),
    "scores zeroed": lambda t: t.attend(lambda s: t.Mul(s, t.keys)),
    "first query sees nothing": lambda t: t.attend(
        lambda s: t.Where(t.Greater(t.distances(), 0), s, -1e9)
    ),
    "looks one ahead": lambda t: t.attend(lambda s: t.Where(t.Less(t.distances(), -1), -1e9, s)),
    "attention, no mask": lambda t: t.attention(),
    "attention, ones added": lambda t: t.attention(t.square(t.keys)),
    "plain mean": lambda t: t.ReduceMean(t.x, [1]),
    "masked, but over the length": lambda t: t.ReduceMean(t.Mul(t.x, t.column), [1]),
    "maximum with zeros": lambda t: t.ReduceMax(t.Mul(t.Neg(t.Exp(t.x)), t.column), [1]),
    "bias after the mask": lambda t: t.ReduceSum(t.Add(t.Mul(t.x, t.column), 1.0), [1]),
    "zero times NaN": lambda t: t.MatMul(t.keys, t.Div(t.x, t.column)),
    "last position": lambda t: t.Gather(t.x, -1, axis=1),
    "recurrent state": lambda t: t.recur()[1],
    "both ways": lambda t: t.recur(direction="bidirectional")[0],
    "convolution": lambda t: t.Transpose(
        t.Conv(t.Transpose(t.x, perm=[0, 2, 1]), t.normal(2, WIDTH, 3), pads=[1, 1]), perm=[0, 2, 1]
    ),
    "another row's mask": lambda t: t.MatMul(t.Slice(t.keys, [-1], [-9], [0], [-1]), t.x),
}


def padding_matters(model):
    ids = np.random.default_rng(0).integers(0, 10, (2, 7))
    mask = (np.arange(7) < [[3], [7]]).astype(np.int64)
    (padded,) = on_ort(model, {"ids": ids, "attention_mask": mask})
    (alone,) = on_ort(model, {"ids": ids[:1, :3], "attention_mask": mask[:1, :3]})
    return not np.allclose(padded[tuple(map(slice, alone.shape))], alone, atol=1e-5)


@pytest.mark.parametrize("case", HARMLESS)
def test_padding_that_is_hidden(case):
    model = build(HARMLESS[case])
    assert prove(model)["y"] == Proof(None, None)
    assert prove(build(HARMLESS[case], length=WIDTH))["y"] == Proof(None, None)
    assert not padding_matters(model)


@pytest.mark.parametrize("case", HARMFUL)
def test_padding_that_shows(case):
    model = build(HARMFUL[case])
    assert " node " in prove(model)["y"].reads_padding
    assert " node " in prove(build(HARMFUL[case], length=WIDTH))["y"].reads_padding
    assert padding_matters(model)


def test_the_length_itself_may_not_show():
    model = build(lambda t: t.Div(t.x, t.Cast(t.length, to=FLOAT)))
    assert "padded length" in prove(model)["y"].reads_padding


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_encoders(spelling):
    assert prove(encoder(spelling, layers=3))["states"] == Proof(None, None)


def test_a_mask_may_be_made_by_a_chain_deeper_than_the_call_stack():
    def make(t):
        for _ in range(1500):
            t.keys = t.Abs(t.keys)
        return t.MatMul(t.keys, t.x)

    assert prove(build(make))["y"] == Proof(None, None)


def test_an_image_has_no_padding():
    b = Builder()
    model = b.model(y=b.Relu(b.input("x", ["n", 3, 8, 8])))
    assert prove(model)["y"] == Proof(None, NO_SEQUENCE)
