"""ONNX's own node tests, through `InferenceSession` by way of `shoal.backend`."""

import re
import warnings

import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import shoal.backend

# Every failure, with its reason.
FAILURES = {
    r"bernoulli.*|training_dropout(_default)?(_mask)?": "expects one particular random draw",
    r"(logsoftmax_small_log_probability|sce_small_loss_float32)_.*_expanded.*": (
        "spelled out as the logarithm of a sum, the tiny result rounds to 0"
    ),
    r"attention_4d_causal_fp16": "off by one rounding of a float16",
    r"geglu_tanh_expanded": "may be off by 3e-7, where 1 + tanh(x) cancels",
    r"dft_inverse_opset19": "expects 2e-7, a rounding of NumPy's, where the exact result is 0",
    r"loop16_seq_none": "ONNX's comparison cannot take a sequence that holds a scalar",
}


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def failure_of(case):
    try:
        prepared = shoal.backend.prepare(case.model, threads=1)
        for inputs, outputs in case.data_sets:
            actual = prepared.run(arrays(inputs))
            Runner.assert_similar_outputs(arrays(outputs), actual, case.rtol, case.atol)
    except (AssertionError, TypeError, shoal.ShoalError) as error:
        return " ".join(str(error).split())[:300]
    return None


@pytest.mark.long
def test_all_pass_but_those_listed(record_property):
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
        outcomes = {case.name.removeprefix("test_"): failure_of(case) for case in cases}
    failed = {name: message for name, message in outcomes.items() if message}
    record_property("passed", f"{len(cases) - len(failed)} of {len(cases)}")
    listed = re.compile("|".join(FAILURES))
    assert {name: message for name, message in failed.items() if not listed.fullmatch(name)} == {}
    assert len(failed) <= 0.025 * len(cases)
