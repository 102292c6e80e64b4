"""Rows of features and the labels of classes, as ONNX Runtime reads them."""

from shoal.base import sizes
from shoal.base.sizes import Size
from shoal.model.inference.denotations import BATCH, FEATURE, OutputAxes, expect
from shoal.model.inference.dimensions import bounded_product
from shoal.model.inference.facts import FIX_SHAPES, Fact, ShapeCall
from shoal.model.rows.flow import Flow
from shoal.model.rows.graph import NoRule
from shoal.model.rows.rules import OutputSite

LABELS = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")


def table_size(call: ShapeCall, position: int = 0) -> tuple[Size, Size]:
    """The rows and the features. A vector is one row."""
    shape = call.input(position).shape
    if shape is None:
        return sizes.unknown(), sizes.unknown()
    if not shape:
        raise call.invalid(f"{call.named(position)} is a scalar, not rows of features", FIX_SHAPES)
    return (1, shape[0]) if len(shape) == 1 else (shape[0], bounded_product(shape[1:]))


def row_count(call: ShapeCall, attribute: str, sets: int) -> Size:
    """`attribute` holds a value for each feature, `sets` times over."""
    (rows, features), length = table_size(call), call.length(attribute)
    if sets > 0 and length % sets:
        call.conflict(length, sets, f"{attribute!r} must hold that many equal sets of values")
    elif sets > 0:
        explanation = f"{{}} does not have the features that {attribute!r} is made for"
        call.same(features, length // sets, explanation, 0)
    return rows


def label_type(call: ShapeCall) -> str:
    return "string" if call.length("classlabels_strings") else "int64"


def classified(call: ShapeCall, rows: Size, scores: int) -> list[Fact]:
    return [Fact((rows,), f"tensor({label_type(call)})"), Fact((rows, scores or sizes.unknown()))]


def predictor_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    batch, _ = expect(call, 0, [BATCH, FEATURE])
    return [batch, None][: len(output.shape or ())]


def feature_rows(site: OutputSite) -> Flow:
    if any(len(site.node.shape(name)) < 2 for name in site.node.inputs):
        raise NoRule("takes a vector as the features of one row")
    return site.spelled("b~ " * len(site.node.inputs), "b~ b~")
