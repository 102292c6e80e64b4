"""Float16 tensors. Rules see them as float32, and their results stay so until something looks.

A result is wrapped in `halve`, which gives it the model's type. The next rule takes that off, so
rounding happens only at a region's edge, and where the model could tell the difference at once.
As in ONNX Runtime, a Cast next to arithmetic does not round either. Models rely on that, whose
values outgrow float16 on their way to a norm in float32.
"""

from collections.abc import Container, Sequence

from shoal.ir.graph import Graph, Node, require, unrepeated

# These see the very number that float16 holds, an infinity included.
_DISCERNING = frozenset(
    {"Floor", "Ceil", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "QuantizeLinear"}
)
# These compute nothing, so a Cast to float16 and back still rounds with them in between.
_MOVING = frozenset(
    {"Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"}
    | {"Tile", "Slice", "Split", "Concat", "Pad", "Trilu", "Where", "DepthToSpace"}
    | {"Gather", "GatherElements", "GatherND"}
)


def widened(g: Graph, op_type: str, inputs: Sequence[Node | None]) -> list[Node | None]:
    if op_type in ("Cast", "CastLike"):
        return list(inputs)
    if op_type == "Gather" and inputs[0] and inputs[0].array is not None:
        return list(inputs)  # The table stays small.
    if op_type == "RMSNormalization":  # Its result has the type of its second input.
        require(len({x.dtype for x in inputs if x}) == 1, "operands of unlike types")
    skipped = () if op_type in _DISCERNING else ("halve",) + ("cast",) * (op_type not in _MOVING)
    return [x and as_float32(g, x, skipped) for x in inputs]


def narrowed(
    g: Graph, op_type: str, inputs: Sequence[Node | None], outputs: list[Node]
) -> list[Node]:
    """An operator's floats have the type of the first that it was given."""
    first = next((x.dtype for x in inputs if x and x.dtype.startswith("float")), "")
    if first != "float16" or op_type in ("Cast", "CastLike"):
        return outputs
    return [g.map("halve", y, dtype=first) if y.dtype == "float32" else y for y in outputs]


def as_float32(g: Graph, x: Node, skipped: Container[str] = ("halve",)) -> Node:
    """Halves as they were before any conversion that is `skipped`, and other types as they are."""
    if x.dtype != "float16":
        return x
    if unrepeated(x).op in skipped:
        x = g.expand(unrepeated(x).inputs[0], x.shape)
    return g.map("cast", x, dtype="float32")
