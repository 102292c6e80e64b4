"""Small models with the kinds of layer that can be split, and ways to run them on a team."""

from itertools import pairwise

import numpy as np
import onnxruntime
from encoders import Builder, assert_close, on_ort
from onnx import TensorProto, helper

from shoal.sharding.engine import ShardedEngine, ShardSettings

WIDTH, WORDS = 24, 40


def outputs_of(b, op_type, count, *inputs, **attributes):
    """Like `b.Op(...)`, for an operator with several outputs."""
    first = getattr(b, op_type)(*inputs, **attributes)
    b.nodes[-1].output.extend(f"{first}_{i}" for i in range(1, count))
    return list(b.nodes[-1].output)


def mlp(*widths, batch="batch", seed=0):
    b = Builder(seed=seed)
    x = b.input("x", [batch, widths[0]])
    for depth, columns in pairwise(widths):
        x = b.Relu(b.Add(b.MatMul(x, b.normal(depth, columns)), b.normal(columns)))
    return b.model(y=x)


def classifier():
    """As scikit-learn's are exported, with a map for each row."""
    model = mlp(4, 12, 2)
    keys = {"classlabels_strings": ["no", "yes"]}
    model.graph.node.append(helper.make_node("ZipMap", ["y"], ["p"], domain="ai.onnx.ml", **keys))
    model.graph.output[0].name = "p"
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


def table(rows, width):
    b = Builder()
    return b.model(y=b.Gather(b.normal(rows, width), b.input("ids", ["n"], TensorProto.INT64)))


def _attend(b, q, k, v):
    """As PyTorch spells it, with the keys turned in a shape that merges batch and heads."""
    shape = b.Shape(k)
    front, length, depth = (b.Slice(shape, [i], [j]) for i, j in ((0, 2), (2, 3), (3, 4)))
    k = b.Transpose(b.Reshape(k, b.Concat([-1], length, depth, axis=0)), perm=[0, 2, 1])
    k = b.Reshape(k, b.Concat(front, depth, length, axis=0))
    y = b.MatMul(b.Softmax(b.Mul(b.MatMul(q, k), 0.4), axis=-1), v)
    return b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])


def _heads(b, x, depth):
    return b.Transpose(b.Reshape(x, [0, 0, -1, depth]), perm=[0, 2, 1, 3])


