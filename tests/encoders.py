"""Small models built in memory: a graph builder, and a transformer encoder in three spellings."""

import itertools

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, POSITIONS = 50, 160
SPELLINGS = {"decomposed": 11, "layers": 20, "attention": 23}


class Builder:
    """`b.Add(x, 1.0)` adds a node and returns its output's name. Numbers become weights."""

    def __init__(self, opset=20, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs = [], [], []
        self._numbers = itertools.count()

    def input(self, name, shape, element=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def constant(self, value):
        array, name = np.asarray(value), f"w{next(self._numbers)}"
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, name))
        return name

    def normal(self, *shape):
        return self.random.standard_normal(shape) / np.sqrt(shape[0])

    def __getattr__(self, op_type):
        def add(*arguments, **attributes):
            inputs = [x if isinstance(x, str) else self.constant(x) for x in arguments]
            name = f"t{next(self._numbers)}"
            self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
            return name

        return add

    def model(self, **outputs):
        nodes = [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
        infos = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph([*self.nodes, *nodes], "test", self.inputs, infos, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def encoder(spelling="layers", width=24, heads=2, layers=2, seed=0, between=None):
    """A BERT with a `states` output. `between(b, x)` adds nodes after each layer."""
    b = Builder(SPELLINGS[spelling], seed)
    ids, mask = (b.input(name, ["batch", "length"], TensorProto.INT64) for name in ("ids", "mask"))

    def linear(x, depth, columns):
        return b.Add(b.MatMul(x, b.normal(depth, columns)), b.normal(columns))

    def norm(x):
        gain, bias = 1 + b.normal(width), b.normal(width)
        if spelling != "decomposed":
            return b.LayerNormalization(x, gain, bias)
        centred = b.Sub(x, b.ReduceMean(x, axes=[-1]))
        deviation = b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), axes=[-1]), 1e-5))
        return b.Add(b.Mul(b.Div(centred, deviation), gain), bias)

    def gelu(x):
        if spelling != "decomposed":
            return b.Gelu(x)
        return b.Mul(b.Mul(x, b.Add(b.Erf(b.Div(x, np.sqrt(2))), 1.0)), 0.5)

    def attend(q, k, v):
        q, k, v = (b.Reshape(x, [0, 0, heads, width // heads]) for x in (q, k, v))
        q, v = (b.Transpose(x, perm=[0, 2, 1, 3]) for x in (q, v))
        if spelling == "attention":
            square = b.Expand(bias, b.Concat([1, 1], length, length, axis=0))
            y = b.Attention(q, b.Transpose(k, perm=[0, 2, 1, 3]), v, square)
        else:
            scores = b.Div(b.MatMul(q, b.Transpose(k, perm=[0, 2, 3, 1])), np.sqrt(width / heads))
            y = b.MatMul(b.Softmax(b.Add(scores, bias), axis=3), v)
        return b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, width])

    length = b.Slice(b.Shape(ids), [1], [2])
    mask = b.Unsqueeze(mask, axes=[1, 2]) if b.opset < 13 else b.Unsqueeze(mask, [1, 2])
    hidden = b.Sub(1.0, b.Cast(mask, to=TensorProto.FLOAT))
    bias = b.Mul(hidden, float(np.finfo(np.float32).min))
    places = b.Slice(b.normal(POSITIONS, width), [0], length)
    x = norm(b.Add(b.Gather(b.normal(VOCABULARY, width), ids), places))
    for _ in range(layers):
        context = attend(*(linear(x, width, width) for _ in "qkv"))
        x = norm(b.Add(linear(context, width, width), x))
        x = norm(b.Add(linear(gelu(linear(x, width, 2 * width)), 2 * width, width), x))
        x = between(b, x) if between else x
    return b.model(states=x)


def tokens(batch, length, seed=0):
    """A feed for `encoder`, in which every other row is partly padding."""
    ids = np.random.default_rng(seed).integers(0, VOCABULARY, (batch, length))
    mask = np.ones_like(ids)
    mask[1::2, length // 2 + 1 :] = 0
    return {"ids": ids, "mask": mask}


def on_ort(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)
