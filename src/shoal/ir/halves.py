"""Float16 tensors. Rules see them as float32, and their results stay so until something looks.

A result is wrapped in `halve`, which gives it the model's type. The next rule takes that off, so
rounding happens only at a region's edge, and where the model could tell the difference at once.
As in ONNX Runtime, a Cast next to arithmetic does not round either. Models rely on that, whose
values outgrow float16 on their way to a norm in float32.
"""

from collections.abc import Container

from shoal.ir.graph import Graph, Node, unrepeated


def as_float32(g: Graph, x: Node, skipped: Container[str] = ("halve",)) -> Node:
    """Halves as they were before any conversion that is `skipped`, and other types as they are."""
    if x.dtype != "float16":
        return x
    if unrepeated(x).op in skipped:
        x = g.expand(unrepeated(x).inputs[0], x.shape)
    return g.map("cast", x, dtype="float32")