def gpt2(heads=3, dims=("batch", "length")):
    """Fused queries, keys and values in a Gemm over flattened rows, and a tied output layer."""
    b = Builder()
    words = b.constant(b.normal(WORDS, WIDTH))

    def dense(x, depth, columns):
        y = b.Gemm(b.Reshape(x, [-1, depth]), b.normal(depth, columns), b.normal(columns))
        return b.Reshape(y, b.Concat(b.Slice(b.Shape(x), [0], [2]), [columns], axis=0))

    def norm(x):
        return b.LayerNormalization(x, 1 + b.normal(WIDTH), b.normal(WIDTH))

    x = b.Gather(words, b.input("ids", dims, TensorProto.INT64))
    fused = outputs_of(b, "Split", 3, dense(norm(x), WIDTH, 3 * WIDTH), [WIDTH] * 3, axis=2)
    x = b.Add(x, dense(_attend(b, *(_heads(b, y, WIDTH // heads) for y in fused)), WIDTH, WIDTH))
    x = b.Add(x, dense(b.Gelu(dense(norm(x), WIDTH, 50)), 50, WIDTH))
    return b.model(logits=b.MatMul(norm(x), b.Transpose(words)))


def llama(fused=None, operator=False):
    """Four heads that share two of keys and values, and a gated feed-forward layer."""
    b, depth = Builder(23), WIDTH // 4

    def project(x, *widths):
        if not fused:
            return [b.MatMul(x, b.normal(WIDTH, width)) for width in widths]
        y, ends = b.MatMul(x, b.normal(WIDTH, sum(widths))), np.cumsum([0, *widths])
        if fused == "Split":
            return outputs_of(b, "Split", len(widths), y, list(widths), axis=-1)
        return [b.Slice(y, ends[i : i + 1], ends[i + 1 : i + 2], [-1]) for i in range(len(widths))]

    def rotate(x):
        low, high = (b.Slice(x, [i], [i + depth // 2], [3]) for i in (0, depth // 2))
        return b.Add(b.Mul(x, 0.8), b.Mul(b.Concat(b.Neg(high), low, axis=-1), b.normal(depth)))

    def repeat(x):
        x = b.Expand(b.Unsqueeze(x, [2]), [1, 1, 2, 1, 1])
        return b.Reshape(x, b.Concat([0, 4], b.Slice(b.Shape(x), [3], [5]), axis=0))

    x = b.Gather(b.normal(WORDS, WIDTH), b.input("ids", ["batch", "length"], TensorProto.INT64))
    qkv = project(b.RMSNormalization(x, 1 + b.normal(WIDTH)), WIDTH, WIDTH // 2, WIDTH // 2)
    if operator:
        context = b.Attention(*qkv, q_num_heads=4, kv_num_heads=2, is_causal=1)
    else:
        q, k, v = (_heads(b, y, depth) for y in qkv)
        context = _attend(b, rotate(q), repeat(rotate(k)), repeat(v))
    x = b.Add(x, b.MatMul(context, b.normal(WIDTH, WIDTH)))
    gate, up = project(b.RMSNormalization(x, 1 + b.normal(WIDTH)), 30, 30)
    gated = b.Mul(b.Mul(gate, b.Sigmoid(gate)), up)
    return b.model(states=b.Add(x, b.MatMul(gated, b.normal(30, WIDTH))))


def vit():
    """Patches by a convolution, and queries, keys and values along an axis of one product."""
    b = Builder()
    pixels = b.input("pixels", ["batch", 3, 4, 4])
    x = b.Conv(pixels, b.normal(WIDTH, 3, 2, 2), strides=[2, 2])
    x = b.Transpose(b.Reshape(x, [-1, WIDTH, 4]), perm=[0, 2, 1])
    y = b.Add(b.MatMul(x, b.normal(WIDTH, 3 * WIDTH)), b.normal(3 * WIDTH))
    y = b.Transpose(b.Reshape(y, [-1, 4, 3, 3, WIDTH // 3]), perm=[2, 0, 3, 1, 4])
    parts = (b.Squeeze(each, [0]) for each in outputs_of(b, "Split", 3, y, num_outputs=3))
    x = b.Add(x, b.MatMul(_attend(b, *parts), b.normal(WIDTH, WIDTH)))
    return b.model(logits=b.Gemm(b.Gather(x, 0, axis=1), b.normal(7, WIDTH), b.normal(7), transB=1))


def einsum():
    """Attention as JAX spells it, with a bias for each head."""
    b = Builder()
    x = b.input("x", ["batch", "length", WIDTH])
    q, k, v = (b.Reshape(b.MatMul(x, b.normal(WIDTH, WIDTH)), [0, 0, 3, -1]) for _ in "qkv")
    scores = b.Add(b.Einsum(q, k, equation="bqhd, bkhd -> bhqk"), b.normal(3, 5, 5))
    y = b.Einsum(b.Softmax(scores), v, equation="bhqk,bkhd->bqhd")
    return b.model(y=b.MatMul(b.Reshape(y, [0, 0, WIDTH]), b.normal(WIDTH, WIDTH)))


def quantised():
    b = Builder()
    x = b.input("x", ["batch", WIDTH])
    codes, scale, zero = outputs_of(b, "DynamicQuantizeLinear", 3, x)
    weights = [b.random.integers(-60, 60, shape, np.int8) for shape in ((WIDTH, 9), (9, 5), 9)]
    y = b.Mul(b.Cast(b.MatMulInteger(codes, weights[0], zero, weights[2]), to=1), scale)
    return b.model(y=b.MatMul(y, b.Neg(b.DequantizeLinear(weights[1], b.normal(5), axis=1))))


def feed_for(model, rows=2):
    random, feed = np.random.default_rng(0), {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [d.dim_value or (5 if i else rows) for i, d in enumerate(kind.shape.dim)]
        is_float = kind.elem_type == TensorProto.FLOAT
        drawn = random.standard_normal(shape) if is_float else random.integers(0, WORDS, shape)
        drawn = np.ones(shape) if value.name == "mask" else drawn
        feed[value.name] = drawn.astype(helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return feed


class OnOrt:
    """Runs a segment with nothing to compile, for tests that are about the split."""

    def __init__(self, recipe, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(recipe.make(), options)

    def run(self, feed):
        return self._session.run(None, feed)

    def explain(self):
        return ""


def split(g, model, load=OnOrt):
    return ShardedEngine(g, model, lambda: ShardSettings(load, 1))


def succeeded(results):
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def checked(members, model, feed=None):
    """Each member's explanation, once all have given ONNX Runtime's answer."""
    feed = feed or feed_for(model)
    engines = succeeded(members.each(lambda g: split(g, model)))
    for outputs in succeeded(members.each(lambda e: e.run(feed), engines)):
        for ours, theirs in zip(outputs, on_ort(model, feed), strict=True):
            assert_close(ours, theirs)
    return [engine.explain() for engine in engines]


def exchanges(explanation):
    return [explanation.count(f"\n{name}") for name in ("all_reduce", "all_gather", "broadcast")]


def share_held(explanation):
    words = explanation.partition("holds ")[2].replace(",", "").split()
    return int(words[0]) / int(words[3])
