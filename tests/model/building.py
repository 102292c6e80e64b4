"""Models from ONNX's text form, and their faults."""

import onnx.parser

from shoal.analysis.check import faults
from shoal.model.reading.source import ModelSource


def parse(graph, opsets='"" : 18, "ai.onnx.ml" : 3', functions=""):
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{opsets}]> g {graph} {functions}"
    )


def findings(model):
    return faults(ModelSource(model))


def only_fault(model, is_warning=False):
    [fault] = findings(model)
    assert fault.is_warning == is_warning, fault
    assert fault.remedy
    return fault
