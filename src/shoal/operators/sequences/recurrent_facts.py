"""What the stages other than lowering know of recurrent layers."""

from onnx import TensorProto

from shoal.model.costs import RECURRENT, Operands, Products
from shoal.model.graph.typed import TypedNode
from shoal.model.inference.denotations import BATCH, FEATURE, TIME, OutputAxes, expect
from shoal.model.inference.facts import Axis, Fact, ShapeCall
from shoal.model.rows.flow import Flow
from shoal.model.rows.rules import OutputSite
from shoal.operators.quantised.conversions import one_scale_rows
from shoal.operators.registry import (
    MICROSOFT,
    counts,
    define,
    departs,
    follows_rows,
    infers_denotations,
)


@infers_denotations("RNN", "GRU", "LSTM")
def _recurrent_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    if call.integer("layout"):
        batch, time, _ = expect(call, 0, [BATCH, TIME, FEATURE])
        return [batch, None, Axis(FEATURE)] if position else [batch, time, None, Axis(FEATURE)]
    time, batch, _ = expect(call, 0, [TIME, BATCH, ""])
    return [None, batch, Axis(FEATURE)] if position else [time, None, batch, Axis(FEATURE)]


@follows_rows("RNN", "GRU", "LSTM")
def _recurrent_rows(site: OutputSite) -> Flow:
    # Going forward, a step sees only earlier ones.
    step = "t" if site.node.get("direction", b"forward") == b"forward" else "."
    if site.node.get("layout"):
        return site.spelled("bt. - - - b b.. b.. -", f"b{step}.. b.. b..", ordered="t")
    return site.spelled("tb. - - - b .b. .b. -", f"{step}.b. .b. .b.", ordered="t")


@counts("RNN", "GRU", "LSTM", work=RECURRENT)
@counts("DynamicQuantizeLSTM", domain=MICROSOFT, work=RECURRENT)
def _recurrent_cost(x: Operands) -> Products:
    for weights in (x[1], x[2]):
        yield *x[0][:2], *weights


@departs("LSTM", "GRU")
def _recurrent_departure(node: TypedNode) -> str | None:
    return "refuses doubles" if node.tensor(0).elem_type == TensorProto.DOUBLE else None


define("DynamicQuantizeLSTM", domain=MICROSOFT, rows=one_scale_rows)
