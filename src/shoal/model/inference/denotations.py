"""Carries denotations through a node, infers those that it implies, and verifies them.

A declared denotation in the wrong place is a fault. An inferred one is weaker evidence, since
some networks convolve across their channels on purpose: it makes a fault only where the channel
axis has changed places with another, and a pooling window mixes it with a third.
"""

from collections.abc import Sequence

from shoal.model.faults import listed
from shoal.model.inference.facts import Axis, Fact, ShapeCall, Undecided

BATCH, CHANNEL, TIME, FEATURE = "DATA_BATCH", "DATA_CHANNEL", "DATA_TIME", "DATA_FEATURE"
FILTER_IN, FILTER_OUT, SPATIAL = "FILTER_IN_CHANNEL", "FILTER_OUT_CHANNEL", "FILTER_SPATIAL"
STANDARD = (BATCH, CHANNEL, TIME, FEATURE, FILTER_IN, FILTER_OUT, SPATIAL)

# What may stand where another is expected: frames as a batch, an embedding's features as
# channels, time as a spatial axis.
_STAND_INS = {(TIME, BATCH), (FEATURE, CHANNEL), (TIME, FEATURE)}
_REMEDY = "transpose the input to that order, or correct it with `shoal edit --denote`"
OutputAxes = Sequence[Axis | None]


def contradict(a: str, b: str) -> bool:
    return a in STANDARD and b in STANDARD and a != b and {a, b} != {TIME, FEATURE}


def layout_text(denotations: Sequence[str]) -> str:
    return f"[{', '.join(denotation or '?' for denotation in denotations)}]"


def input_layout(call: ShapeCall, position: int) -> str:
    denoted = layout_text([axis.denotation for axis in call.input(position).axes])
    return f"{call.proto.input[position]!r} is {denoted}"


def expect(
    call: ShapeCall, position: int, expected: Sequence[str], window: Sequence[int] = ()
) -> OutputAxes:
    """Verifies an input, or else denotes its blank axes. Returns axes that fit what is expected.

    `window` lists the axes across which the node pools.
    """
    fact = call.input(position)
    if fact.shape is None or len(fact.axes) != len(expected):
        raise Undecided
    wrong = [
        i
        for i, (axis, meant) in enumerate(zip(fact.axes, expected, strict=True))
        if axis.denotation in STANDARD and meant and axis.denotation != meant
        if (axis.denotation, meant) not in _STAND_INS
        if axis.is_declared or (axis.denotation == CHANNEL and i > 1 and fact.shape[i] != 1)
    ]
    if not wrong:
        for axis, meant in zip(fact.axes, expected, strict=True):
            axis.denotation = axis.denotation or meant
        return [
            axis if axis.is_declared or axis.denotation == meant else Axis(meant)
            for axis, meant in zip(fact.axes, expected, strict=True)
        ]
    # A new channel axis of one is how a model says that it means to slide across the old one.
    is_meant = expected[1:2] == [CHANNEL] and fact.shape[1] == 1 and not fact.axes[1].denotation
    if not is_meant:
        _report(call, position, expected, wrong, window)
    return [Axis(meant) for meant in expected]


def _report(
    call: ShapeCall, position: int, expected: Sequence[str], wrong: list[int], window: Sequence[int]
) -> None:
    axes = call.input(position).axes
    is_declared = any(axes[i].is_declared for i in wrong)
    is_pooled = any(i in window for i in wrong)
    if not is_declared and not is_pooled:
        return
    misplaced = listed(f"{axes[i].denotation} on axis {i}" for i in wrong)
    cause = f"{input_layout(call, position)}, but the node expects {layout_text(expected)}: "
    cause += f"it {'pools across' if is_pooled and len(wrong) == 1 else 'finds'} {misplaced}"
    remedy = _REMEDY
    if not is_declared:
        cause += ", as the operators before it imply"
        remedy = (
            "transpose the input to that order; if this is meant, declare that value's denotations"
        )
    is_transposed = len(window) > 1 and axes[1].denotation in (FEATURE, TIME)
    call.fault(cause, remedy, is_warning=not is_declared and not is_transposed)


def image_layout(call: ShapeCall) -> list[str]:
    return [BATCH, CHANNEL, *[FEATURE] * (len(call.shape(0)) - 2)]


def kept_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    return call.input(0).axes


def no_axes(call: ShapeCall, output: Fact, position: int) -> OutputAxes:
    """For an operator that may keep a shape without keeping what its axes mean."""
    return ()
