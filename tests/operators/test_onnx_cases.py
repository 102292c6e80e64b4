"""ONNX's own examples for each operator that has a lowering."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from plan.support import assert_same, on_plan, plan_of, unoptimised

from shoal import operators
from shoal.runtime.engine import Engine

OPERATORS = {name for (domain, name), x in operators.OPERATORS.items() if x.lowering and not domain}
# Their examples are in forms that have no kernel, or do not come as arrays.
WITHOUT_EXAMPLE = {
    *("Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    "Cast",
    "CastLike",
    "Compress",
    "ConstantOfShape",
    "Einsum",
    "LayerNormalization",
    "NonZero",
    "Not",
    "OneHot",
    "Range",
    "SimplifiedLayerNormalization",
    "Upsample",
}
CONSTANT_OPERANDS = {"Conv", "ConvTranspose", "Resize", "ConvInteger", "QLinearConv"}
CONSTANT_OPERANDS |= {"GRU", "LSTM", "RNN"}
# Its outputs are written down to four digits.
ROUNDED = "test_averagepool_2d_ceil_last_window_starts_on_pad"


def examples():
    """Each as a model that ONNX Runtime runs, with its feed and the specified outputs."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        inputs, outputs = case.data_sets[0]
        nodes = case.model.graph.node
        tensors = all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *outputs))
        if len(nodes) == 1 and nodes[0].op_type in OPERATORS and tensors:
            model, feed = with_fixed_shapes(case.model, inputs)
            try:
                theirs = unoptimised(model).run(None, feed)
            except Exception:  # ONNX Runtime's exceptions share no narrower base.
                continue
            outputs = theirs if case.name == ROUNDED else outputs
            yield case.name, model, feed, [np.asarray(y) for y in outputs]


def with_fixed_shapes(source, inputs):
    """The examples feed axes, shapes and filters, which kernels need as constants."""
    model, feed = onnx.ModelProto(), {}
    model.CopyFrom(source)
    model.ir_version = min(model.ir_version, 11)
    model.opset_import[0].version = min(model.opset_import[0].version, 25)
    del model.graph.input[:]
    for i, (info, array) in enumerate(
        zip(source.graph.input, map(np.asarray, inputs), strict=True)
    ):
        if i and (array.dtype.kind == "i" or model.graph.node[0].op_type in CONSTANT_OPERANDS):
            model.graph.initializer.append(numpy_helper.from_array(array, info.name))
        else:
            model.graph.input.append(info)
            feed[info.name] = array
    return model, feed


@pytest.mark.long
def test_examples_give_the_specified_outputs():
    covered = set()
    for name, model, feed, expected in examples():
        if all(x.size for x in feed.values()) and plan_of(model).regions:
            assert_same(on_plan(Engine(model, threads=1), feed), expected, name)
            covered.add(model.graph.node[0].op_type)
    assert OPERATORS - covered <= WITHOUT_EXAMPLE
