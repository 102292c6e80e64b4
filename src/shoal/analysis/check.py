"""Every fault of a model, in one pass."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx

from shoal.analysis.inference import analyse
from shoal.analysis.workarounds.departures import departures
from shoal.analysis.workarounds.rewrites import hazards
from shoal.errors import ModelError
from shoal.model import trees
from shoal.model.faults import Fault, Place
from shoal.model.reading import proto
from shoal.model.reading.source import ModelSource
from shoal.model.trees.reading import read
from shoal.operators.spatial.exact_resize import inexact_resizes

# Shapes, axes and scales are this small, and some exporters move even those out of the file.
_SMALL_TENSOR_BYTES = 1024


def faults(source: ModelSource) -> list[Fault]:
    """Faults come before warnings. A file that holds no model has that as its one fault."""
    try:
        return faults_in(proto.parse(source), source)
    except ModelError as error:
        return [fault_of(error)]


def fault_of(error: ModelError) -> Fault:
    return Place().fault(error.message, error.hint)


def faults_in(parsed: proto.Parsed, source: ModelSource) -> list[Fault]:
    found = list(map(fault_of, parsed.defects))
    if not found:
        proto.embed(parsed.external, source, _SMALL_TENSOR_BYTES)
    found += analyse(parsed.model).faults
    if all(fault.is_warning for fault in found):
        found += _damaged_forests(parsed.model)
    # Departures are found by ONNX's native inference, which a faulty model can crash.
    if all(fault.is_warning for fault in found):
        found += (
            Place.of(departure.node).warning(
                departure.cause,
                "nothing for shoal, which follows the specification here; "
                "expect ONNX Runtime to give another answer",
            )
            for departure in departures(parsed.model)
        )
        with suppress(ModelError):  # Its functions cannot be inlined.
            inlined = proto.inlined(parsed.model, source.name)
            found += (*_misled_optimiser(inlined), *_rounded_positions(inlined))
    return sorted(found, key=lambda fault: fault.is_warning)


def _misled_optimiser(model: onnx.ModelProto) -> Iterator[Fault]:
    for hazard in hazards(model):
        if hazard.cause:
            yield Place.of(hazard.node).warning(
                f"ONNX Runtime's optimiser may {hazard.cause}",
                "nothing for shoal, which turns that rewrite off; "
                "ONNX Runtime by itself may give another answer",
            )


def _rounded_positions(model: onnx.ModelProto) -> Iterator[Fault]:
    for node in inexact_resizes(model):
        if all(a.s == b"nearest" for a in node.attribute if a.name == "mode"):
            yield Place.of(node).warning(
                "ONNX Runtime works out positions in floats, and at some sizes picks other pixels",
                "nothing for shoal, whose positions are exact",
            )


def _damaged_forests(model: onnx.ModelProto) -> Iterator[Fault]:
    for node in proto.all_nodes(model):
        is_whole = not any(attribute.ref_attr_name for attribute in node.attribute)
        if node.domain == "ai.onnx.ml" and node.op_type in trees.OPERATORS and is_whole:
            try:
                read(node, np.dtype(np.float32))
            except (ValueError, IndexError) as error:
                yield Place.of(node).fault(f"its trees are damaged: {error}")
