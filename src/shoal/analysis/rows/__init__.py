"""Proves, for each output, that a row's result depends on neither other rows nor padding.

Each operator has one rule, which says how its axes run from inputs to outputs (`flow`). The same
rules carry the batch (`batch`) and the tokens (`padding`) through the graph. What no rule covers
is not proven.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from shoal.analysis.inference import analyse_graph
from shoal.analysis.rows.batch import RowFollower
from shoal.analysis.rows.follow import describe
from shoal.analysis.rows.padding import NO_SEQUENCE, Padding
from shoal.model.rows.graph import FlatGraph
from shoal.model.rows.outline import Unproven

__all__ = ["NO_SEQUENCE", "Proof", "prove"]


@dataclass(frozen=True)
class Proof:
    """Each field is None where the output is proven independent, and otherwise says why not."""

    mixes_rows: str | None
    reads_padding: str | None


def prove(model: onnx.ModelProto) -> Mapping[str, Proof]:
    """A proof for each output. The model is not changed, and its external data is not read."""
    outputs = [value.name for value in model.graph.output]
    try:
        graph = FlatGraph(model, analyse_graph)
    except Unproven as reason:
        return dict.fromkeys(outputs, Proof(str(reason), str(reason)))
    flows, ramps = describe(graph)
    rows, padding = RowFollower(graph, flows), Padding(graph, flows, ramps)
    return {name: Proof(rows.verdict(name), padding.verdict(name, rows)) for name in outputs}
